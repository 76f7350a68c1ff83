// Vectors as wide as the instruction set that this file is compiled for.
//
// Arithmetic, comparisons and `mask ? a : b` come from the vector extensions of GCC and Clang. This
// header adds what those lack. Only it and simd_half.h use intrinsics.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "common/tensor.h"

#define PK_INLINE_LAMBDA __attribute__((always_inline))
// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define PK_UNROLL_HOST _Pragma("GCC unroll 16")

namespace pk::PK_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = 16;
#endif

constexpr int kCacheLine = 64;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = kLanes<T>>
using Vec = typename VectorOf<T, N>::type;

template <class V>
using Element = std::remove_cvref_t<decltype(std::declval<V>()[0])>;
template <class V>
constexpr int kSize = sizeof(V) / sizeof(Element<V>);
// What comparing two vectors gives: integers of the elements' width.
template <class V>
using Mask = decltype(std::declval<V>() < std::declval<V>());

constexpr int64_t ceil_div(int64_t a, int64_t b) { return pk::ceil_div(a, b); }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Calls `f` with `value`, which lies in 1..Max, as a compile-time constant.
template <int Max, class F>
PK_INLINE void dispatch_constant(int64_t value, F&& f) {
  if constexpr (Max > 1) {
    if (value < Max) return dispatch_constant<Max - 1>(value, f);
  }
  f(std::integral_constant<int, Max>{});
}

template <class T>
PK_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class T>
PK_INLINE Vec<T> lane_indices() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return Vec<T>{T(I)...};
  }(std::make_integer_sequence<int, kLanes<T>>{});
}

template <class T, int N = kLanes<T>>
PK_INLINE Vec<T, N> load(const T* source) {
  Vec<T, N> v;
  std::memcpy(&v, source, sizeof v);
  return v;
}

template <class V>
PK_INLINE void store(Element<V>* target, V v) {
  // Unlike memcpy, a typed store lets the compiler keep pointers and sizes in registers across it.
  typedef V Unaligned __attribute__((aligned(alignof(Element<V>))));
  *reinterpret_cast<Unaligned*>(target) = v;
}

// Reads min(count, N) elements and no more; the other lanes are zero.
template <class T, int N = kLanes<T>>
PK_INLINE Vec<T, N> load_first(const T* source, int64_t count) {
  using V = Vec<T, N>;
  if (count >= N) [[likely]] {
    return load<T, N>(source);
  }
#if defined(__AVX512F__)
  const uint64_t bytes = (uint64_t{1} << count * sizeof(T)) - 1;
  if constexpr (sizeof(V) == 64) return (V)_mm512_maskz_loadu_epi8(bytes, source);
  if constexpr (sizeof(V) == 32) return (V)_mm256_maskz_loadu_epi8(bytes, source);
#elif defined(__AVX2__)
  if constexpr (sizeof(V) == 32) {
    const auto words = lane_indices<int32_t>() < int32_t(count * sizeof(T) / 4);
    return (V)_mm256_maskload_ps(reinterpret_cast<const float*>(source), (__m256i)words);
  }
#endif
  V v{};
  PK_UNROLL_HOST
  for (int i = 0; i < N - 1; ++i) {
    if (i < count) v[i] = source[i];
  }
  return v;
}

// Writes the first min(count, lanes) elements and no more.
template <class V>
PK_INLINE void store_first(Element<V>* target, V v, int64_t count) {
  if (count >= kSize<V>) [[likely]] {
    return store(target, v);
  }
#if defined(__AVX512F__)
  const uint64_t bytes = (uint64_t{1} << count * sizeof(*target)) - 1;
  if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi8(target, bytes, (__m512i)v);
  if constexpr (sizeof(V) == 32) return _mm256_mask_storeu_epi8(target, bytes, (__m256i)v);
#endif
  PK_UNROLL_HOST
  for (int i = 0; i < kSize<V> - 1; ++i) {
    if (i < count) target[i] = v[i];
  }
}

// Lane i of the result is lane Source(i) of `a` followed by `b`.
template <auto Source, class V>
PK_INLINE V shuffle(V a, V b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) PK_INLINE_LAMBDA {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Source(I)...);
#else
    return __builtin_shuffle(a, b, Mask<V>{Element<Mask<V>>(Source(I))...});
#endif
  }(std::make_integer_sequence<int, kSize<V>>{});
}

namespace lane_patterns {
template <int N, int Half>
constexpr int zip_in_quads(int i) {
  return i / 4 * 4 + 2 * Half + i % 4 / 2 + i % 2 * N;
}
template <int N, int Block, int Half>
constexpr int zip_blocks(int i) {
  return (i & Block ? N + i - Block : i) + Half * Block;
}
template <int N, int Half>
constexpr int zip(int i) {
  return Half * N / 2 + i / 2 + i % 2 * N;
}
template <int Half>
constexpr int zip_halves(int i) {
  return i / 2 + i % 2 * Half;
}
template <int Distance>
constexpr int shift(int i) {
  return i + Distance;
}
template <int Parity>
constexpr int unzip(int i) {
  return 2 * i + Parity;
}
template <int Distance>
constexpr int exchange(int i) {
  return i ^ Distance;
}
}  // namespace lane_patterns

