// Several vectors that one formula processes together, as in an unrolled loop.
//
// A processor's out-of-order window is limited. A long chain of dependent ones, such as a
// projection or an exponential, runs about twice as fast when a few are interleaved in the code.
#pragma once

#include <array>
#include <numbers>

#include "common/simd.h"

namespace pk::PK_ISA {

// As many as the registers hold.
constexpr int kUnroll = kVectorRegisters / 8;

template <class V>
struct UnrolledVec {
  V part[kUnroll];
};

template <class T>
constexpr bool kIsUnrolled = false;
template <class V>
constexpr bool kIsUnrolled<UnrolledVec<V>> = true;

// The UnrolledVec of `make(0)`, `make(1)`, ...
template <class Make>
PK_INLINE auto make_unrolled(Make make) {
  return [&]<int... I>(std::integer_sequence<int, I...>) PK_INLINE_LAMBDA {
    return UnrolledVec<decltype(make(0))>{{make(I)...}};
  }(std::make_integer_sequence<int, kUnroll>{});
}

// Applies `f` to each vector. An operand that is no UnrolledVec is broadcast.
template <class F, class... Operands>
PK_INLINE auto map_vectors(F f, const Operands&... operands) {
  if constexpr ((kIsUnrolled<Operands> || ...)) {
    const auto part = []<class T>(const T& operand, int i) PK_INLINE_LAMBDA {
      if constexpr (kIsUnrolled<T>) {
        return operand.part[i];
      } else {
        return operand;
      }
    };
    return make_unrolled([&](int i) PK_INLINE_LAMBDA { return f(part(operands, i)...); });
  } else {
    return f(operands...);
  }
}

// Likewise for an `f` that returns nothing.
template <class F, class... Operands>
PK_INLINE void for_each_vector(F f, const Operands&... operands) {
  map_vectors([&](auto... parts) PK_INLINE_LAMBDA { return f(parts...), 0; }, operands...);
}

#define PK_UNROLLED_OPERATOR(op)                                                      \
  template <class A, class B>                                                         \
    requires(kIsUnrolled<A> || kIsUnrolled<B>)                                        \
  PK_INLINE auto operator op(const A& a, const B& b) {                                \
    return map_vectors([](auto x, auto y) PK_INLINE_LAMBDA { return x op y; }, a, b); \
  }
#define PK_UNROLLED_ARITHMETIC(op)                                  \
  PK_UNROLLED_OPERATOR(op)                                          \
  template <class V, class B>                                       \
  PK_INLINE void operator op## = (UnrolledVec<V> & a, const B& b) { \
    a = a op b;                                                     \
  }
PK_UNROLLED_ARITHMETIC(+)
PK_UNROLLED_ARITHMETIC(-)
PK_UNROLLED_ARITHMETIC(*)
PK_UNROLLED_ARITHMETIC(/)
PK_UNROLLED_ARITHMETIC(&)
PK_UNROLLED_OPERATOR(<)
PK_UNROLLED_OPERATOR(>)
PK_UNROLLED_OPERATOR(>=)
#undef PK_UNROLLED_ARITHMETIC
#undef PK_UNROLLED_OPERATOR

template <class V>
PK_INLINE V sum_vectors(const UnrolledVec<V>& vectors) {
  V sum = vectors.part[0];
  for (int i = 1; i < kUnroll; ++i) sum += vectors.part[i];
  return sum;
}

// 2^x, for a vector of T or an UnrolledVec. It is exactly 1 at 0 and exactly 0 far below, and NaN
// stays NaN. An x that could make it overflow must go through cap_exponent first.
template <class T, class V>
PK_INLINE V vector_exp2(V x) {
  const auto parts = map_vectors([](Vec<T> v) PK_INLINE_LAMBDA { return split_exponent(v); }, x);
  const V f = map_vectors([](Exponent<Vec<T>> e) PK_INLINE_LAMBDA { return e.fraction; }, parts);
  V p;
  if constexpr (std::is_same_v<T, float>) {
    // A minimax fit to 2^f on [0, 1], with a relative error under 1e-7.
    p = f * 0.00186713145f + 0.00901702698f;
    p = ((p * f + 0.0557999164f) * f + 0.240164444f) * f + 0.693151295f;
    p = p * f + 1.0f;
  } else {
    constexpr auto kTaylor = [] {
      std::array<double, 13> terms{1};
      for (size_t i = 1; i < terms.size(); ++i) terms[i] = terms[i - 1] * std::numbers::ln2 / i;
      return terms;
    }();
    p = f * kTaylor[12] + kTaylor[11];
    PK_UNROLL_HOST
    for (int i = 10; i >= 0; --i) p = p * f + kTaylor[i];
  }
  const auto scale = [](Vec<T> v, Exponent<Vec<T>> e)
                         PK_INLINE_LAMBDA { return scale_by_power(v, e.power); };
  return map_vectors(scale, p, parts);
}

}  // namespace pk::PK_ISA
