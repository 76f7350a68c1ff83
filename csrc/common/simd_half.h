// Vectors of float16 and bfloat16.
#pragma once

#include "common/simd.h"

namespace pk::PK_ISA {

// The bits of as many 16-bit floats as a vector has float lanes.
using HalfBits = Vec<uint16_t, kLanes<float>>;

PK_INLINE Vec<uint32_t> zero_extend(HalfBits bits) {
#if defined(__AVX512F__)
  return (Vec<uint32_t>)_mm512_cvtepu16_epi32((__m256i)bits);
#elif defined(__AVX2__)
  return (Vec<uint32_t>)_mm256_cvtepu16_epi32((__m128i)bits);
#else
  return __builtin_convertvector(bits, Vec<uint32_t>);
#endif
}

PK_INLINE Vec<float> from_bfloat16(HalfBits bits) { return (Vec<float>)(zero_extend(bits) << 16); }

PK_INLINE HalfBits to_bfloat16(Vec<float> v) {
  const auto bits = (Vec<uint32_t>)v;
  const Vec<uint32_t> rounded = v == v ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
  return __builtin_convertvector(rounded, HalfBits);
}

// Whether dot_pairs works, at twice the rate of float32. Intel's takes as long as two
// multiply-adds.
inline bool has_fast_bf16_dot() {
#if defined(__AVX512F__)
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
  return false;
#endif
}
constexpr bool kMayHaveBf16Dot = kVectorBytes == 64;

// Whether the next two functions may run. Builds without AVX-512 round in software.
inline bool can_pack_bf16() {
#if defined(__AVX512F__)
  return __builtin_cpu_supports("avx512bf16");
#else
  return true;
#endif
}

// Rounds two vectors to bfloat16, in order: each lane holds a pair of neighbours.
PK_INLINE Vec<float> pack_bf16(Vec<float> first, Vec<float> second) {
#if defined(__AVX512F__)
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(first) : "v"(first), "v"(second));
#else
  const HalfBits halves[] = {to_bfloat16(first), to_bfloat16(second)};
  std::memcpy(&first, halves, sizeof first);
#endif
  return first;
}

// Likewise, but interleaved: lane i holds a[i] and b[i].
PK_INLINE Vec<float> interleave_bf16(Vec<float> a, Vec<float> b) {
  const auto halves = (Vec<uint16_t>)pack_bf16(a, b);
  return (Vec<float>)shuffle<lane_patterns::zip_halves<kLanes<float>>>(halves, halves);
}

// Adds the two products of each lane's pairs, if has_fast_bf16_dot().
PK_INLINE Vec<float> dot_pairs(Vec<float> sum, [[maybe_unused]] Vec<float> a,
                               [[maybe_unused]] Vec<float> b) {
#if defined(__AVX512F__)
  // Not the intrinsic, which would take one more build of every kernel.
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  __builtin_trap();
#endif
  return sum;
}

PK_INLINE Vec<float> from_float16(HalfBits bits) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)bits);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)bits);
#elif defined(__aarch64__)
  return vcvt_f32_f16((float16x4_t)bits);
#else
  const Vec<uint32_t> wide = zero_extend(bits), magnitude = (wide & 0x7fff) << 13;
  // The product moves the exponent's bias, which also normalises subnormals.
  const Vec<float> finite = (Vec<float>)magnitude * 0x1p112f;
  const auto special = (Vec<uint32_t>)(finite >= 0x1p16f) & 0x7f800000;
  return (Vec<float>)((Vec<uint32_t>)finite | special | (wide & 0x8000) << 16);
#endif
}

PK_INLINE HalfBits to_float16(Vec<float> v) {
#if defined(__AVX512F__)
  return (HalfBits)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (HalfBits)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  return (HalfBits)vcvt_f16_f32(v);
#else
  using Bits = Vec<uint32_t>;
  const Bits bits = (Bits)v & 0x7fffffff;
  const auto magnitude = (Vec<float>)bits;
  // Floats near 0.5 are spaced like float16's subnormals, so the addition rounds to one.
  const Bits subnormal = (Bits)(magnitude + 0.5f) - (Bits)splat(0.5f);
  const Bits normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Bits rounded = magnitude < 0x1p-14f ? subnormal : magnitude < 0x1p16f ? normal : 0x7c00;
  return __builtin_convertvector((v == v ? rounded : 0x7e00) | ((Bits)v >> 16 & 0x8000), HalfBits);
#endif
}

}  // namespace pk::PK_ISA
