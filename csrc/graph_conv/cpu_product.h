// Matrix products, a register tile at a time.
#pragma once

#include <span>

#include "common/cpu_matrix.h"
#include "common/simd_half.h"
#include "graph_conv/cpu_amx_mode.h"

namespace pk::PK_ISA {

// A product's tile is summed in registers. It is up to this many vectors wide: one panel.
constexpr int kPanelVectors = kVectorRegisters / 8;
template <class T>
constexpr int64_t kPanel = kPanelVectors * kLanes<T>;

// How a product multiplies. Sums are always kept in T.
enum class Arithmetic {
  vectors,
  pairs,  // each lane holds two bfloat16 terms of the sum, at twice the rate
  amx,    // tiles of such pairs, on the matrix unit
};

// The AVX2 build has AMX too, so that tests can run it anywhere.
#if defined(__AVX2__)
constexpr bool kMayHaveAmx = true;
#else
constexpr bool kMayHaveAmx = false;
#endif

// For operands of `dtype`, and sums of `depth` terms.
template <class T>
Arithmetic choose_arithmetic(DType dtype, int64_t depth) {
  if (dtype != DType::bfloat16 || depth < kLanes<T>) return Arithmetic::vectors;
  if (kMayHaveAmx && can_pack_bf16() && get_amx_mode() != AmxMode::off) return Arithmetic::amx;
  return has_fast_bf16_dot() ? Arithmetic::pairs : Arithmetic::vectors;
}

// The speed-up of a small product over vectors. Packing, not the matrix unit, limits AMX's.
inline int get_product_rate(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::vectors ? 1 : 2;
}

// Pairs each row of the first half with the same row of the second, in place.
template <class T>
void pair_rows(T* rows, int64_t count, int64_t columns, int64_t pitch) {
  if constexpr (std::is_same_v<T, float>) {
    const int64_t half = ceil_div(count, 2);
    for (int64_t row = 0; row < half; ++row, rows += pitch) {
      for (int64_t i = 0; i < columns; i += kLanes<T>) {
        const Vec<T> second = row + half < count ? load(rows + half * pitch + i) : Vec<T>{};
        store(rows + i, interleave_bf16(load(rows + i), second));
      }
    }
  }
}

// target = max(floor, start + scale × (source · W) ⊙ factor)
template <class T>
struct ProductRow {
  const T *source, *factor, *start;
  T* target;
  T scale, floor;
};

template <class T>
PK_INLINE void finish_product(const ProductRow<T>& row, int64_t column, Vec<T> product) {
  const Vec<T> total = load(row.start + column) + row.scale * product * load(row.factor + column);
  store(row.target + column, vector_max(splat(row.floor), total));
}

// Computes the rows in order, so one may start from the target of another. They are padded to whole
// vectors, but for the sources of a matrix of T. The list itself may be changed.
template <class T>
void multiply_rows(ProductRow<T>* rows, int64_t count, const Matrix& matrix, Buffer<T>& buffer);

// The weights' gradients are summed block by block. A block has this many frames × nodes, so that a
// panel of their dy stays in the L1 cache.
constexpr int64_t kBlockRows = 128;
template <class T>
constexpr int64_t kPanelSize = kBlockRows * kPanel<T>;

template <class T>
PK_INLINE int64_t get_panel_offset(int64_t row, size_t column) {
  return column / kPanel<T> * kPanelSize<T> + row * kPanel<T> + column % kPanel<T>;
}

// The pitch for a copy of a term's x. A tile reads down its columns, and an odd number of cache
// lines spreads those reads over all sets of the L1 cache.
template <class T>
int64_t get_term_pitch(int64_t depth) {
  constexpr int64_t kLine = kCacheLine / sizeof(T);
  return depth <= kLine ? pad_to_lanes<T>(depth) : (ceil_div(depth, kLine) | 1) * kLine;
}

// `pair_rows` for both operands of a term.
template <class T>
void pair_term(T* x, int64_t x_pitch, T* panels, int64_t count, int64_t depth, int64_t columns) {
  pair_rows(x, count, depth, x_pitch);
  for (int64_t column = 0; column < columns; column += kPanel<T>, panels += kPanelSize<T>) {
    pair_rows(panels, count, std::min(kPanel<T>, columns - column), kPanel<T>);
  }
}

// One node's operands in one category: G = scale × xᵀ dy, with a row of each per frame.
template <class T>
struct Term {
  const T *x, *dy, *factor;
  T* grad_factor;
  int64_t x_pitch;
  T scale;
};

// One category's terms in one block, with W and dW. A null pointer is not needed.
template <class T>
struct Products {
  std::span<const Term<T>> terms;
  int64_t frames;
  const T* weight;
  T* grad_weight;
  int64_t weight_pitch, grad_weight_pitch;
  bool accumulate;
};

// The last step of `multiply_terms`, for `height` rows of one vector of G, which `get_sum` gives.
template <class T, class GetSum>
PK_INLINE void finish_gradient(const Products<T>& p, const Term<T>& term, int64_t row, int height,
                               int64_t column, bool accumulate, GetSum get_sum) {
  if (p.weight) {
    const T* weight = p.weight + row * p.weight_pitch + column;
    Vec<T> total{};
    PK_UNROLL_HOST
    for (int r = 0; r < height; ++r) total += get_sum(r) * load(weight + r * p.weight_pitch);
    store(term.grad_factor + column, load(term.grad_factor + column) + term.scale * total);
  }
  if (p.grad_weight) {
    const Vec<T> factor = term.scale * load(term.factor + column);
    T* target = p.grad_weight + row * p.grad_weight_pitch + column;
    PK_UNROLL_HOST
    for (int r = 0; r < height; ++r, target += p.grad_weight_pitch) {
      store(target, accumulate ? load(target) + get_sum(r) * factor : get_sum(r) * factor);
    }
  }
}

// Adds each term's G ⊙ F to dW, and the sum of the rows of G ⊙ W to its dF. W is `depth` ×
// `columns`. For `Arithmetic::pairs`, the terms must have been paired.
template <class T>
void multiply_terms(const Products<T>& products, int64_t depth, int64_t columns,
                    Arithmetic arithmetic, Buffer<T>& buffer);

}  // namespace pk::PK_ISA
