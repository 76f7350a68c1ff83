#include "graph_conv/cpu_product.h"

#include "graph_conv/cpu_pairs.h"

namespace pk::PK_ISA {
namespace {

// Covers `rows` with calls of tile(first row, height, width), the last two as constants.
template <class T, class Tile>
PK_INLINE void for_each_tile(int64_t rows, int64_t columns, Tile tile) {
  dispatch_constant<kPanelVectors>(ceil_div(columns, kLanes<T>), [&](auto width) {
    // Three quarters of the registers, and no more rows than there are registers for pointers.
    constexpr int kMaxHeight = std::min(kVectorRegisters * 3 / 4 / width, 8);
    int64_t row = 0;
    const auto cover = [&](auto height) {
      for (; row + height <= rows; row += height) tile(row, height, width);
    };
    cover(std::integral_constant<int, kMaxHeight>{});
    if constexpr (kPanelVectors == 4 && width == 4) {
      cover(std::integral_constant<int, 4>{});
      cover(std::integral_constant<int, 3>{});
    }
    cover(std::integral_constant<int, 2>{});
    cover(std::integral_constant<int, 1>{});
  });
}

// sum[r] += left(r, k) × right[k], over k.
template <bool kPairs, int Height, int Width, class T, class Left>
PK_INLINE void multiply(Vec<T> (&sum)[Height][Width], Left left, const T* right, int64_t pitch,
                        int64_t depth) {
  for (int64_t k = 0; k < depth; ++k, right += pitch) {
    Vec<T> row[Width];
    PK_UNROLL_HOST
    for (int v = 0; v < Width; ++v) row[v] = load(right + v * kLanes<T>);
    PK_UNROLL_HOST
    for (int r = 0; r < Height; ++r) {
      const Vec<T> factor = splat(left(r, k));
      PK_UNROLL_HOST
      for (int v = 0; v < Width; ++v) {
        if constexpr (kPairs) {
          sum[r][v] = dot_pairs(sum[r][v], factor, row[v]);
        } else {
          sum[r][v] += factor * row[v];
        }
      }
    }
  }
}

// Calls `f` with `pairs` as a compile-time constant.
template <class T, class F>
PK_INLINE void dispatch_pairs(bool pairs, F f) {
  if constexpr (kMayHaveBf16Dot && std::is_same_v<T, float>) {
    if (pairs) return f(std::true_type{});
  }
  f(std::false_type{});
}

template <bool kPairs, int Height, int Width, class T>
__attribute__((noinline)) void compute_product_tile(const ProductRow<T>* rows, const T* panel,
                                                    int64_t pitch, int64_t depth, int64_t column) {
  const T* sources[Height];
  PK_UNROLL_HOST
  for (int r = 0; r < Height; ++r) {
    sources[r] = rows[r].source;
    PK_UNROLL_HOST
    for (int i = 0; i < Width * kLanes<T>; i += kCacheLine / sizeof(T)) {
      __builtin_prefetch(rows[r].target + column + i, 1);
    }
  }
  Vec<T> sum[Height][Width] = {};
  multiply<kPairs>(
      sum, [&](int r, int64_t k) PK_INLINE_LAMBDA { return sources[r][k]; }, panel, pitch, depth);
  PK_UNROLL_HOST
  for (int r = 0; r < Height; ++r) {
    const ProductRow<T> row = rows[r];
    PK_UNROLL_HOST
    for (int v = 0; v < Width; ++v) finish_product(row, column + v * kLanes<T>, sum[r][v]);
  }
}

// A few columns would leave most lanes idle. Their products run along the rows instead.
constexpr int kNarrow = 4;
// AMX always multiplies 32 rows, in about the time that vectors take for two.
constexpr int64_t kMinAmxRows = 4;

template <int Columns, class T>
void multiply_narrow(const ProductRow<T>* rows, int64_t count, const T* columns, int64_t depth) {
  constexpr int n = kLanes<T>, kHeight = n / kNarrow;
  const int64_t pitch = pad_to_lanes<T>(depth);
  for (; count > 0; count -= kHeight, rows += kHeight) {
    const T* sources[kHeight];
    for (int r = 0; r < kHeight; ++r) sources[r] = rows[r < count ? r : 0].source;
    Vec<T> sum[n] = {};
    for (int64_t k = 0; k < depth; k += n) {
      PK_UNROLL_HOST
      for (int r = 0; r < kHeight; ++r) {
        const Vec<T> source = load_first(sources[r] + k, depth - k);
        PK_UNROLL_HOST
        for (int c = 0; c < Columns; ++c) {
          sum[r * kNarrow + c] += source * load(columns + c * pitch + k);
        }
      }
    }
    Vec<T> totals = sum_rows(sum);
    for (int r = 0; r < kHeight && r < count; ++r) {
      finish_product(rows[r], 0, totals);
      totals = shuffle<lane_patterns::shift<kNarrow>>(totals, Vec<T>{});
    }
  }
}

template <bool kPairs, int Height, int Width, class T>
__attribute__((noinline)) void compute_gradient_tile(const Products<T>& products, int64_t row,
                                                     int64_t column) {
  constexpr int n = kLanes<T>;
  const Products<T> p = products;
  const T* weight = p.weight + row * p.weight_pitch + column;
  T* grad_weight = p.grad_weight + row * p.grad_weight_pitch + column;
  PK_UNROLL_HOST
  for (int r = 0; r < Height; ++r) {
    PK_UNROLL_HOST
    for (int i = 0; i < Width * n; i += kCacheLine / sizeof(T)) {
      if (p.weight) __builtin_prefetch(weight + r * p.weight_pitch + i);
      if (p.grad_weight) __builtin_prefetch(grad_weight + r * p.grad_weight_pitch + i, 1);
    }
  }

  bool accumulate = p.accumulate;
  for (const Term<T> term : p.terms) {
    Vec<T> sum[Height][Width] = {};
    const T* x = term.x + row;
    const int64_t x_pitch = term.x_pitch;
    const auto left = [&](int r, int64_t k) PK_INLINE_LAMBDA {
      // Frames lie far apart, so the next tiles' operands are prefetched explicitly.
      if (r == 0) __builtin_prefetch(x + k * x_pitch + kCacheLine / sizeof(T) + Height, 0, 2);
      return x[k * x_pitch + r];
    };
    multiply<kPairs>(sum, left, term.dy + get_panel_offset<T>(0, column), kPanel<T>,
                     kPairs ? ceil_div(p.frames, 2) : p.frames);
    PK_UNROLL_HOST
    for (int v = 0; v < Width; ++v) {
      finish_gradient(p, term, row, Height, column + v * n, accumulate,
                      [&](int r) PK_INLINE_LAMBDA { return sum[r][v]; });
    }
    accumulate = true;
  }
}

}  // namespace

template <class T>
void multiply_rows(ProductRow<T>* rows, int64_t count, const Matrix& matrix, Buffer<T>& buffer) {
  if constexpr (kLanes<T> > kNarrow) {
    if (matrix.columns <= kNarrow && matrix.rows >= kLanes<T>) {
      const int64_t pitch = pad_to_lanes<T>(matrix.rows);
      read_matrix(matrix.transposed(), buffer.reserve(kNarrow * pitch), pitch);
      return dispatch_constant<kNarrow>(matrix.columns, [&](auto columns) {
        multiply_narrow<columns>(rows, count, buffer.data(), matrix.rows);
      });
    }
  }
  const Arithmetic arithmetic = choose_arithmetic<T>(matrix.dtype, matrix.rows);
  if constexpr (kMayHaveAmx && std::is_same_v<T, float>) {
    if (arithmetic == Arithmetic::amx && count >= kMinAmxRows) {
      return multiply_rows_on_amx(rows, count, matrix, buffer);
    }
  }
  // Packing a panel is worthwhile only if several tiles read it.
  const bool in_place = count <= 12 && matrix.dtype == kDType<T> && matrix.column_stride == 1 &&
                        matrix.columns % kLanes<T> == 0;
  dispatch_pairs<T>(arithmetic == Arithmetic::pairs, [&]<bool kPairs>(std::bool_constant<kPairs>) {
    const int64_t depth = kPairs ? ceil_div(matrix.rows, 2) : matrix.rows;
    const int64_t panel_size = (matrix.rows + 1) * kPanel<T>;
    if (!in_place) buffer.reserve(panel_size + (kPairs ? count * pad_to_lanes<T>(depth) : 0));
    if constexpr (kPairs) {
      pair_sources(rows, count, matrix.rows, buffer.data() + panel_size, pad_to_lanes<T>(depth));
    }
    for (int64_t column = 0; count > 0 && column < matrix.columns; column += kPanel<T>) {
      const Matrix part =
          matrix.with_columns({column, std::min(column + kPanel<T>, matrix.columns)});
      const int64_t pitch = in_place ? part.row_stride : pad_to_lanes<T>(part.columns);
      T* panel = in_place ? reinterpret_cast<T*>(part.data) : buffer.data();
      if constexpr (kPairs) {
        pair_panel(part, panel, pitch);
      } else if (!in_place) {
        read_matrix(part, panel, pitch);
      }
      for_each_tile<T>(count, part.columns, [&](int64_t row, auto height, auto width) {
        compute_product_tile<kPairs, height, width>(rows + row, panel, pitch, depth, column);
      });
    }
  });
}

template <class T>
void multiply_terms(const Products<T>& products, int64_t depth, int64_t columns,
                    Arithmetic arithmetic, Buffer<T>& buffer) {
  if constexpr (kMayHaveAmx && std::is_same_v<T, float>) {
    if (arithmetic == Arithmetic::amx)
      return multiply_terms_on_amx(products, depth, columns, buffer);
  }
  dispatch_pairs<T>(arithmetic == Arithmetic::pairs, [&]<bool kPairs>(std::bool_constant<kPairs>) {
    for (int64_t column = 0; column < columns; column += kPanel<T>) {
      for_each_tile<T>(depth, columns - column, [&](int64_t row, auto height, auto width) {
        compute_gradient_tile<kPairs, height, width>(products, row, column);
      });
    }
  });
}

template void multiply_terms(const Products<float>&, int64_t, int64_t, Arithmetic, Buffer<float>&);
template void multiply_terms(const Products<double>&, int64_t, int64_t, Arithmetic,
                             Buffer<double>&);
template void multiply_rows(ProductRow<float>*, int64_t, const Matrix&, Buffer<float>&);
template void multiply_rows(ProductRow<double>*, int64_t, const Matrix&, Buffer<double>&);

}  // namespace pk::PK_ISA
