// Conversion of the kernels' inputs and outputs. They compute on rows of float or double; every
// other dtype and layout is converted here, block by block, while it is in the cache.
#pragma once

#include "common/cpu_runtime.h"

namespace pk::PK_ISA {

// Two dimensions of a tensor of any floating-point dtype. Strides count elements.
struct Matrix {
  char* data;
  DType dtype;
  int64_t rows, columns, row_stride, column_stride;

  Matrix shifted(int64_t elements) const {
    Matrix result = *this;
    result.data += elements * get_element_size(dtype);
    return result;
  }
  Matrix with_rows(Range range) const {
    Matrix part = shifted(range.begin * row_stride);
    part.rows = range.size();
    return part;
  }
  Matrix with_columns(Range range) const { return transposed().with_rows(range).transposed(); }
  Matrix transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }
};

inline Matrix make_matrix(const Tensor& tensor, int row_dim, int column_dim) {
  return {tensor.data<char>(),     tensor.dtype,           tensor.size[row_dim],
          tensor.size[column_dim], tensor.stride[row_dim], tensor.stride[column_dim]};
}

// As torch.select, for a 3-D tensor.
inline Matrix select(const Tensor& tensor, int dim, int64_t index) {
  return make_matrix(tensor, dim == 0, dim == 2 ? 1 : 2).shifted(index * tensor.stride[dim]);
}

// A tensor's memory as one row.
inline Matrix make_flat_matrix(const Tensor& tensor, int64_t count) {
  return {tensor.data<char>(), tensor.dtype, 1, count, 0, 1};
}

// A 1-D tensor as one row.
inline Matrix make_row(const Tensor& tensor) { return make_matrix(tensor, 0, 0).with_rows({0, 1}); }

template <class T>
constexpr DType kDType = std::is_same_v<T, double> ? DType::float64 : DType::float32;

// Rounds a row's length up to whole vectors.
template <class T>
constexpr int64_t pad_to_lanes(int64_t count) {
  return round_up(count, kLanes<T>);
}

// Copies a matrix to rows that lie `pitch` apart, and pads each with zeros to whole vectors.
// Padding never overwrites data, so rows may be packed closer than that.
// T is double for float64, and otherwise float.
template <class T>
void read_matrix(const Matrix& source, T* target, int64_t pitch);

// The reverse. The source's padding may be read, but is not stored.
template <class T>
void write_matrix(const T* source, int64_t pitch, const Matrix& target);

void zero_matrix(const Matrix& target);

// Prefetches a matrix whose rows are too short or too many for the hardware prefetcher.
PK_INLINE void prefetch_matrix(const Matrix& matrix) {
  const Matrix m = matrix.column_stride == 1 ? matrix : matrix.transposed();
  const int64_t size = get_element_size(m.dtype), bytes = m.columns * size;
  if (m.column_stride != 1 || bytes == 0) return;
  const char* row = m.data;
  for (int64_t i = 0; i < m.rows; ++i, row += m.row_stride * size) {
    for (int64_t offset = 0; offset < bytes; offset += kCacheLine) {
      __builtin_prefetch(row + offset, 0, 2);
    }
  }
}

// Adds one padded row to another.
template <class T>
void add_vectors(T* target, const T* source, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<T>) {
    store(target + i, load(target + i) + load(source + i));
  }
}

}  // namespace pk::PK_ISA
