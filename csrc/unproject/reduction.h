// The reductions over the views that see a voxel, and their derivatives.
#pragma once

#include "common/tensor.h"

namespace pk {

enum class Reduce : int { mean, sum, max, softmax, variance, none };

// Calls body.template operator()<kReduce>(). The variance is compiled only with kGeneral, and
// `none`, which reduces nothing, is the caller's to handle.
template <bool kGeneral = false, class Body>
void dispatch_reduce(Reduce reduce, Body&& body) {
  switch (reduce) {
    case Reduce::mean:
      return body.template operator()<Reduce::mean>();
    case Reduce::sum:
      return body.template operator()<Reduce::sum>();
    case Reduce::max:
      return body.template operator()<Reduce::max>();
    case Reduce::softmax:
      return body.template operator()<Reduce::softmax>();
    default:
      if constexpr (kGeneral) return body.template operator()<Reduce::variance>();
  }
}

// V is a scalar or a vector. A weight of 0 marks a view that is absent or does not see the voxel:
// its sample may then be anything. Views are numbered as a V, to be compared lane by lane.
template <Reduce kReduce, class V, class Exp = ScalarExp>
struct ViewReduction {
  V total{};       // mean, sum: the sum of w f. max: the winning view. softmax: the sum of f e^(f -
                   // max_sample)
  V weight_sum{};  // the sum of w, or of e^(f - max_sample): 0 until a view is present
  V max_sample{};  // the largest sample

  PK_INLINE void add(V sample, V weight, V view) {
    const auto present = weight != V{};
    if constexpr (kReduce == Reduce::mean || kReduce == Reduce::sum) {
      total = present ? total + weight * sample : total;
      weight_sum += weight;
    } else if constexpr (kReduce == Reduce::max) {
      // The first of equals wins, and so does the first NaN.
      const auto wins =
          present & ((weight_sum == V{}) | ((max_sample == max_sample) & !(sample <= max_sample)));
      max_sample = wins ? sample : max_sample;
      total = wins ? view : total;
      weight_sum = wins ? V{} + 1 : weight_sum;
    } else {
      const V before = weight_sum == V{} ? sample : max_sample;
      const auto rises = sample > before;
      const V decay = Exp{}(rises ? before - sample : sample - before);
      total = present ? (rises ? total * decay + sample : total + decay * sample) : total;
      weight_sum = present ? (rises ? weight_sum * decay + 1 : weight_sum + decay) : weight_sum;
      max_sample = present ? (rises ? sample : before) : max_sample;
    }
  }

  PK_INLINE V result() const {
    if constexpr (kReduce == Reduce::sum) return total;
    if constexpr (kReduce == Reduce::max) return max_sample;
    return weight_sum != V{} ? total / weight_sum : V{};
  }

  // After all views were added: the gradient of one view's sample, given that of the result.
  PK_INLINE V compute_sample_gradient(V grad, V sample, V weight, V view) const {
    V gradient;
    if constexpr (kReduce == Reduce::sum) gradient = grad * weight;
    if constexpr (kReduce == Reduce::mean) gradient = grad * (weight / weight_sum);
    if constexpr (kReduce == Reduce::max) gradient = view == total ? grad : V{};
    if constexpr (kReduce == Reduce::softmax) {
      gradient = grad * Exp{}(sample - max_sample) / weight_sum * (sample - result() + 1);
    }
    return weight != V{} ? gradient : V{};
  }

  // Likewise for its weight. Only the mean and the sum have one.
  PK_INLINE V compute_weight_gradient(V grad, V sample, V weight) const {
    // A view that holds all the weight is the mean. Dividing the rounding error of their difference
    // by a tiny weight_sum could overflow.
    const V deviation = weight == weight_sum ? V{} : sample - result();
    const V gradient = kReduce == Reduce::mean ? grad * deviation / weight_sum : grad * sample;
    return weight != V{} ? gradient : V{};
  }
};

// Welford's update, which does not cancel where the views nearly agree.
template <class V, class Exp>
struct ViewReduction<Reduce::variance, V, Exp> {
  V mean{}, weight_sum{}, variance{};

  PK_INLINE void add(V sample, V weight, V) {
    const auto present = weight != V{};
    const V inverse = 1 / (weight_sum + weight), deviation = sample - mean;
    const V step = weight_sum == V{} ? deviation : weight * inverse * deviation;
    variance = present ? weight_sum * inverse * (variance + step * deviation) : variance;
    mean = present ? mean + step : mean;
    weight_sum += weight;
  }

  PK_INLINE V result() const { return variance; }

  PK_INLINE V compute_sample_gradient(V grad, V sample, V weight, V) const {
    return weight != V{} ? 2 * grad * (weight / weight_sum) * (sample - mean) : V{};
  }

  PK_INLINE V compute_weight_gradient(V grad, V sample, V weight) const {
    const V deviation = sample - mean;
    return weight != V{} ? grad * (deviation * deviation - variance) / weight_sum : V{};
  }
};

}  // namespace pk
