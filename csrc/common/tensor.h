// A view of a torch tensor, and its element types, for host and device code alike.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

// Shared code is always inlined. An out-of-line copy built for one instruction set could be the
// one that the linker keeps for all of them.
#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define PK_INLINE __host__ __device__ __forceinline__
#else
#define PK_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define PK_UNROLL _Pragma("unroll")
#else
#define PK_UNROLL
#endif

namespace pk {

template <class To, class From>
PK_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
PK_INLINE constexpr T ceil_div(T numerator, T denominator) {
  return (numerator + denominator - 1) / denominator;
}

template <class T>
PK_INLINE constexpr T min_value(T a, T b) {
  return b < a ? b : a;
}

template <class T>
PK_INLINE constexpr T max_value(T a, T b) {
  return b > a ? b : a;
}

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  PK_INLINE explicit BFloat16(float value) {
#ifdef __CUDA_ARCH__
    bits = __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
    const uint32_t word = bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (word + 0x7fff + ((word >> 16) & 1)) >> 16;
#endif
  }
  PK_INLINE explicit operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

struct Half {
  uint16_t bits;

  Half() = default;
  // The CPU kernels convert whole vectors, and must build with compilers that lack _Float16.
#if defined(__CUDACC__) || PK_ON_HOST
  PK_INLINE explicit Half(float value) {
#ifdef __CUDACC__
    bits = __half_as_ushort(__float2half_rn(value));
#else
    bits = bit_cast<uint16_t>(static_cast<_Float16>(value));
#endif
  }
  PK_INLINE explicit operator float() const {
#ifdef __CUDACC__
    return __half2float(__ushort_as_half(bits));
#else
    return bit_cast<_Float16>(bits);
#endif
  }
#endif
};

// The accumulator type for elements of T.
template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

enum class DType : int { float32, bfloat16, float16, float64, int32, int64, uint8 };

// None in Python is a Tensor with ndim -1, which tests false. Strides count elements.
struct Tensor {
  static constexpr int kMaxDims = 6;

  void* pointer = nullptr;
  DType dtype = DType::float32;
  int ndim = -1;
  int64_t size[kMaxDims] = {};
  int64_t stride[kMaxDims] = {};

  PK_INLINE explicit operator bool() const { return ndim >= 0; }

  template <class T>
  PK_INLINE T* data() const {
    return static_cast<T*>(pointer);
  }

  template <class T, class... Index>
  PK_INLINE T& at(Index... index) const {
    int64_t offset = 0;
    int dim = 0;
    ((offset += static_cast<int64_t>(index) * stride[dim++]), ...);
    return data<T>()[offset];
  }

  // An element of a float32 or float64 tensor. It broadcasts: indices align from the right.
  template <class... Index>
  PK_INLINE double load_double(Index... index) const {
    int64_t offset = 0;
    int dim = ndim - static_cast<int>(sizeof...(index));
    ((offset += dim >= 0 && size[dim] > 1 ? index * stride[dim] : 0, ++dim), ...);
    return dtype == DType::float64 ? data<double>()[offset] : data<float>()[offset];
  }
};

// Calls body.template operator()<T>() for the floating-point type that dtype names.
template <class Body>
void dispatch_float(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::bfloat16:
      return body.template operator()<BFloat16>();
    case DType::float16:
      return body.template operator()<Half>();
    case DType::float64:
      return body.template operator()<double>();
    default:
      return body.template operator()<float>();
  }
}

// e^x for scalars. The shared formulas take this as a parameter, so that vector code can pass its
// own.
struct ScalarExp {
  PK_INLINE double operator()(double x) const { return exp(x); }
  PK_INLINE float operator()(float x) const { return exp_product(1.0f, x); }

  // e^(factor x). In a loop over x, a GPU's change of base then costs nothing.
  PK_INLINE static double exp_product(double factor, double x) { return exp(factor * x); }
  PK_INLINE static float exp_product(float factor, float x) {
#ifdef __CUDA_ARCH__
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(factor * 1.4426950408889634f * x));
    return power;
#else
    return expf(factor * x);
#endif
  }
};

}  // namespace pk
