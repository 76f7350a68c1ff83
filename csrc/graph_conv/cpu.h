// What graph_conv's CPU kernels share: rows of operands, and sums of them.
#pragma once

#include "graph_conv/cpu_graph.h"

namespace pk::PK_ISA {

// Rows of T in two dimensions.
template <class T>
struct Rows {
  T* data = nullptr;
  int64_t outer_stride = 0, inner_stride = 0;

  T* operator()(int64_t outer, int64_t inner) const {
    return data + outer * outer_stride + inner * inner_stride;
  }
};

template <class T>
bool has_dense_rows(const Tensor& tensor) {
  return tensor.dtype == kDType<T> && (tensor.stride[2] == 1 || tensor.size[2] == 1);
}

template <class T>
bool has_padded_rows(const Tensor& tensor) {
  return has_dense_rows<T>(tensor) && tensor.size[2] % kLanes<T> == 0;
}

template <class T>
Rows<T> view_rows(const Tensor& tensor, int64_t outer = 0, int64_t column = 0) {
  return {&tensor.at<T>(outer, 0, column), tensor.stride[0], tensor.stride[1]};
}

// Uninitialised rows, padded to whole vectors.
template <class T>
Rows<T> allocate_rows(Buffer<T>& buffer, int64_t outer, int64_t inner, int64_t columns) {
  const int64_t pitch = pad_to_lanes<T>(columns);
  return {buffer.reserve(outer * inner * pitch), inner * pitch, pitch};
}

// Whether the rows of a 3-D tensor's frames make one matrix.
inline bool are_frames_contiguous(const Tensor& tensor) {
  return tensor.stride[0] == tensor.size[1] * tensor.stride[1];
}

// The rows of one frame, or of several contiguous ones.
inline Matrix select_frames(const Tensor& tensor, int64_t first, int64_t count) {
  return select(tensor, 0, first).with_rows({0, count * tensor.size[1]});
}

// A padded copy of part of a 3-D tensor.
template <class T>
Rows<T> read_rows(const Tensor& tensor, Range outer, Range columns, Buffer<T>& buffer) {
  const Rows<T> rows = allocate_rows(buffer, outer.size(), tensor.size[1], columns.size());
  const int64_t step = are_frames_contiguous(tensor) ? outer.size() : 1;
  for (int64_t i = 0; i < outer.size(); i += step) {
    read_matrix(select_frames(tensor, outer.begin + i, step).with_columns(columns), rows(i, 0),
                rows.inner_stride);
  }
  return rows;
}

// Whole rows, not always padded: in the tensor itself if its dtype and strides allow, or else a
// copy.
template <class T>
Rows<T> view_or_copy_rows(const Tensor& tensor, Range outer, Buffer<T>& buffer) {
  return has_dense_rows<T>(tensor) ? view_rows<T>(tensor, outer.begin)
                                   : read_rows(tensor, outer, {0, tensor.size[2]}, buffer);
}

// Likewise, but always padded.
template <class T>
Rows<T> view_or_pad_rows(const Tensor& tensor, Range outer, Buffer<T>& buffer) {
  return has_padded_rows<T>(tensor) ? view_rows<T>(tensor, outer.begin)
                                    : read_rows(tensor, outer, {0, tensor.size[2]}, buffer);
}

// The reverse, from scratch rows to a contiguous tensor.
template <class T>
void write_rows(Rows<T> rows, const Tensor& tensor, Range outer, Range columns) {
  write_matrix(rows.data, rows.inner_stride,
               select_frames(tensor, outer.begin, outer.size()).with_columns(columns));
}

// One padded row, broadcast to all indices.
template <class T>
Rows<T> fill_constant_rows(T value, int64_t columns, Buffer<T>& buffer) {
  T* row = buffer.reserve(pad_to_lanes<T>(columns));
  for (int64_t i = 0; i < columns; i += kLanes<T>) store(row + i, splat(value));
  return {row};
}

// F or S by category and node, padded. None gives ones.
template <class T>
Rows<T> load_factors(const Tensor& factors, int64_t width, Buffer<T>& buffer) {
  return factors ? view_or_pad_rows(factors, {0, factors.size[0]}, buffer)
                 : fill_constant_rows<T>(1, width, buffer);
}

// A bias or its gradient: one row, or one for each node.
inline Matrix make_bias_matrix(const Tensor& bias) {
  return bias.ndim == 2 ? make_matrix(bias, 0, 1) : make_row(bias);
}

// The bias of node n is the padded row (0, n). None gives zeros.
template <class T>
Rows<T> load_bias(const GraphConvInputs& in, Buffer<T>& buffer) {
  if (!in.bias) return fill_constant_rows<T>(0, in.weight.size[2], buffer);
  const Matrix bias = make_bias_matrix(in.bias);
  const Rows<T> rows = allocate_rows(buffer, 1, bias.rows, bias.columns);
  read_matrix(bias, rows.data, rows.inner_stride);
  return {rows.data, 0, in.bias.ndim == 2 ? rows.inner_stride : 0};
}

// This many independent sums hide the latency of a multiply-add.
constexpr int kMaxChunkVectors = 8;

// Covers a whole number of vectors with calls of `visit<vector count>(column)`.
template <class T, int Vectors = kMaxChunkVectors, class Visit>
PK_INLINE void for_each_chunk(int64_t columns, Visit visit, int64_t column = 0) {
  for (; column + Vectors * kLanes<T> <= columns; column += Vectors * kLanes<T>) {
    visit.template operator()<Vectors>(column);
  }
  if constexpr (Vectors > 1) for_each_chunk<T, Vectors / 2>(columns, visit, column);
}

// A function from a column and a count to the vector there, for a row without padding.
template <class T>
PK_INLINE auto make_row_reader(const T* row) {
  return [=](int64_t column, int64_t count)
             PK_INLINE_LAMBDA { return load_first(row + column, count); };
}

// Writes the padded sum over edges of value × row(node), where a row is such a function.
template <class T, class Edges, class Row>
PK_INLINE void sum_over_edges(Edges edges, int64_t columns, T* target, Row row) {
  constexpr int n = kLanes<T>;
  const auto sum_chunk = [&]<int Vectors>(int64_t column, int64_t count = kLanes<T>)
                             PK_INLINE_LAMBDA {
                               Vec<T> sum[Vectors] = {};
                               for (const auto& edge : edges) {
                                 const auto read = row(edge.node);
                                 PK_UNROLL_HOST
                                 for (int v = 0; v < Vectors; ++v)
                                   sum[v] += edge.value * read(column + v * n, count);
                               }
                               PK_UNROLL_HOST
                               for (int v = 0; v < Vectors; ++v)
                                 store(target + column + v * n, sum[v]);
                             };
  const int64_t remainder = columns % n;
  for_each_chunk<T>(columns - remainder, sum_chunk);
  if (remainder) sum_chunk.template operator()<1>(columns - remainder, remainder);
}

// Adds up the threads' padded parts of dW, of which the first may be `out` itself, and writes
// `out`.
template <class T>
void write_weight_gradient(int threads, std::span<const Rows<T>> parts, const Tensor& out) {
  const Rows<T> total = parts[0];
  const bool in_place = total.data == out.pointer;
  if (in_place && parts.size() == 1) return;
  parallel_for(threads, out.size[0], [&](int64_t category) {
    for (const Rows<T>& part : parts.subspan(1)) {
      add_vectors(total(category, 0), part(category, 0), out.size[1] * total.inner_stride);
    }
    if (!in_place) write_matrix(total(category, 0), total.inner_stride, select(out, 0, category));
  });
}

// Reads the gradient before the activation, as read_matrix does. `part` selects a matrix of a
// tensor.
template <class T, class Part>
void read_gradient(const GraphConvInputs& in, const Tensor& y, const Tensor& grad, Part part,
                   T* target, int64_t pitch, Buffer<T>& scratch) {
  const Matrix input = part(grad), outputs = part(in.relu ? y : grad);
  if (!in.relu) return read_matrix(input, target, pitch);
  const auto get_rows = [&](const Tensor& tensor, const Matrix& matrix, auto scratch_row) {
    if (has_padded_rows<T>(tensor)) {
      return Rows<T>{reinterpret_cast<T*>(matrix.data), matrix.row_stride};
    }
    read_matrix(matrix, scratch_row(), pitch);
    return Rows<T>{scratch_row(), pitch};
  };
  const Rows<T> after = get_rows(grad, input, [&] { return target; });
  const Rows<T> output = get_rows(y, outputs, [&] { return scratch.reserve(input.rows * pitch); });
  for (int64_t row = 0; row < input.rows; ++row, target += pitch) {
    for (int64_t i = 0; i < input.columns; i += kLanes<T>) {
      __builtin_prefetch(after(row + 8, 0) + i, 0, 2),
          __builtin_prefetch(output(row + 8, 0) + i, 0, 2);
      store(target + i, load(output(row, 0) + i) <= 0 ? Vec<T>{} : load(after(row, 0) + i));
    }
  }
}

// The same for whole frames.
template <class T>
void read_gradient_rows(const GraphConvInputs& in, const Tensor& y, const Tensor& grad,
                        Range frames, Rows<T> target, Buffer<T>& scratch) {
  const int64_t step =
      are_frames_contiguous(grad) && (!in.relu || are_frames_contiguous(y)) ? frames.size() : 1;
  for (int64_t i = 0; i < frames.size(); i += step) {
    const auto part = [&](const Tensor& t) { return select_frames(t, frames.begin + i, step); };
    read_gradient(in, y, grad, part, target(i, 0), target.inner_stride, scratch);
  }
}

// dW, dF and the bias's gradient, whichever are needed. The graph is listed by receiver.
template <class T>
void compute_parameter_gradients(int threads, const GraphConvInputs& in,
                                 const SparseGraph<T>& graph, const Tensor& y, const Tensor& grad,
                                 const GraphConvGradients& out);

// Whether a layer has so few outputs that the next two functions are faster than tiled products.
template <class T>
bool is_thin(const GraphConvInputs& in, const SparseGraph<T>& graph, bool forward);

// The graph is listed by receiver.
template <class T>
void run_thin_forward(int threads, const GraphConvInputs& in, const SparseGraph<T>& graph,
                      const Tensor& y);

// The graph is listed by sender.
template <class T>
void run_thin_backward(int threads, const GraphConvInputs& in, const SparseGraph<T>& graph,
                       const Tensor& y, const Tensor& grad, const GraphConvGradients& out);

}  // namespace pk::PK_ISA
