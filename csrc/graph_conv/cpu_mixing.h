// The product first, and then the mixing along the edges. This order serves what a sum of messages
// cannot: S, which differs by sender, and the gradient of E, which needs each message apart.
#pragma once

#include "graph_conv/cpu_blocks.h"

namespace pk::PK_ISA {

// One category of a (C, B, N, Dout) tensor.
inline Tensor select_category(const Tensor& products, int64_t category) {
  const auto &size = products.size, &stride = products.stride;
  return {products.data<char>() + category * stride[0] * get_element_size(products.dtype),
          products.dtype,
          3,
          {size[1], size[2], size[3]},
          {stride[1], stride[2], stride[3]}};
}

// One matrix of `rows`, from `column` on.
template <class T>
Rows<T> select_rows(Rows<T> rows, int64_t outer, int64_t column = 0) {
  return {rows(outer, 0) + column, 0, rows.inner_stride};
}

// Takes the dot product of each edge's message with a row of the node that lists the edge.
template <class T, class MakeReader>
struct EdgeDots {
  const typename SparseGraph<T>::Edge* first_edge;
  T* sums;                 // a vector for each edge, whose lanes add up to its dot products
  MakeReader make_reader;  // from a node and a column, to a function of the offset
};

// What both passes need: the graph in both listings, and the padded parameters.
template <class T>
class MixingLayer {
 protected:
  static constexpr int n = kLanes<T>;
  using GraphRows = std::span<const typename SparseGraph<T>::Row>;

  struct Scratch {
    Buffer<T> x, products, target, staged, panel;
    Buffer<ProductRow<T>> rows;
  };

  // One frame's rows at the far end of some edges. `scales` may be null, and else has a row for
  // each of `nodes`.
  struct Messages {
    Rows<T> rows, scales;
    GraphRows nodes;
  };

  explicit MixingLayer(const GraphConvInputs& in) : in_(in) {}

  // Multiplies by `matrix` the ProductRow that `make_row(frame, graph row)` gives for each pair.
  template <class MakeRow>
  void multiply_nodes(GraphRows nodes, int64_t frame_count, const Matrix& matrix, Scratch& scratch,
                      MakeRow make_row) const {
    ProductRow<T>*rows = scratch.rows.reserve(frame_count * nodes.size()), *row = rows;
    for (int64_t frame = 0; frame < frame_count; ++frame) {
      for (const auto& node : nodes) *row++ = make_row(frame, node);
    }
    multiply_rows(rows, row - rows, matrix, scratch.panel);
  }

  ProductRow<T> make_plain_row(const T* source, T* target) const {
    return {source, ones_, zeros_, target, 1, -INFINITY};
  }

  // H = x W_c, at the nodes that send in the category.
  void multiply_senders(int64_t category, Rows<T> x, int64_t frame_count, Range columns,
                        Rows<T> products, Scratch& scratch) const {
    multiply_nodes(by_sender_.rows(category), frame_count,
                   select(in_.weight, 0, category).with_columns(columns), scratch,
                   [&](int64_t frame, const auto& row) {
                     return make_plain_row(x(frame, row.node), products(frame, row.node));
                   });
  }

  // Sums edge value × message over each row's edges, a few vectors at a time, so that the messages
  // of a dense graph stay in the L1 cache. `make_writer(row, column)` returns a function that takes
  // each vector's offset from that column, and its sum.
  template <class MakeWriter, class Dots = std::nullptr_t>
  static __attribute__((noinline)) void mix(GraphRows rows, const Messages messages,
                                            int64_t columns, Scratch& scratch,
                                            const MakeWriter make_writer,
                                            const Dots dots = nullptr) {
    constexpr bool kHasDots = !std::is_null_pointer_v<Dots>;
    constexpr int kMaxVectors = kHasDots ? kVectorRegisters / 4 : kMaxChunkVectors;
    const int64_t node_count = messages.nodes.empty() ? 0 : messages.nodes.back().node + 1;
    T* const staged = scratch.staged.reserve(node_count * kMaxVectors * n);
    for_each_chunk<T, kMaxVectors>(columns, [&]<int Vectors>(int64_t column) PK_INLINE_LAMBDA {
      const T* source = messages.rows.data + column;
      int64_t pitch = messages.rows.inner_stride;
      if (messages.scales.data) {
        for (const auto& row : messages.nodes) {
          const T *from = source + row.node * pitch, *scale = messages.scales(0, row.node) + column;
          T* to = staged + row.node * Vectors * n;
          PK_UNROLL_HOST
          for (int i = 0; i < Vectors * n; i += n) store(to + i, load(from + i) * load(scale + i));
        }
        source = staged, pitch = Vectors * n;
      }
      for (const auto& row : rows) {
        Vec<T> sum[Vectors] = {};
        [[maybe_unused]] Vec<T> other[Vectors];
        [[maybe_unused]] T* dot_sum;
        if constexpr (kHasDots) {
          const auto read = dots.make_reader(row.node, column);
          PK_UNROLL_HOST
          for (int v = 0; v < Vectors; ++v) other[v] = read(v * n);
          dot_sum = dots.sums + (row.edges.data() - dots.first_edge) * n;
        }
        for (const auto& edge : row.edges) {
          const T *message = source + edge.node * pitch, value = edge.value;
          [[maybe_unused]] Vec<T> dot;
          if constexpr (kHasDots) dot = load(dot_sum);
          PK_UNROLL_HOST
          for (int v = 0; v < Vectors; ++v) {
            sum[v] += value * load(message + v * n);
            if constexpr (kHasDots) dot += load(message + v * n) * other[v];
          }
          if constexpr (kHasDots) store(dot_sum, dot), dot_sum += n;
        }
        const auto write = make_writer(row, column);
        PK_UNROLL_HOST
        for (int v = 0; v < Vectors; ++v) write(v * n, sum[v]);
      }
    });
  }

  const GraphConvInputs& in_;
  const int64_t batch_ = in_.x.size[0], nodes_ = in_.x.size[1], depth_ = in_.x.size[2];
  const int64_t categories_ = in_.weight.size[0], width_ = in_.weight.size[2];
  const SparseGraph<T> by_receiver_{in_, SparseGraph<T>::by_receiver};
  const SparseGraph<T> by_sender_{in_, SparseGraph<T>::by_sender};
  Buffer<T> factor_buffer_, sender_factor_buffer_, one_buffer_, zero_buffer_;
  const Rows<T> factors_ = load_factors(in_.node_weight, width_, factor_buffer_);
  const Rows<T> sender_factors_ = load_factors(in_.sender_weight, width_, sender_factor_buffer_);
  const T* const ones_ = fill_constant_rows<T>(1, std::max(depth_, width_), one_buffer_).data;
  const T* const zeros_ = fill_constant_rows<T>(0, std::max(depth_, width_), zero_buffer_).data;
};

// For a layer with S. It also fills `products` with x W_c, unless that is None.
template <class T>
void run_mixing_forward(int threads, const GraphConvInputs& in, const Tensor& y,
                        const Tensor& products);

// All gradients, by way of dH. `products` is the forward pass's, or None to compute it again.
template <class T>
void run_mixing_backward(int threads, const GraphConvInputs& in, const Tensor& y,
                         const Tensor& products, const Tensor& grad, const GraphConvGradients& out);

// The gradients of x and E, for a layer without S. They take one product, where dH takes two.
template <class T>
void compute_edge_gradients(int threads, const GraphConvInputs& in, const Tensor& y,
                            const Tensor& grad, const Tensor& grad_x, const Tensor& grad_edges);

}  // namespace pk::PK_ISA
