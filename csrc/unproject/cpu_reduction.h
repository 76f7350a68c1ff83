// The reduction of a batch's samples over its views, and its derivative.
#pragma once

#include "unproject/cpu_sampling.h"

namespace pk::PK_ISA {

// One thread's samples of one batch. The reductions see them as flat arrays, one per view.
template <class T>
class BatchReducer {
 public:
  // With `linear` it holds a single array, for scale_gradient.
  BatchReducer(const UnprojectTask<T>& task, bool linear);

  VoxelValues<T> get_samples() const { return get_values(samples_, view_stride_); }

  // Writes the samples' reduction to the tile.
  void reduce(const Batch<T>& batch, VoxelValues<T> tile);
  // Given the result's gradient in the tile, these return the gradient of the samples. The second
  // is for linear tasks, whose taps include the weights.
  VoxelValues<T> backpropagate(const Batch<T>& batch, VoxelValues<T> tile, bool needs_weights);
  VoxelValues<T> scale_gradient(const Batch<T>& batch, VoxelValues<T> tile);

  // Moves the weights' gradient since the last call to `totals`, which are laid out as the task's
  // channel_weights. The totals have too many terms for T.
  void flush_weight_gradient(Range views, double* totals);

 private:
  VoxelValues<T> get_values(const Buffer<T>& buffer, int64_t view_stride = 0) const {
    return {buffer.data(), task_.group.cell_size(), voxel_count_, view_stride};
  }
  T* expand_weights(const Batch<T>& batch);
  void add_weight_gradient(const Batch<T>& batch);
  template <class Copy>
  void for_each_vector(const Batch<T>& batch, VoxelValues<T> tile, Copy copy) const;

  const UnprojectTask<T>& task_;
  const int64_t voxel_count_, view_stride_;
  const int64_t slot_count_;  // the vectors of a cell, plus the tail channels
  Buffer<T> results_, samples_, weights_;
  Buffer<Vec<T>> weight_sums_;  // by view, then slot
};

}  // namespace pk::PK_ISA
