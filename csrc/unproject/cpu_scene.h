// The geometry of one frame: its grids in its views, and the pixels that they cover.
#pragma once

#include "unproject/cpu_atlas.h"
#include "unproject/cpu_tiling.h"
#include "unproject/inputs.h"

namespace pk::PK_ISA {

// What the camera's formulas need besides arithmetic.
struct VectorMath {
  template <class V>
  PK_INLINE static V sqrt(V x) {
    return vector_sqrt(x);
  }
  template <class M, class V>
  PK_INLINE static V where(M mask, V a, V b) {
    return vector_select(mask, a, b);
  }
};

// With reduce "none" each view is a scene of its own, whose sum is that view's result.
template <class T>
struct Scene {
  Scene(const GeneralUnprojectInputs& in, int64_t frame, Range views,
        std::span<const int64_t> grids)
      : in(in),
        frame(frame),
        first_view(views.begin),
        views(views.size()),
        tiling{grids, in.shape} {}

  // Fills `cameras` and `boxes`.
  void project_grids();

  // The (V, C, H, W) part of the heatmaps or their gradient.
  Tensor select_maps(const Tensor& maps) const {
    Tensor result = drop_dimension(maps, 0, frame * maps.stride[0] + first_view * maps.stride[1]);
    result.size[0] = views;
    return result;
  }
  // The (P, C, X, Y, Z) part of the result or its gradient.
  Tensor select_volume(const Tensor& volume) const {
    if (in.reduce != Reduce::none) return volume;
    return drop_dimension(volume, 1, first_view * volume.stride[1]);
  }

  // Whether the voxels are a list of points, whose neighbours need not be near, and not a volume.
  bool is_scattered() const { return in.points && in.shape[0] == 1; }

  Box get_full_box() const {
    return {{-1, in.heatmaps.size[4] + 1}, {-1, in.heatmaps.size[3] + 1}};
  }

  const GeneralUnprojectInputs& in;
  const int64_t frame, first_view, views;
  const Tiling<T> tiling;
  std::vector<GridView<T>> cameras;  // by grid, then view
  std::vector<Box> boxes;            // an estimate of the pixels that each view needs

 private:
  static Tensor drop_dimension(Tensor tensor, int dim, int64_t offset) {
    tensor.pointer = tensor.data<char>() + offset * get_element_size(tensor.dtype);
    for (--tensor.ndim; dim < tensor.ndim; ++dim) {
      tensor.size[dim] = tensor.size[dim + 1], tensor.stride[dim] = tensor.stride[dim + 1];
    }
    return tensor;
  }
};

// The grids that read each frame. The last entry holds the padding.
inline std::vector<std::vector<int64_t>> group_grids_by_frame(const GeneralUnprojectInputs& in) {
  std::vector<std::vector<int64_t>> grids(in.heatmaps.size[0] + 1);
  for (int64_t grid = 0; grid < in.center.size[0]; ++grid) {
    const int64_t frame = in.get_frame(grid);
    if (frame == in.kOutOfRange) throw std::out_of_range("frame_index is out of range");
    (frame == in.kPadding ? grids.back() : grids[frame]).push_back(grid);
  }
  return grids;
}

// The scenes of the frames that have grids, in order.
template <class T>
std::vector<Scene<T>> make_scenes(int threads, const GeneralUnprojectInputs& in,
                                  const std::vector<std::vector<int64_t>>& grids);

}  // namespace pk::PK_ISA