// Transposes the 4 × 4 matrix that four vectors hold in each group of four lanes.
template <class V>
PK_INLINE void transpose_quads(V* rows) {
  constexpr auto low = lane_patterns::zip_in_quads<kSize<V>, 0>;
  constexpr auto high = lane_patterns::zip_in_quads<kSize<V>, 1>;
  const V a = shuffle<low>(rows[0], rows[2]), b = shuffle<low>(rows[1], rows[3]);
  const V c = shuffle<high>(rows[0], rows[2]), d = shuffle<high>(rows[1], rows[3]);
  rows[0] = shuffle<low>(a, b);
  rows[1] = shuffle<high>(a, b);
  rows[2] = shuffle<low>(c, d);
  rows[3] = shuffle<high>(c, d);
}

// Transposes a square of as many vectors as there are lanes.
template <class V, int Block = 1>
PK_INLINE void transpose(V* rows) {
  constexpr int n = kSize<V>;
  if constexpr (Block == 1 && sizeof(Element<V>) == 4) {
    PK_UNROLL_HOST
    for (int i = 0; i < n; i += 4) transpose_quads(rows + i);
    transpose<V, 4>(rows);
  } else if constexpr (Block < n) {
    PK_UNROLL_HOST
    for (int i = 0; i < n; ++i) {
      if (i & Block) continue;
      const V a = rows[i], b = rows[i + Block];
      rows[i] = shuffle<lane_patterns::zip_blocks<n, Block, 0>>(a, b);
      rows[i + Block] = shuffle<lane_patterns::zip_blocks<n, Block, 1>>(a, b);
    }
    transpose<V, 2 * Block>(rows);
  }
}

// Combines all lanes, and leaves the result in each.
template <class V, class Combine, int Distance = kSize<V> / 2>
PK_INLINE V reduce_lanes(V v, Combine combine) {
  if constexpr (Distance == 0) {
    return v;
  } else {
    const V other = shuffle<lane_patterns::exchange<Distance>>(v, v);
    return reduce_lanes<V, Combine, Distance / 2>(combine(v, other), combine);
  }
}

template <class V>
PK_INLINE Element<V> sum_lanes(V v) {
  return reduce_lanes(v, [](V a, V b) PK_INLINE_LAMBDA { return a + b; })[0];
}

// Lane i of the result is the sum of the lanes of rows[i]. The rows are overwritten.
template <class V, int Block = 1>
PK_INLINE V sum_rows(V* rows) {
  constexpr int n = kSize<V>;
  if constexpr (Block == n) {
    return rows[0];
  } else {
    PK_UNROLL_HOST
    for (int i = 0; i < n; i += 2 * Block) {
      rows[i] = shuffle<lane_patterns::zip_blocks<n, Block, 0>>(rows[i], rows[i + Block]) +
                shuffle<lane_patterns::zip_blocks<n, Block, 1>>(rows[i], rows[i + Block]);
    }
    return sum_rows<V, 2 * Block>(rows);
  }
}

template <class M>
PK_INLINE bool is_any_set(M mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#else
  const auto words = (Vec<uint64_t>)mask;
  return words[0] | words[1];
#endif
}

// Concatenates the four elements at each of `address(0)`, `address(1)`, ... into one vector.
template <class T, class Address>
PK_INLINE Vec<T> load_quads(Address address) {
  const auto quad = [&](int i) PK_INLINE_LAMBDA { return load<T, 4>(address(i)); };
#if defined(__AVX512F__)
  if constexpr (kLanes<T> == 16) {
    const __m512 two = _mm512_insertf32x4(_mm512_castps128_ps512(quad(0)), quad(1), 1);
    return _mm512_insertf32x4(_mm512_insertf32x4(two, quad(2), 2), quad(3), 3);
  } else {
    return _mm512_insertf64x4(_mm512_castpd256_pd512(quad(0)), quad(1), 1);
  }
#elif defined(__AVX2__)
  if constexpr (kLanes<T> == 8) return _mm256_set_m128(quad(1), quad(0));
#endif
  if constexpr (kLanes<T> == 4) return quad(0);
}

