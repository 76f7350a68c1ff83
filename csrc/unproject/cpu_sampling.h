// Reads and writes of the heatmaps at a batch's taps.
#pragma once

#include <array>
#include <bit>
#include <memory>

#include "unproject/cpu_locator.h"

namespace pk::PK_ISA {

// One group of channels at `voxel_count` voxels: their cells, then a row for each tail channel.
template <class T>
struct VoxelValues {
  T* data;
  int64_t cell_size, voxel_count;
  int64_t view_stride = 0;  // to the next view's values, or 0 if all views share these

  T* get_cell(int64_t offset) const { return data + offset * cell_size; }
  T* get_tail(int64_t tail_index, int64_t offset) const {
    return get_cell(voxel_count) + tail_index * voxel_count + offset;
  }
};

// A tile's values, on their way to or from a volume.
template <class T>
class TileBuffer {
 public:
  explicit TileBuffer(const UnprojectTask<T>& task)
      : task_(task), buffer_(task.tiling.tile_size * task.group.count_values()) {}

  VoxelValues<T> get_values() const {
    return {buffer_.data(), task_.group.cell_size(), task_.tiling.tile_size};
  }
  void zero() const {
    std::fill_n(buffer_.data(), task_.tiling.tile_size * task_.group.count_values(), 0);
  }

  void read(const Tensor& volume, const Tile& tile) const {
    for_each_part(volume, tile, [](const Matrix& part, T* values, int64_t pitch) {
      read_matrix(part, values, pitch);
    });
  }
  void write(const Tensor& volume, const Tile& tile) const {
    for_each_part(volume, tile, [](const Matrix& part, T* values, int64_t pitch) {
      write_matrix(values, pitch, part);
    });
  }

 private:
  template <class Copy>
  void for_each_part(const Tensor& volume, const Tile& tile, Copy copy) const {
    const VoxelValues<T> values = get_values();
    task_.tiling.for_each_voxel_range(volume, tile, [&](const Matrix& voxels, int64_t first) {
      copy(voxels.with_columns(task_.group.vector_channels), values.get_cell(first),
           values.cell_size);
      copy(voxels.with_columns(task_.group.tail_channels).transposed(), values.get_tail(0, first),
           values.voxel_count);
    });
  }

  const UnprojectTask<T>& task_;
  Buffer<T> buffer_;
};

// The runs of a batch: few enough that every view's samples stay in the L1 cache.
template <class T>
int choose_batch_runs(const ChannelGroup<T>& group) {
  constexpr int64_t kMaxVectors = 40;
  return std::bit_floor<uint64_t>(
      std::clamp<int64_t>(kMaxVectors / group.count_values(), 1, kBlockRuns));
}

// The gradient of a run's heatmap coordinates in one view.
template <class T>
struct PositionGradient {
  T x, y;
};

// From the derivatives by the four taps' weights.
template <class V>
PK_INLINE PositionGradient<V> compute_position_gradient(const V (&weight)[4], const V (&grad)[4]) {
  return {
      (weight[0] + weight[1]) * (grad[1] - grad[0]) + (weight[2] + weight[3]) * (grad[3] - grad[2]),
      (weight[0] + weight[2]) * (grad[2] - grad[0]) +
          (weight[1] + weight[3]) * (grad[3] - grad[1])};
}

// grad * pixel, but 0 where `grad` is: a channel of weight 0 may hold anything.
template <class V>
PK_INLINE V multiply_gradient(V grad, V pixel) {
  return grad * vector_select(grad != 0, pixel, V{});
}

// In `samples` and `grads`, a batch's runs are consecutive. `indices` selects some of its views.
template <class T>
class Sampler {
 public:
  virtual ~Sampler() = default;

  virtual std::array<const Atlas<T>*, 2> get_atlases() const { return {}; }

  // Writes the scaled sum of all views' samples, at the runs' offsets in the tile.
  virtual void sum(const Batch<T>& batch, VoxelValues<T> tile) const = 0;
  virtual void sample(const Batch<T>& batch, VoxelValues<T> samples) const = 0;
  // The adjoint of `sample`.
  virtual void scatter(const Batch<T>& batch, Range indices, VoxelValues<T> grads) const = 0;
  // Writes `out[index * kBlockRuns + run]`. Only for bilinear taps.
  virtual void differentiate(const Batch<T>& batch, Range indices, VoxelValues<T> grads,
                             PositionGradient<Vec<T>>* out) const = 0;
};

// `scatter` needs only `gradient`, and the rest only `heatmaps`. One of them may be null.
template <class T>
std::unique_ptr<Sampler<T>> make_atlas_sampler(Mode mode, const Atlas<T>* heatmaps,
                                               const Atlas<T>* gradient);

}  // namespace pk::PK_ISA
