// The running softmax of soft_argmax: merging the states of parts of a volume, and the results and
// gradients of the whole. Coordinates are voxel indices less (shape - 1) / 2, which halves their
// rounding.
#pragma once

#include <cfloat>

#include "common/tensor.h"

namespace pk {

// A number, or where a compiled program varies it, a pointer to one on the kernel's device.
struct ScalarArgument {
  double value;
  const double* pointer;

  PK_INLINE operator double() const { return pointer ? *pointer : value; }
};

// How voxel indices become the result. GPU kernels are compiled for each.
enum class OutputSpace : uint8_t {
  shared_spacing,    // no grid, or a spacing of (3,)
  per_grid_spacing,  // a spacing of (P, 3)
  pixels,            // soft_argmax_2d: a heatmap is a volume of H × 1 × W, and gives x and y
};

// As pose_kernels/ops/soft_argmax/op.py checks and passes them, but `logits` is always 5-D.
struct SoftArgmaxInputs {
  Tensor logits, center, spacing, rotation;
  ScalarArgument beta;
  bool stats;
  OutputSpace space;
};

// A row of the result is the position, then with stats the peak, the variance and the logsumexp.
template <OutputSpace kSpace>
struct ResultLayout {
  static constexpr bool kIsPlanar = kSpace == OutputSpace::pixels;
  static constexpr int kPeak = kIsPlanar ? 2 : 3, kVariance = kPeak + 1, kLogSumExp = 2 * kPeak + 1;

  PK_INLINE static constexpr bool has_axis(int axis) { return !kIsPlanar || axis != 1; }
  // Of a volume's axis, within the position or the variance.
  PK_INLINE static constexpr int get_column(int axis) { return kIsPlanar ? axis == 0 : axis; }

  PK_INLINE static double load_spacing(const SoftArgmaxInputs& in, int64_t grid, int axis) {
    if constexpr (kSpace == OutputSpace::per_grid_spacing)
      return in.spacing.load_double(grid, axis);
    return !kIsPlanar && in.spacing ? in.spacing.load_double(axis) : 1;
  }
};

// Calls `body` with the ResultLayout of `space`.
template <class Body>
inline __attribute__((always_inline)) void dispatch_result_layout(OutputSpace space, Body&& body) {
  switch (space) {
    case OutputSpace::per_grid_spacing:
      return body(ResultLayout<OutputSpace::per_grid_spacing>{});
    case OutputSpace::pixels:
      return body(ResultLayout<OutputSpace::pixels>{});
    default:
      return body(ResultLayout<OutputSpace::shared_spacing>{});
  }
}

// The initial running maximum. Being finite, it gives masked voxels a weight of 0, not NaN.
template <class Real>
PK_INLINE constexpr Real get_lowest() {
  return std::is_same_v<Real, float> ? -FLT_MAX : -DBL_MAX;
}

// A set of voxels, each with the weight e^(beta (logit - max_logit)). The summary that forward
// keeps for backward is one of these per volume.
template <class Real>
struct SoftmaxState {
  // The largest logit, or without stats one near it. It may ignore a NaN, but sum_exp never does.
  Real max_logit;
  Real sum_exp;      // the sum of the weights
  Real mean[3];      // 0 while sum_exp is 0
  Real variance[3];  // only with stats
  Real max_count;    // only with stats: how many logits equal max_logit

  PK_INLINE static SoftmaxState empty() { return {get_lowest<Real>(), 0, {}, {}, 0}; }

  // Chan's update: unlike sums of squares, it keeps the variance of a sharp peak.
  // Real may be a vector, with a matching Exp.
  template <bool kStats = true, class Exp = ScalarExp>
  PK_INLINE void merge(const SoftmaxState& other, Real beta) {
    const auto rises = other.max_logit > max_logit;
    const Real decay =
        Exp{}(beta * (rises ? max_logit - other.max_logit : other.max_logit - max_logit));
    const Real self_sum = rises ? sum_exp * decay : sum_exp,
               other_sum = rises ? other.sum_exp : other.sum_exp * decay;
    sum_exp = self_sum + other_sum;
    const Real inverse = sum_exp > 0 ? 1 / sum_exp : 0, self_weight = self_sum * inverse,
               other_weight = other_sum * inverse;
    PK_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      const Real delta = other.mean[axis] - mean[axis];
      // Update from the side with the larger weight, whose mean then stays exact.
      mean[axis] = other_weight > self_weight ? other.mean[axis] - self_weight * delta
                                              : mean[axis] + other_weight * delta;
      if constexpr (kStats) {
        variance[axis] = self_weight * (variance[axis] + other_weight * delta * delta) +
                         other_weight * other.variance[axis];
      }
    }
    if constexpr (kStats)
      max_count = (rises ? 0 : max_count) + (other.max_logit >= max_logit ? other.max_count : 0);
    max_logit = rises ? other.max_logit : max_logit;
  }
};