// splat(numbers[i]), from an array of whole quads. With AVX a quad's four share one load: the
// shuffles are cheaper than more loads would be.
template <class T>
PK_INLINE Vec<T> splat_element(const T* numbers, int i) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>) {
    const Vec<T> quads = _mm512_broadcast_f32x4(load<T, 4>(numbers + i / 4 * 4));
    return _mm512_permutevar_ps(quads, _mm512_set1_epi32(i % 4));
  }
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<T, float>) {
    const Vec<T> quads = _mm256_broadcast_ps(reinterpret_cast<const __m128*>(numbers + i / 4 * 4));
    if (i % 4 == 0) return _mm256_shuffle_ps(quads, quads, 0x00);
    if (i % 4 == 1) return _mm256_shuffle_ps(quads, quads, 0x55);
    if (i % 4 == 2) return _mm256_shuffle_ps(quads, quads, 0xaa);
    return _mm256_shuffle_ps(quads, quads, 0xff);
  }
#endif
  return splat(numbers[i]);
}

// The larger of the two, or `b` if either is NaN.
template <class V>
PK_INLINE V vector_max(V a, V b) {
  // Compilers find this instruction by themselves only when neither side is a constant.
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm256_max_ps(a, b);
#endif
  return a > b ? a : b;
}

// For numbers that fit an integer of their own width.
template <class V>
PK_INLINE V vector_floor(V x) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm512_floor_ps(x);
  if constexpr (std::is_same_v<V, Vec<double>>) return _mm512_floor_pd(x);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm256_floor_ps(x);
  if constexpr (std::is_same_v<V, Vec<double>>) return _mm256_floor_pd(x);
#endif
  const V truncated = __builtin_convertvector(__builtin_convertvector(x, Mask<V>), V);
  return truncated > x ? truncated - 1 : truncated;
}

// Compilers emit one vector instruction for this only when they vectorise loops.
template <class V>
PK_INLINE V vector_sqrt(V x) {
  [[maybe_unused]] constexpr bool kFloat = std::is_same_v<Element<V>, float>;
#if defined(__AVX512F__)
  if constexpr (kFloat) return _mm512_sqrt_ps(x);
  if constexpr (!kFloat) return _mm512_sqrt_pd(x);
#elif defined(__AVX2__)
  if constexpr (kFloat) return _mm256_sqrt_ps(x);
  if constexpr (!kFloat) return _mm256_sqrt_pd(x);
#elif defined(__SSE2__)
  if constexpr (kFloat) return _mm_sqrt_ps(x);
  if constexpr (!kFloat) return _mm_sqrt_pd(x);
#endif
  for (int i = 0; i < kSize<V>; ++i) x[i] = std::sqrt(x[i]);
  return x;
}

// `mask ? a : b` for the result of a comparison. The operator would compare it with 0 again.
template <class V>
PK_INLINE V vector_select(Mask<V> mask, V a, V b) {
  return (V)((mask & (Mask<V>)a) | (~mask & (Mask<V>)b));
}

// 2^x is scale_by_power(2^fraction, power). The fraction lies in [0, 1] for floats, which
// saves AVX-512 a subtraction, and in [-0.5, 0.5] for doubles.
template <class V>
struct Exponent {
  V fraction, power;
};

#if defined(__AVX512F__)
PK_INLINE Exponent<Vec<float>> split_exponent(Vec<float> x) {
  return {_mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC), x};
}
PK_INLINE Vec<float> scale_by_power(Vec<float> v, Vec<float> power) {
  return _mm512_scalef_ps(v, power);  // which rounds the power down
}
PK_INLINE Vec<float> cap_exponent(Vec<float> x) { return x; }  // that overflows to infinity
#endif

template <class V>
PK_INLINE Exponent<V> split_exponent(V x) {
  using Limits = std::numeric_limits<Element<V>>;
  constexpr Element<V> kBias = Limits::max_exponent - 1;
  // Adding this rounds to a whole number, and leaves its biased exponent in the lowest bits.
  constexpr Element<V> kRound = (int64_t{3} << (Limits::digits - 2)) + kBias;
  x = vector_max(splat(-kBias), x);
  const V whole = std::is_same_v<Element<V>, float> ? vector_floor(x) : x + kRound - kRound;
  return {x - whole, whole + kRound};
}
template <class V>
PK_INLINE V scale_by_power(V v, V power) {
  using Bits = Vec<std::make_unsigned_t<Element<Mask<V>>>>;
  return v * (V)((Bits)power << (std::numeric_limits<Element<V>>::digits - 1));
}

// Keeps 2^x from wrapping around. NaN stays NaN.
template <class V>
PK_INLINE V cap_exponent(V x) {
  const V cap = splat<Element<V>>(64);
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm256_min_ps(cap, x);  // see `vector_max`
#endif
  return cap < x ? cap : x;
}

// Flushes this thread's subnormal results to zero for its lifetime. Each costs many x86 processors
// over a hundred cycles, and the tail of a sharp softmax has many.
struct FlushToZero {
#if defined(__SSE2__)
  const unsigned before = _mm_getcsr();

  FlushToZero() { _mm_setcsr(before | _MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(before); }
#endif
};

}  // namespace pk::PK_ISA
