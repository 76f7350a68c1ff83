// The scratch memory of unproject's main kernels.
#pragma once

#include "unproject/cuda_layout.cuh"

namespace pk {

// The gradient of the packed heatmaps. Integer sums do not depend on their order, so deterministic
// mode adds to `fixed`; only NaN and infinity, for which order does not matter either, go to
// `real`.
template <class Real>
struct Sums {
  Pack<Real, kPack>* real;      // null if the heatmaps' gradient is not needed
  Pack<int64_t, kPack>* fixed;  // or null
  const double* scale;          // to fixed point, and back
};

template <class T>
struct Prepared {
  PreparedView<RealOf<T>>* views;  // for each grid and view
  Pack<T, kPack>* packed;          // null if the heatmaps are not needed
  Sums<RealOf<T>> sums;
  RealOf<T>* weights;  // scaled, for each grid, view and channel; null without view weights
  int channels;        // of `weights`. The general kernels have them padded to whole chunks.

  // Channels past the last one, which pad a pack, take the last one's weight.
  PK_DEVICE RealOf<T> get_weight(int64_t grid_view, int channel) const {
    return weights ? weights[grid_view * channels + min_value(channel, channels - 1)] : 1;
  }
  // A group's weights in one load. Only for the general kernels.
  PK_DEVICE Pack<RealOf<T>, kPack> get_weights(int64_t grid_view, int first_channel) const {
    if (!weights) return {1, 1, 1, 1};
    return *reinterpret_cast<Pack<RealOf<T>, kPack>*>(weights + grid_view * channels +
                                                      first_channel);
  }
};

// The launchers of cuda_packing.cu, which compiles their kernels once for both passes.
template <class T>
struct Packing {
  // Allocates and fills what a main kernel needs.
  static Prepared<T> prepare(const GpuCall& call, const GeneralUnprojectInputs& in, bool is_general,
                             const PackedLayout& layout, bool with_heatmaps, bool with_sums = false,
                             const Tensor& fixed_scale = {});
  static void unpack(const GpuCall& call, const PackedLayout& layout, const Sums<RealOf<T>>& sums,
                     const Tensor& target);
};

}  // namespace pk