// Writes one volume's rows of the result and of the summary, which are contiguous and of Real.
template <class Real, class Layout, class Sum>
PK_INLINE void write_result(const SoftArgmaxInputs& in, int64_t grid, int64_t channel,
                            const SoftmaxState<Sum>& state, const Tensor& result,
                            const Tensor& summary) {
  const Sum nan_if_invalid = state.sum_exp > 0 ? 0 : NAN;  // all masked, or a NaN among the logits
  Real* out = &result.at<Real>(grid, channel, 0);
  auto& saved = *reinterpret_cast<SoftmaxState<Real>*>(&summary.at<Real>(grid, channel, 0));
  saved.max_logit = state.max_logit;
  saved.sum_exp = state.sum_exp + nan_if_invalid;
  saved.max_count = state.max_count;
  double offset[3];
  PK_UNROLL
  for (int axis = 0; axis < 3; ++axis) {
    const double step = Layout::load_spacing(in, grid, axis);
    saved.mean[axis] = state.mean[axis];
    saved.variance[axis] = state.variance[axis];
    offset[axis] = (state.mean[axis] + nan_if_invalid) * step;
    if (in.stats && Layout::has_axis(axis)) {
      out[Layout::kVariance + Layout::get_column(axis)] =
          (state.variance[axis] + nan_if_invalid) * step * step;
    }
  }
  PK_UNROLL
  for (int world = 0; world < 3; ++world) {
    if constexpr (Layout::kIsPlanar) {
      if (Layout::has_axis(world)) {
        out[Layout::get_column(world)] = (in.logits.size[2 + world] - 1) / 2.0 + offset[world];
      }
      continue;
    }
    double position =
        in.center ? in.center.load_double(grid, world) : (in.logits.size[2 + world] - 1) / 2.0;
    PK_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      position +=
          offset[axis] * (in.rotation ? in.rotation.load_double(grid, world, axis) : world == axis);
    }
    out[world] = position;
  }
  if (in.stats) {
    out[Layout::kPeak] = 1 / (state.sum_exp + nan_if_invalid);
    out[Layout::kLogSumExp] = state.max_logit == INFINITY
                                  ? state.max_logit
                                  : in.beta * state.max_logit + log(state.sum_exp);
  }
}

// The gradient of one volume's logits. For a voxel at coordinates c it is
//   e^(beta (logit - max_logit)) * (constant + the sum over axes of evaluate(axis, c[axis])),
// plus grad_at_max where the logit equals max_logit: the peak's gradient is shared evenly among
// ties.
template <class Real>
struct GradCoefficients {
  Real max_logit, constant, grad_at_max, mean[3], linear[3], quadratic[3];

  GradCoefficients() = default;
  template <class Layout>
  PK_INLINE GradCoefficients(Layout, const SoftArgmaxInputs& in, int64_t grid, int64_t channel,
                             const Tensor& summary, const Tensor& grad) {
    const auto& state = *reinterpret_cast<SoftmaxState<Real>*>(&summary.at<Real>(grid, channel, 0));
    const auto get_grad = [&](int column) { return grad.at<Real>(grid, channel, column); };
    const Real scale = static_cast<Real>(in.beta) / state.sum_exp;
    max_logit = state.max_logit;
    constant =
        in.stats ? scale * (get_grad(Layout::kLogSumExp) - get_grad(Layout::kPeak) / state.sum_exp)
                 : 0;
    grad_at_max = in.stats ? scale * get_grad(Layout::kPeak) / state.max_count : 0;
    PK_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      if (!Layout::has_axis(axis)) {
        mean[axis] = linear[axis] = quadratic[axis] = 0;
        continue;
      }
      const int column = Layout::get_column(axis);
      const Real step = Layout::load_spacing(in, grid, axis);
      Real grad_mean = in.rotation ? 0 : get_grad(column);
      PK_UNROLL
      for (int world = 0; world < 3; ++world) {
        if (in.rotation)
          grad_mean += get_grad(world) * Real(in.rotation.load_double(grid, world, axis));
      }
      mean[axis] = state.mean[axis];
      linear[axis] = scale * step * grad_mean;
      quadratic[axis] = in.stats ? scale * step * step * get_grad(Layout::kVariance + column) : 0;
      if (in.stats) constant -= quadratic[axis] * state.variance[axis];
    }
  }

  // V is Real or a vector of it.
  template <class V>
  PK_INLINE V evaluate(int axis, V coordinate) const {
    const V delta = coordinate - mean[axis];
    return delta * (linear[axis] + quadratic[axis] * delta);
  }
};

}  // namespace pk
