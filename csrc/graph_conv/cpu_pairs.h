// Packing of bfloat16 operands in pairs, which AVX512-BF16 and AMX both multiply.
#pragma once

#include "graph_conv/cpu_product.h"

namespace pk::PK_ISA {

// Points each row at a copy of its source, in pairs of neighbours, padded with zeros to `pitch`.
inline void pair_sources(ProductRow<float>* rows, int64_t count, int64_t length, float* target,
                         int64_t pitch) {
  constexpr int n = kLanes<float>;
  for (int64_t row = 0; row < count; ++row, target += pitch) {
    const float* source = std::exchange(rows[row].source, target);
    const auto read = [&](int64_t k) { return k < length ? load(source + k) : Vec<float>{}; };
    for (int64_t i = 0; i < pitch; i += n)
      store(target + i, pack_bf16(read(2 * i), read(2 * i + n)));
  }
}

// Packs a panel of a bfloat16 matrix with each two rows paired. Dense ones are never widened.
inline void pair_panel(const Matrix& m, float* panel, int64_t pitch) {
  constexpr int n = kLanes<float>;
  if (m.row_stride == 1 && m.rows % 2 == 0 && m.column_stride % 2 == 0) {
    // Its pairs are already adjacent in memory, and are copied as floats.
    const Matrix pairs{m.data, DType::float32, m.rows / 2, m.columns, 1, m.column_stride / 2};
    if (reinterpret_cast<uintptr_t>(m.data) % 4 == 0) return read_matrix(pairs, panel, pitch);
  }
  if (m.column_stride != 1) {
    read_matrix(m, panel, pitch);
    if (m.rows % 2) std::fill_n(panel + m.rows * pitch, pitch, 0);
    for (int64_t row = 0; row < m.rows; row += 2) {
      const float* from = panel + row * pitch;
      for (int64_t i = 0; i < pitch; i += n) {
        store(panel + row / 2 * pitch + i, interleave_bf16(load(from + i), load(from + pitch + i)));
      }
    }
    return;
  }
  const auto* upper = reinterpret_cast<const uint16_t*>(m.data);
  for (int64_t row = 0; row < m.rows; row += 2, upper += 2 * m.row_stride, panel += pitch) {
    for (int64_t i = 0; i < m.columns; i += n) {
      const auto read = [&](const uint16_t* from) {
        __builtin_prefetch(from + i + 16 * m.row_stride);
        return zero_extend(load_first<uint16_t, n>(from + i, m.columns - i));
      };
      const auto lower = row + 1 < m.rows ? read(upper + m.row_stride) : Vec<uint32_t>{};
      store(panel + i, (Vec<float>)(read(upper) | lower << 16));
    }
  }
}

// As multiply_rows and multiply_terms. They exist if kMayHaveAmx.
void multiply_rows_on_amx(ProductRow<float>* rows, int64_t count, const Matrix& matrix,
                          Buffer<float>& buffer);
void multiply_terms_on_amx(const Products<float>& products, int64_t depth, int64_t columns,
                           Buffer<float>& buffer);

}  // namespace pk::PK_ISA
