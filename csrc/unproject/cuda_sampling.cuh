// What a thread of unproject's main kernels does in both passes: project, sample and reduce.
//
// With kGeneral a kernel takes UnprojectOptions and the reduction at run time, as branches that all
// threads take alike. Without it, it serves calls that are `is_basic`, and has no code for the
// rest.
#pragma once

#include "unproject/cuda_layout.cuh"

namespace pk {

// The heatmap is read where `seen`. A view may take part without being read, with a sample of 0.
template <class Real>
struct VoxelProjection : Projection<Real> {
  bool takes_part;
};

// This thread's voxel, and its block's channels and views.
template <class Real, bool kGeneral>
struct Voxel : VoxelTiling::ThreadPosition {
  const UnprojectInputsOf<kGeneral>& in;
  const VoxelTiling& tiling;
  uint32_t chunk, first_view = 0;
  Real coordinates[3] = {};  // only with kGeneral

  PK_DEVICE Voxel(const UnprojectInputsOf<kGeneral>& in, const PackedLayout& layout,
                  const VoxelTiling& tiling)
      : Voxel(in, layout, tiling, tiling.locate_thread()) {}

  // Field by field: on Blackwell a whole copy turns `inside` from a predicate into a register,
  // which the forward kernel cannot spare.
  PK_DEVICE Voxel(const UnprojectInputsOf<kGeneral>& in, const PackedLayout& layout,
                  const VoxelTiling& tiling, const ThreadPosition& at)
      : ThreadPosition{
            at.grid, at.slice, at.tile, {at.index[0], at.index[1], at.index[2]}, at.inside},
        in(in),
        tiling(tiling),
        chunk(slice) {
    if constexpr (kGeneral) {
      first_view = slice;
      chunk = layout.chunks.split_index(first_view);
      PK_UNROLL
      for (int axis = 0; axis < 3; ++axis) {
        coordinates[axis] = in.points && inside ? in.points.template at<Real>(
                                                      grid, index[0], index[1], index[2], axis)
                                                : get_centered_index(axis);
      }
    }
  }

  // The block's views are first_view up to this one. A grid that reads no frame has no views.
  PK_DEVICE int get_end_view(int view_count) const {
    return kGeneral && in.reduce == Reduce::none ? min_value<int>(first_view + 1, view_count)
                                                 : view_count;
  }

  PK_DEVICE bool is_nearest() const {
    if constexpr (kGeneral) return in.mode == Mode::nearest;
    return false;
  }

  // `volume` is from move_views_last.
  template <class T>
  PK_DEVICE T* get_address(const Tensor& volume, int channel) const {
    return &volume.at<T>(grid, channel, index[0], index[1], index[2], first_view);
  }

  PK_DEVICE VoxelProjection<Real> project(const GridView<Real>& view) const {
    // The copy is read with vector loads.
    const GridView<Real> camera = view;
    if constexpr (kGeneral) {
      const Projection<Real> ray =
          camera.template distort<ScalarMath>(coordinates[0], coordinates[1], coordinates[2]);
      const Projection<Real> at = camera.template locate<ScalarMath>(ray, in.mode, in.padding);
      // A camera with an empty image only pads the rig.
      const bool exists = inside & (camera.image_size[0] > 0) & (camera.image_size[1] > 0);
      const bool seen = at.seen & exists;
      const bool takes_part = exists & (in.padding != Padding::none || camera.crop(ray).seen);
      return {{seen ? at.x : 0, seen ? at.y : 0, seen}, takes_part};
    } else {
      Projection<Real> at =
          camera.project(get_centered_index(0), get_centered_index(1), get_centered_index(2));
      at.seen &= inside;
      return {at, at.seen};
    }
  }

 private:
  PK_DEVICE Real get_centered_index(int axis) const {
    return index[axis] - Real(0.5) * (tiling.size[axis] - 1);
  }
};

// The four pixels around a visible point. Taps 0 to 3 are the upper left, upper right,
// lower left and lower right. The nearest pixel is tap 0 alone, so a NaN beside it has no effect.
template <class Real, bool kGeneral>
struct Taps {
  int column, row;
  bool is_nearest;  // only with kGeneral
  Real tap_weight[4];

