// One keypoint's Gaussian and its gradient, for the CPU and CUDA kernels.
#pragma once

#include "common/tensor.h"

namespace pk {

// A profile is 0 from this many sigmas on, as in pose_kernels/ops/render_heatmaps/reference.py.
constexpr int kTailSigmas = 8;

// A keypoint's gradient is made of sums over the pixels where its Gaussian is the maximum. Each
// term is the heatmap's gradient times the Gaussian of peak 1, times a factor: u, v, 1 or u² + v²,
// where u and v are the pixel's offsets from the keypoint in sigmas.
enum GradientSum { kSumX, kSumY, kSumConfidence, kSumSigma, kGradientSumCount };

template <class Real>
struct GaussianKeypoint {
  Real x, y, confidence, sigma;

  PK_INLINE bool is_valid() const {
    const bool finite = (x - x) + (y - y) + (confidence - confidence) == 0;
    return finite && confidence > 0 && sigma > 0;
  }

  // The pixels of an axis outside which the profile is 0. `center` is a valid keypoint's x or y.
  template <class Range, class Index>
  PK_INLINE Range get_support(Real center, Index length) const {
    const Real radius = kTailSigmas * sigma;
    const auto clamp = [&](Real pixel) {
      return pixel <= 0 ? 0 : pixel < Real(length) ? Index(pixel) : length;
    };
    return {clamp(std::ceil(center - radius)), clamp(std::floor(center + radius) + 1)};
  }

  // From the GradientSum of `index` to the gradient of that field of a valid keypoint.
  PK_INLINE Real to_gradient(int index, Real sum) const {
    return index == kSumConfidence ? sum : sum * confidence / sigma;
  }
};

}  // namespace pk
