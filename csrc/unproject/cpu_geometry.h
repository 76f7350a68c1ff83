// From the gradient of heatmap coordinates to that of the projection and the points.
#pragma once

#include "unproject/cpu_sampling.h"

namespace pk::PK_ISA {

// A task's sums. Each thread takes one `part` of the tiles and one `view_part` of the views.
template <class T>
class GeometrySums {
 public:
  GeometrySums(const UnprojectTask<T>& task, int64_t parts, int64_t view_parts, bool needs_points);

  // Adds the sums to the op's outputs, of which one may be None.
  void add_to(int threads, const Tensor& grad_points, const Tensor& grad_projection) const;

  // One thread's access.
  class Accumulator {
   public:
    Accumulator(GeometrySums& sums, int64_t part, int64_t view_part, Range views);

    // Where Sampler::differentiate writes the gradients of the runs from `first_run` on.
    PositionGradient<Vec<T>>* get_position_gradients(int first_run) const {
      return &position_gradients_[first_run];
    }
    void add_block(const Locator<T>& locator);
    // The totals have too many terms for T.
    void finish_tile(const Tile& tile);

   private:
    GeometrySums& sums_;
    const int64_t part_, view_part_;
    const Range views_;
    Buffer<PositionGradient<Vec<T>>> position_gradients_;
    Buffer<ProjectionGradient<Vec<T>>> tile_sums_;  // by view
  };

 private:
  static constexpr int64_t kCount = ProjectionGradient<T>::kCount;

  const UnprojectTask<T>& task_;
  const int64_t view_parts_, part_size_;
  std::vector<double> projection_;  // by part, grid and view
  Buffer<T> points_;                // by view part, axis and voxel
};

}  // namespace pk::PK_ISA
