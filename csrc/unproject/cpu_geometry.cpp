#include "unproject/cpu_geometry.h"

namespace pk::PK_ISA {

template <class T>
GeometrySums<T>::GeometrySums(const UnprojectTask<T>& task, int64_t parts, int64_t view_parts,
                              bool needs_points)
    : task_(task),
      view_parts_(view_parts),
      part_size_(task.scene.cameras.size() * kCount),
      projection_(parts * part_size_),
      points_(needs_points ? view_parts * 3 * task.tiling.count_voxels() : 0) {}

template <class T>
void GeometrySums<T>::add_to(int threads, const Tensor& grad_points,
                             const Tensor& grad_projection) const {
  const Tiling<T>& tiling = task_.tiling;
  const double* sum = projection_.data();
  while (grad_projection && sum != projection_.data() + projection_.size()) {
    for (const int64_t grid : tiling.grids) {
      for (int64_t view = 0; view < task_.views; ++view) {
        for (int64_t i = 0; i < kCount; ++i) {
          grad_projection.at<double>(grid, task_.scene.first_view + view, i) += *sum++;
        }
      }
    }
  }
  if (!grad_points) return;
  const int64_t voxel_count = tiling.count_voxels();
  const Tensor volume = tiling.as_volume(grad_points);
  parallel_for(
      choose_thread_count(4.0 * voxel_count, threads), tiling.count_tiles(), [&](int64_t index) {
        const Tile tile = tiling.get_tile(index);
        tiling.for_each_voxel_range(volume, tile, [&](const Matrix& voxels, int64_t offset) {
          const int64_t first = tiling.get_run_voxels(tile, offset).begin;
          for (int64_t row = 0; row < 3 * view_parts_; ++row) {
            const T* source = &points_[row * voxel_count + first];
            T* target = reinterpret_cast<T*>(voxels.data) + row % 3 * voxels.column_stride;
            for (int64_t i = 0; i < voxels.rows; ++i) target[i * voxels.row_stride] += source[i];
          }
        });
      });
}

template <class T>
GeometrySums<T>::Accumulator::Accumulator(GeometrySums& sums, int64_t part, int64_t view_part,
                                          Range views)
    : sums_(sums),
      part_(part),
      view_part_(view_part),
      views_(views),
      position_gradients_(sums.task_.views * kBlockRuns),
      tile_sums_(Buffer<ProjectionGradient<Vec<T>>>::make_zeros(views.size())) {}

template <class T>
void GeometrySums<T>::Accumulator::add_block(const Locator<T>& locator) {
  const UnprojectTask<T>& task = sums_.task_;
  const Batch<T> block = locator.get_batch();
  const Range indices = block.find_views(views_);
  Vec<T> grad_points[kBlockRuns][3] = {};
  for (int64_t index = indices.begin; index < indices.end; ++index) {
    const int64_t view = block.views[index];
    const GridView<T>& camera = task.scene.cameras[block.tile.slot * task.views + view];
    for (int run = 0; run < block.run_count; ++run) {
      const auto [grad_x, grad_y] = position_gradients_[index * kBlockRuns + run];
      const auto [i, j, k] = camera.template backpropagate<VectorMath>(
          locator.get_point(run), locator.get_position(index, run), grad_x, grad_y, task.in.padding,
          tile_sums_[view - views_.begin]);
      grad_points[run][0] += i, grad_points[run][1] += j, grad_points[run][2] += k;
    }
  }
  const int64_t voxel_count = task.tiling.count_voxels();
  for (int run = 0; sums_.points_.data() && run < block.run_count; ++run) {
    const Range voxels = task.tiling.get_run_voxels(block.tile, block.offsets[run]);
    for (int axis = 0; axis < 3; ++axis) {
      store_first(&sums_.points_[(3 * view_part_ + axis) * voxel_count + voxels.begin],
                  grad_points[run][axis], voxels.size());
    }
  }
}

template <class T>
void GeometrySums<T>::Accumulator::finish_tile(const Tile& tile) {
  const int64_t first_camera = tile.slot * sums_.task_.views + views_.begin;
  double* total = &sums_.projection_[part_ * sums_.part_size_ + first_camera * kCount];
  for (int64_t index = 0; index < views_.size(); ++index) {
    const auto vectors = bit_cast<std::array<Vec<T>, kCount>>(std::exchange(tile_sums_[index], {}));
    for (const Vec<T>& vector : vectors) *total++ += sum_lanes(vector);
  }
}

template class GeometrySums<float>;
template class GeometrySums<double>;

}  // namespace pk::PK_ISA
