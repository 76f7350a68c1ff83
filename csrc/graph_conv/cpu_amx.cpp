// cpu_product.h's products on AMX. Operands are packed as pairs of bfloat16, and the sums of 2 × 2
// tiles pass through the L1 cache to the same last steps as the vector kernels have.
#include "graph_conv/cpu_pairs.h"

#if defined(__AVX2__)
#include "graph_conv/cpu_amx.h"

namespace pk::PK_ISA {
namespace {

constexpr int n = kLanes<float>, kTile = kAmxTileSide, kSide = 2 * kTile;

// Operands of one product. `left` has a row of `pairs` words for each row of the result, and
// `right` a row of kSide words for each pair. Pairs past the last term must be zero on both sides.
// Rows and columns past the result's may hold anything, since their sums are not read.
struct PackedOperands {
  int64_t pairs;
  float *left, *right;
};

// `right` gets twice its rows, which `pair_panel` needs. `extra` words follow it.
PackedOperands allocate_operands(int64_t rows, int64_t terms, int64_t extra,
                                 Buffer<float>& buffer) {
  const int64_t pairs = round_up(ceil_div(terms, 2), kTile);
  const int64_t left_size = round_up(rows, kSide) * pairs;
  float* left = buffer.reserve(left_size + 2 * kSide * pairs + extra);
  return {pairs, left, left + left_size};
}

template <class Amx>
PK_INLINE void multiply_tiles(Amx& amx, const float* left, const float* right, int64_t pairs) {
  amx.template zero<0>(), amx.template zero<1>(), amx.template zero<2>(), amx.template zero<3>();
  for (int64_t k = 0; k < pairs; k += kTile, left += kTile, right += kTile * kSide) {
    amx.template load<4>(left, pairs);
    amx.template load<6>(right, kSide);
    amx.template multiply_add<0, 4, 6>();
    amx.template load<7>(right + kTile, kSide);
    amx.template multiply_add<1, 4, 7>();
    amx.template load<5>(left + kTile * pairs, pairs);
    amx.template multiply_add<2, 5, 6>();
    amx.template multiply_add<3, 5, 7>();
  }
}

// For each range of up to kSide columns, calls `pack_right(columns)`, and then
// `finish(rows, columns, sums)` in the order of the rows. `sums` has a pitch of kSide.
template <class Amx, class PackRight, class Finish>
void multiply_packed(Amx& amx, const PackedOperands& operands, int64_t row_count,
                     int64_t column_count, PackRight pack_right, Finish finish) {
  alignas(kCacheLine) float sums[kSide * kSide];
  Range stored_rows = {0, 0}, stored_columns = {0, 0};
  for (int64_t column = 0; column < column_count; column += kSide) {
    const Range columns = {column, std::min(column + kSide, column_count)};
    pack_right(columns);
    for (int64_t row = 0; row < row_count; row += kSide) {
      multiply_tiles(amx, operands.left + row * operands.pairs, operands.right, operands.pairs);
      // The vector units finish the previous sums while the matrix unit computes these.
      finish(stored_rows, stored_columns, sums);
      amx.template store<0>(sums, kSide);
      amx.template store<1>(sums + kTile, kSide);
      amx.template store<2>(sums + kTile * kSide, kSide);
      amx.template store<3>(sums + kTile * kSide + kTile, kSide);
      stored_rows = {row, std::min(row + kSide, row_count)}, stored_columns = columns;
    }
  }
  finish(stored_rows, stored_columns, sums);
}

template <class Body>
void dispatch_amx(Body body) {
  if (get_amx_mode() == AmxMode::native) {
    NativeAmx amx;
    return body(amx);
  }
  EmulatedAmx amx;
  body(amx);
}

// Pairs consecutive rows into `pair_count` rows, with zeros after the last. `locate(row, column)`
// gives a vector's address, from `columns.begin` on.
template <class Locate>
PK_INLINE void interleave_rows(Locate locate, int64_t row_count, Range columns, float* target,
                               int64_t pitch, int64_t pair_count) {
  for (int64_t row = 0; row < 2 * pair_count; row += 2, target += pitch) {
    for (int64_t i = columns.begin; i < columns.end; i += n) {
      const auto read = [&](int64_t r) {
        return r < row_count ? load(locate(r, i)) : Vec<float>{};
      };
      store(target + i - columns.begin, interleave_bf16(read(row), read(row + 1)));
    }
  }
}

}  // namespace

void multiply_rows_on_amx(ProductRow<float>* rows, int64_t count, const Matrix& matrix,
                          Buffer<float>& buffer) {
  const PackedOperands operands = allocate_operands(count, matrix.rows, 0, buffer);
  pair_sources(rows, count, matrix.rows, operands.left, operands.pairs);
  const auto pack_weights = [&](Range columns) {
    pair_panel(matrix.with_columns(columns), operands.right, kSide);
    std::fill(operands.right + ceil_div(matrix.rows, 2) * kSide,
              operands.right + operands.pairs * kSide, 0);
  };
  const auto finish = [&](Range tile_rows, Range columns, const float* sums) {
    for (int64_t r = tile_rows.begin; r < tile_rows.end; ++r, sums += kSide) {
      const ProductRow<float> row = rows[r];
      PK_UNROLL_HOST
      for (int i = 0; i < kSide; i += n) {
        if (i < columns.size()) finish_product(row, columns.begin + i, load(sums + i));
      }
    }
  };
  dispatch_amx([&](auto& amx) {
    multiply_packed(amx, operands, count, matrix.columns, pack_weights, finish);
  });
}

void multiply_terms_on_amx(const Products<float>& products, int64_t depth, int64_t columns,
                           Buffer<float>& buffer) {
  const int64_t frames = products.frames, pitch = get_term_pitch<float>(depth);
  const PackedOperands operands = allocate_operands(depth, frames, kBlockRows / 2 * pitch, buffer);
  const int64_t pairs = operands.pairs;
  float* paired_x = operands.right + 2 * kSide * pairs;
  dispatch_amx([&](auto& amx) {
    bool accumulate = products.accumulate;
    for (const Term<float> term : products.terms) {
      // The sum runs over the frames, so x is paired along them and transposed.
      interleave_rows([&](int64_t frame, int64_t i) { return term.x + frame * term.x_pitch + i; },
                      frames, {0, depth}, paired_x, pitch, pairs);
      read_matrix({reinterpret_cast<char*>(paired_x), DType::float32, depth, pairs, 1, pitch},
                  operands.left, pairs);
      const auto pack_gradient = [&](Range part) {
        interleave_rows(
            [&](int64_t frame, int64_t i) { return term.dy + get_panel_offset<float>(frame, i); },
            frames, part, operands.right, kSide, pairs);
      };
      const auto finish = [&, p = products](Range rows, Range part, const float* sums) {
        for (int64_t i = 0; i < part.size(); i += n) {
          finish_gradient(p, term, rows.begin, rows.size(), part.begin + i, accumulate,
                          [&](int r) PK_INLINE_LAMBDA { return load(sums + r * kSide + i); });
        }
      };
      multiply_packed(amx, operands, depth, columns, pack_gradient, finish);
      accumulate = true;
    }
  });
}

}  // namespace pk::PK_ISA
#endif
