// Real roots of the polynomials of a lens model.
#pragma once

#include "common/tensor.h"

namespace pk {

// The first positive root of a polynomial with c[0] = 1, to float precision, or infinity.
// Between two roots of its derivative a polynomial has at most one of its own, so working up from
// the highest derivative misses none, however close two roots are.
template <int kDegree>
PK_INLINE float find_first_positive_root(const double (&c)[kDegree + 1]) {
  // Positive floats sort as their bit patterns do: 31 bisection steps find any root.
  constexpr uint32_t kMaxFloatBits = 0x7f7fffff;
  uint32_t roots[kDegree];
  uint32_t first = kMaxFloatBits + 1;
  PK_UNROLL
  for (int degree = 1; degree <= kDegree; ++degree) {
    double derivative[kDegree + 1];  // of order kDegree - degree, up to a positive factor
    double binomial = 1;
    PK_UNROLL
    for (int i = 0; i <= degree; ++i) {
      derivative[i] = binomial * c[kDegree - degree + i];
      binomial = binomial * (kDegree - degree + i + 1) / (i + 1);
    }
    const auto positive = [&](uint32_t bits) {
      double value = derivative[degree];
      PK_UNROLL
      for (int i = degree - 1; i >= 0; --i) value = value * bit_cast<float>(bits) + derivative[i];
      return value > 0;
    };
    roots[degree - 1] = kMaxFloatBits;
    uint32_t start = 0;
    PK_UNROLL
    for (int piece = 0; piece < degree; ++piece) {
      uint32_t low = start, high = start = roots[piece];
      const bool sign = positive(low);
      if (sign == positive(high)) continue;
      while (high - low > 1) {
        const uint32_t middle = low + (high - low) / 2;
        (positive(middle) == sign ? low : high) = middle;
      }
      roots[piece] = high;
      if (degree == kDegree) first = min_value(first, high);
    }
  }
  return bit_cast<float>(first);
}

}  // namespace pk
