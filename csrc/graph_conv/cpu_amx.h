// AMX's instructions, and a software model of them.
//
// A tile register holds 16 rows of 16 words. A word is a float32 sum, or a pair of bfloat16 that
// are consecutive terms of a sum. Pitches count words.
#pragma once

#include "common/simd.h"

namespace pk::PK_ISA {

constexpr int kAmxTileSide = 16, kAmxTileCount = 8;

// Configures this thread's tile registers for its lifetime. It is assembly, because the intrinsics
// would take one more build of the kernels, and GCC's do not declare the memory that they access.
class NativeAmx {
 public:
  NativeAmx() {
    struct alignas(64) {
      uint8_t palette = 1, start_row = 0, reserved[14] = {};
      uint16_t row_bytes[16] = {};
      uint8_t row_counts[16] = {};
    } config;
    static_assert(sizeof config == 64);
    std::fill_n(config.row_bytes, kAmxTileCount, kAmxTileSide * sizeof(float));
    std::fill_n(config.row_counts, kAmxTileCount, kAmxTileSide);
    asm volatile("ldtilecfg %0" : : "m"(config));
  }
  ~NativeAmx() { asm volatile("tilerelease"); }

  template <int Tile>
  PK_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
  }
  template <int Tile>
  PK_INLINE void load(const float* source, int64_t pitch) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(source), "r"(pitch), "i"(Tile) : "memory");
  }
  template <int Tile>
  PK_INLINE void store(float* target, int64_t pitch) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)"
                 :
                 : "r"(target), "r"(pitch), "i"(Tile)
                 : "memory");
  }
  template <int Sum, int Left, int Right>
  PK_INLINE void multiply_add() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sum), "i"(Left), "i"(Right));
  }
};

// The hardware also flushes subnormal numbers to zero, and adds in another order.
class EmulatedAmx {
 public:
  template <int Tile>
  void zero() {
    std::memset(tiles_[Tile], 0, sizeof(Words));
  }
  template <int Tile>
  void load(const float* source, int64_t pitch) {
    for (auto& row : tiles_[Tile]) std::memcpy(row, source, sizeof row), source += pitch;
  }
  template <int Tile>
  void store(float* target, int64_t pitch) {
    for (auto& row : tiles_[Tile]) std::memcpy(target, row, sizeof row), target += pitch;
  }
  template <int Sum, int Left, int Right>
  void multiply_add() {
    multiply_add(tiles_[Sum], tiles_[Left], tiles_[Right]);
  }

 private:
  using Words = float[kAmxTileSide][kAmxTileSide];

  static __attribute__((noinline)) void multiply_add(Words sum, const Words left,
                                                     const Words right) {
    const auto get_first = [](Vec<float> pairs) { return Vec<float>(Vec<uint32_t>(pairs) << 16); };
    const auto get_second = [](Vec<float> pairs) {
      return Vec<float>(Vec<uint32_t>(pairs) & 0xffff0000);
    };
    for (int row = 0; row < kAmxTileSide; ++row) {
      for (int k = 0; k < kAmxTileSide; ++k) {
        const auto a = Vec<float>(splat(bit_cast<uint32_t>(left[row][k])));
        for (int i = 0; i < kAmxTileSide; i += kLanes<float>) {
          const Vec<float> b = PK_ISA::load(right[k] + i);
          const Vec<float> product = get_first(a) * get_first(b) + get_second(a) * get_second(b);
          PK_ISA::store(sum[row] + i, PK_ISA::load(sum[row] + i) + product);
        }
      }
    }
  }

  Words tiles_[kAmxTileCount];
};

}  // namespace pk::PK_ISA
