#include "common/cpu_matrix.h"

#include "common/simd_half.h"

namespace pk::PK_ISA {
namespace {

// Vectors to and from the first `count` elements in memory of the type S.
template <class S>
struct Codec {
  using Stored = S;
  static PK_INLINE Vec<S> read(const S* source, int64_t count) { return load_first(source, count); }
  static PK_INLINE void write(S* target, Vec<S> v, int64_t count) { store_first(target, v, count); }
};

template <auto Decode, auto Encode>
struct HalfCodec {
  using Stored = uint16_t;
  static PK_INLINE Vec<float> read(const uint16_t* source, int64_t count) {
    return Decode(load_first<uint16_t, kLanes<float>>(source, count));
  }
  static PK_INLINE void write(uint16_t* target, Vec<float> v, int64_t count) {
    store_first(target, Encode(v), count);
  }
};

// In one instruction, if can_pack_bf16(). Subnormal numbers become zero.
PK_INLINE HalfBits to_bfloat16_native(Vec<float> v) {
  const Vec<float> twice = pack_bf16(v, v);
  HalfBits bits;
  std::memcpy(&bits, &twice, sizeof bits);
  return bits;
}

template <class T, class Body>
PK_INLINE void dispatch_codec(DType dtype, Body body) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::float16) return body(HalfCodec<from_float16, to_float16>{});
    if (dtype == DType::bfloat16) return body(HalfCodec<from_bfloat16, to_bfloat16>{});
  }
  body(Codec<T>{});
}

// Whether transposing square blocks in registers is faster than an element-wise copy.
bool is_column_major(const Matrix& m) {
  return m.row_stride == 1 && m.column_stride != 1 && m.rows > 2 && m.columns > 2;
}

template <class C, class T>
void read_with(const Matrix m, T* target, int64_t pitch) {
  constexpr int n = kLanes<T>;
  const auto* data = reinterpret_cast<const typename C::Stored*>(m.data);
  if (is_column_major(m)) {
    // Backwards, so that the padding is written first.
    for (int64_t column = pad_to_lanes<T>(m.columns) - n; column >= 0; column -= n) {
      for (int64_t row = 0; row < m.rows; row += n) {
        Vec<T> square[n];
        const auto* from = data + column * m.column_stride + row;
        PK_UNROLL_HOST
        for (int i = 0; i < n; ++i, from += m.column_stride) {
          square[i] = column + i < m.columns ? C::read(from, m.rows - row) : Vec<T>{};
        }
        transpose(square);
        T* to = target + row * pitch + column;
        PK_UNROLL_HOST
        for (int i = 0; i < n; ++i, to += pitch) {
          if (row + i < m.rows) store(to, square[i]);
        }
      }
    }
    return;
  }
  for (int64_t row = 0; row < m.rows; ++row, data += m.row_stride, target += pitch) {
    int64_t column = 0;
    if (m.column_stride == 1) {
      for (; column + n <= m.columns; column += n) {
        store(target + column, C::read(data + column, n));
      }
      if (column < m.columns) store(target + column, C::read(data + column, m.columns - column));
      continue;
    }
    if (m.column_stride == 0 && m.columns >= n) {
      // A stride of 0, as in the gradient of a sum.
      const Vec<T> repeated = splat(C::read(data, 1)[0]);
      for (; column + n <= m.columns; column += n) store(target + column, repeated);
    }
    for (; column < m.columns; column += n) {
      Vec<typename C::Stored, n> gathered{};
      PK_UNROLL_HOST
      for (int i = 0; i < n; ++i) {
        if (column + i < m.columns) gathered[i] = data[(column + i) * m.column_stride];
      }
      store(target + column, C::read(reinterpret_cast<typename C::Stored*>(&gathered), n));
    }
  }
}

template <class C, class T>
void write_with(const T* source, int64_t pitch, const Matrix m) {
  constexpr int n = kLanes<T>;
  auto* data = reinterpret_cast<typename C::Stored*>(m.data);
  if (is_column_major(m)) {
    for (int64_t column = 0; column < m.columns; column += n) {
      for (int64_t row = 0; row < m.rows; row += n) {
        Vec<T> square[n];
        const T* from = source + row * pitch + column;
        PK_UNROLL_HOST
        for (int i = 0; i < n; ++i, from += pitch) {
          square[i] = row + i < m.rows ? load(from) : Vec<T>{};
        }
        transpose(square);
        auto* to = data + column * m.column_stride + row;
        PK_UNROLL_HOST
        for (int i = 0; i < n; ++i, to += m.column_stride) {
          if (column + i < m.columns) C::write(to, square[i], m.rows - row);
        }
      }
    }
    return;
  }
  for (int64_t row = 0; row < m.rows; ++row, data += m.row_stride, source += pitch) {
    int64_t column = 0;
    if (m.column_stride == 1) {
      for (; column + n <= m.columns; column += n) {
        C::write(data + column, load(source + column), n);
      }
      if (column < m.columns) C::write(data + column, load(source + column), m.columns - column);
      continue;
    }
    for (; column < m.columns; column += n) {
      typename C::Stored converted[n];
      C::write(converted, load(source + column), n);
      const int64_t count = std::min<int64_t>(n, m.columns - column);
      for (int64_t i = 0; i < count; ++i) data[(column + i) * m.column_stride] = converted[i];
    }
  }
}

}  // namespace

template <class T>
void read_matrix(const Matrix& source, T* target, int64_t pitch) {
  if (source.columns == 0) return;
  dispatch_codec<T>(source.dtype, [&]<class C>(C) { read_with<C>(source, target, pitch); });
}

template <class T>
void write_matrix(const T* source, int64_t pitch, const Matrix& target) {
  if (target.columns == 0) return;
  if constexpr (kMayHaveBf16Dot && std::is_same_v<T, float>) {
    if (target.dtype == DType::bfloat16 && can_pack_bf16()) {
      return write_with<HalfCodec<from_bfloat16, to_bfloat16_native>>(source, pitch, target);
    }
  }
  dispatch_codec<T>(target.dtype, [&]<class C>(C) { write_with<C>(source, pitch, target); });
}

void zero_matrix(const Matrix& target) {
  if (target.columns == 0) return;
  Matrix m = target.row_stride == 1 && target.column_stride != 1 ? target.transposed() : target;
  const int64_t bytes = get_element_size(m.dtype);
  if (m.column_stride == 1 && m.row_stride == m.columns) m.columns *= std::exchange(m.rows, 1);
  const int64_t run = m.column_stride == 1 ? m.columns : 1;
  for (int64_t row = 0; row < m.rows; ++row) {
    for (int64_t column = 0; column < m.columns; column += run) {
      std::memset(m.data + (row * m.row_stride + column * m.column_stride) * bytes, 0, run * bytes);
    }
  }
}

template void read_matrix(const Matrix&, float*, int64_t);
template void read_matrix(const Matrix&, double*, int64_t);
template void write_matrix(const float*, int64_t, const Matrix&);
template void write_matrix(const double*, int64_t, const Matrix&);

}  // namespace pk::PK_ISA
