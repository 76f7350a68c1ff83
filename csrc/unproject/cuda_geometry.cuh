// The gradients of the projections and of the points, in unproject's backward kernels.
//
// Each block stores its own partial sums, so there are no atomics, and results repeat.
#pragma once

#include "unproject/cuda_sampling.cuh"

namespace pk {

// Returns to lane i the sum of values[i] over the warp. Each step halves the values that a lane
// keeps, so this takes 31 shuffles where separate sums would take 160.
template <class Real>
PK_DEVICE Real sum_and_distribute(Real (&values)[kWarp]) {
  PK_UNROLL
  for (int step = 1; step <= 5; ++step) {
    const int half = kWarp >> step;
    const bool keeps_upper = lane_index() & half;
    PK_UNROLL
    for (int i = 0; i < kWarp / 2; ++i) {
      if (i >= half) break;
      const Real lower = values[i], upper = values[i + half];
      values[i] = (keeps_upper ? upper : lower) + shuffle_xor(keeps_upper ? lower : upper, half);
    }
  }
  return values[0];
}

// The outputs, as gpu_sums.py describes them. Either may be absent.
struct GeometryParts {
  Tensor points, projections;

  PK_INLINE explicit operator bool() const { return points || projections; }
};

// One thread's state.
template <class T, bool kGeneral>
struct GeometryGradient {
  using Real = RealOf<T>;
  static constexpr int kWarps = VoxelTiling::kVoxels / kWarp;
  static constexpr int kCount = ProjectionGradient<Real>::kCount;
  struct Shared {
    Real warp_sums[kWarps][kWarp];
  };

  const Voxel<Real, true>& voxel;
  const PackedLayout& layout;
  const GeometryParts& parts;
  Shared& shared;
  Point<Real> point_gradient = {};

  // All threads call this. `weight` times `gradients` is the gradient of the voxel's samples.
  PK_DEVICE void add_view(const PreparedView<Real>& view, const Pack<T, kPack>* chunk,
                          Projection<Real> at, const Pack<Real, kPack>* gradients, Real weight) {
    Real grad_x = 0, grad_y = 0;
    at.seen &= weight != 0;
    if (at.seen) differentiate_samples(at, chunk, view.column_major, gradients, grad_x, grad_y);
    const Point<Real> point = {voxel.coordinates[0], voxel.coordinates[1], voxel.coordinates[2]};
    ProjectionGradient<Real> terms = {};
    const Point<Real> term = view.camera.template backpropagate<ScalarMath>(
        point, at, weight * grad_x, weight * grad_y, voxel.in.padding, terms);
    point_gradient.i += term.i, point_gradient.j += term.j, point_gradient.k += term.k;
    if (!parts.projections) return;
    Real values[kWarp] = {};
    memcpy(values, &terms, sizeof(terms));
    shared.warp_sums[warp_index()][lane_index()] = sum_and_distribute(values);
  }

  // The block synchronises between add_view and this, and again before the next add_view.
  PK_DEVICE void store_view(int view) const {
    if (!parts.projections || thread_index() >= kCount) return;
    Real total = 0;
    for (int warp = 0; warp < kWarps; ++warp) total += shared.warp_sums[warp][thread_index()];
    parts.projections.at<Real>(voxel.grid, voxel.chunk, voxel.tile, view, thread_index()) = total;
  }

  PK_DEVICE void store_point() const {
    if (!parts.points || !voxel.inside) return;
    const int* index = voxel.index;
    Real* target = &parts.points.at<Real>(voxel.slice, voxel.grid, index[0], index[1], index[2]);
    target[0] = point_gradient.i, target[1] = point_gradient.j, target[2] = point_gradient.k;
  }

 private:
  // Sums over the channels first, so that a tap costs what it does in the forward pass.
  PK_DEVICE void differentiate_samples(const Projection<Real>& at, const Pack<T, kPack>* chunk,
                                       bool column_major, const Pack<Real, kPack>* gradients,
                                       Real& grad_x, Real& grad_y) const {
    const Taps<Real, true> taps(at.x, at.y, 1, false);
    const uint32_t pitch = taps.get_pitch(column_major, layout),
                   corner = taps.get_corner(column_major, pitch);
    Real dots[4] = {};  // in the order of the packed pixels
    PK_NO_UNROLL
    for (uint32_t group = 0; group < layout.groups.value; ++group) {
      const Pack<Real, kPack> gradient = gradients[group];
      PK_UNROLL
      for (int tap = 0; tap < 4; ++tap) {
        const Pack<T, kPack> pixel =
            (chunk + (corner + tap / 2 * pitch + group * layout.pixels))[tap % 2];
        PK_UNROLL
        for (int i = 0; i < kPack; ++i) {
          // A channel of weight 0 may hold NaN.
          if (gradient.lane[i] != 0) dots[tap] += gradient.lane[i] * Real(pixel.lane[i]);
        }
      }
    }
    const Real beside = column_major ? dots[2] : dots[1], below = column_major ? dots[1] : dots[2];
    const Real right = at.x - taps.column, down = at.y - taps.row;
    grad_x = (1 - down) * (beside - dots[0]) + down * (dots[3] - below);
    grad_y = (1 - right) * (below - dots[0]) + right * (dots[3] - beside);
  }
};

// The kernels without kGeneral have no geometry gradients.
template <class T>
struct GeometryGradient<T, false> {
  struct Shared {};

  PK_DEVICE GeometryGradient(const auto&...) {}
  PK_DEVICE void add_view(const auto&...) {}
  PK_DEVICE void store_view(int) const {}
  PK_DEVICE void store_point() const {}
};

}  // namespace pk