  PK_DEVICE Taps(Real x, Real y, Real weight, bool is_nearest)
      : column(floor(x)), row(floor(y)), is_nearest(is_nearest) {
    const Real right = x - column, lower = weight * (y - row), upper = weight - lower;
    tap_weight[1] = upper * right, tap_weight[0] = upper - tap_weight[1];
    tap_weight[3] = lower * right, tap_weight[2] = lower - tap_weight[3];
  }

  // Pixels run down the columns if `column_major`, and else along the rows.
  PK_DEVICE static uint32_t get_pitch(bool column_major, const PackedLayout& layout) {
    return column_major ? layout.rows : layout.columns;
  }
  PK_DEVICE uint32_t get_corner(bool column_major, uint32_t pitch) const {
    return ((column_major ? column : row) + 1) * pitch + (column_major ? row : column) + 1;
  }

  // sums += the sample of one group.
  template <class T>
  PK_DEVICE void add_to(Real (&sums)[kPack], const Pack<T, kPack>* chunk, uint32_t group,
                        bool column_major, const PackedLayout& layout) const {
    const uint32_t pitch = get_pitch(column_major, layout),
                   corner = get_corner(column_major, pitch);
    if (kGeneral && is_nearest) {
      const Pack<T, kPack> nearest = chunk[corner + group * layout.pixels];
      PK_UNROLL
      for (int i = 0; i < kPack; ++i) sums[i] += tap_weight[0] * Real(nearest.lane[i]);
      return;
    }
    const Real beside = tap_weight[1], below = tap_weight[2];
    const Real tap_weights[4] = {tap_weight[0], column_major ? below : beside,
                                 column_major ? beside : below, tap_weight[3]};
    PK_UNROLL
    for (int line = 0; line < 2; ++line) {
      const Pack<T, kPack>* pair = chunk + (corner + line * pitch + group * layout.pixels);
      const Pack<T, kPack> first = pair[0], second = pair[1];
      PK_UNROLL
      for (int i = 0; i < kPack; ++i) {
        sums[i] += tap_weights[2 * line] * Real(first.lane[i]);
        sums[i] += tap_weights[2 * line + 1] * Real(second.lane[i]);
      }
    }
  }
};

// As a kernel's kReduce, it stands for the reduction in the kernel's inputs.
constexpr Reduce kRunTimeReduce = Reduce::none;

// The ViewReduction of each channel of one group.
template <Reduce kReduce, class Real>
struct GroupReduction {
  ViewReduction<kReduce, Real> lanes[kPack];

  // Calls body(i, reduction) for each lane i.
  template <class Body>
  PK_DEVICE void for_each_lane(Reduce, Body body) {
    PK_UNROLL
    for (int i = 0; i < kPack; ++i) body(i, lanes[i]);
  }
};

// Every ViewReduction has three numbers, so one set of registers serves whichever is selected.
template <class Real>
struct GroupReduction<kRunTimeReduce, Real> {
  Real lanes[kPack][3] = {};

  // One branch serves all lanes.
  template <class Body>
  PK_DEVICE void for_each_lane(Reduce reduce, Body body) {
    if (reduce == Reduce::variance) {
      for_each_lane_as<Reduce::variance>(body);
    } else if (reduce == Reduce::softmax) {
      for_each_lane_as<Reduce::softmax>(body);
    } else if (reduce == Reduce::max) {
      for_each_lane_as<Reduce::max>(body);
    } else if (reduce == Reduce::mean) {
      for_each_lane_as<Reduce::mean>(body);
    } else {  // Reduce::none is the sum over the block's one view.
      for_each_lane_as<Reduce::sum>(body);
    }
  }

 private:
  template <Reduce kReduce, class Body>
  PK_DEVICE void for_each_lane_as(Body body) {
    PK_UNROLL
    for (int i = 0; i < kPack; ++i) {
      ViewReduction<kReduce, Real> reduction{lanes[i][0], lanes[i][1], lanes[i][2]};
      body(i, reduction);
      const auto& [first, second, third] = reduction;
      lanes[i][0] = first, lanes[i][1] = second, lanes[i][2] = third;
    }
  }
};

}  // namespace pk
