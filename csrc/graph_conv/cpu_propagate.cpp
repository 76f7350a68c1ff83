// The forward pass, and the gradient of x, which is the same product along the reversed edges.
#include "graph_conv/cpu_blocks.h"
#include "graph_conv/cpu_mixing.h"
#include "graph_conv/cpu_stacked.h"

namespace pk::PK_ISA {
namespace {

template <class T>
struct Scratch {
  Buffer<T> source, outputs, sums, panel, target;
  Buffer<ProductRow<T>> rows;
};

// Sums the products of each node's rows with their categories' weights.
template <class T>
struct Propagation {
  const SparseGraph<T>& graph;
  const Tensor& weight;
  bool transposed;
  Rows<T> bias;
  T floor;
  const Tensor& out;

  // `load_block(frames, scratch)` returns a function of (frame in the block, category, graph row,
  // scratch for one input row) that gives a ProductRow's source, factor and scale.
  template <class LoadBlock>
  void run(int threads, LoadBlock load_block) const {
    for_each_output_block<T, Scratch<T>>(threads, out, graph.row_count, depth(),
                                         [&](Range frames, Range columns, Scratch<T>& scratch) {
                                           fill_block(frames, columns, scratch,
                                                      load_block(frames, scratch));
                                         });
  }

  int64_t depth() const { return weight.size[transposed ? 2 : 1]; }

  template <class Operands>
  void fill_block(Range frames, Range columns, Scratch<T>& scratch, Operands operands) const {
    const int64_t nodes = out.size[1], pitch = pad_to_lanes<T>(depth());
    const OutputBlock<T> target(out, frames, columns, scratch.target);
    T* sums = scratch.sums.reserve(frames.size() * nodes * pitch);
    ProductRow<T>* rows = scratch.rows.reserve(frames.size() * nodes);

    for (int64_t category = 0; category < weight.size[0]; ++category) {
      int64_t count = 0;
      T* scratch_row = sums;
      for (int64_t frame = 0; frame < frames.size(); ++frame) {
        for (const auto& row : graph.rows(category)) {
          ProductRow<T> product = operands(frame, category, row, scratch_row);
          if (product.source == scratch_row) scratch_row += pitch;
          product.factor += columns.begin;
          product.target = target.rows(frame, row.node);
          product.start = row.first ? bias(0, row.node) + columns.begin : product.target;
          product.floor = row.last ? floor : -INFINITY;
          rows[count++] = product;
        }
      }
      const Matrix matrix = select(weight, 0, category);
      multiply_rows(rows, count, (transposed ? matrix.transposed() : matrix).with_columns(columns),
                    scratch.panel);
    }

    for (const int64_t node : graph.isolated) target.fill_node(node, bias(0, node), floor);
    target.flush();
  }
};

template <class T>
void forward(int threads, const GraphConvInputs& in, const SparseGraph<T>& graph, const Tensor& y) {
  const int64_t width = in.x.size[2];
  if (is_thin(in, graph, true)) return run_thin_forward(threads, in, graph, y);
  Buffer<T> factor_buffer, bias_buffer;
  const Rows<T> factors = load_factors(in.node_weight, y.size[2], factor_buffer);
  const Rows<T> bias = load_bias(in, bias_buffer);

  const Propagation<T> propagation{graph, in.weight, false, bias, in.relu ? 0 : -INFINITY, y};
  propagation.run(threads, [&](Range frames, Scratch<T>& scratch) {
    const Rows<T> x = view_or_copy_rows(in.x, frames, scratch.source);
    return [=](int64_t frame, int64_t category, const auto& row, T* scratch_row) PK_INLINE_LAMBDA {
      const T* factor = factors(category, row.node);
      // Nearly every row has one neighbour, which is read in place.
      if (const auto& edge = row.edges[0]; row.edges.size() == 1) {
        return ProductRow<T>{.source = x(frame, edge.node), .factor = factor, .scale = edge.value};
      }
      sum_over_edges(row.edges, width, scratch_row,
                     [&](int64_t node) { return make_row_reader(x(frame, node)); });
      return ProductRow<T>{.source = scratch_row, .factor = factor, .scale = 1};
    };
  });
}

template <class T>
void compute_input_gradient(int threads, const GraphConvInputs& in, const SparseGraph<T>& graph,
                            const Tensor& y, const Tensor& grad, const Tensor& grad_x) {
  const int64_t width = grad.size[2];
  Buffer<T> factor_buffer, one_buffer, zero_buffer;
  const Rows<T> factors = load_factors(in.node_weight, width, factor_buffer);
  const T* ones = fill_constant_rows<T>(1, grad_x.size[2], one_buffer).data;
  const Rows<T> zeros = fill_constant_rows<T>(0, grad_x.size[2], zero_buffer);
  const bool unweighted = !in.node_weight;

  const Propagation<T> propagation{graph, in.weight, true, zeros, -INFINITY, grad_x};
  propagation.run(threads, [&](Range frames, Scratch<T>& scratch) {
    const Rows<T> dy = allocate_rows(scratch.source, frames.size(), grad.size[1], width);
    read_gradient_rows(in, y, grad, frames, dy, scratch.outputs);
    // F belongs to the receiver, so here it applies before the product.
    return [=](int64_t frame, int64_t category, const auto& row, T* scratch_row) PK_INLINE_LAMBDA {
      if (const auto& edge = row.edges[0]; unweighted && row.edges.size() == 1) {
        return ProductRow<T>{.source = dy(frame, edge.node), .factor = ones, .scale = edge.value};
      }
      sum_over_edges(row.edges, pad_to_lanes<T>(width), scratch_row, [&](int64_t node) {
        return
            [grads = dy(frame, node), factor = factors(category, node)](int64_t column, int64_t) {
              return load(grads + column) * load(factor + column);
            };
      });
      return ProductRow<T>{.source = scratch_row, .factor = ones, .scale = 1};
    };
  });
}

// `by_receiver()` gives the graph's other listing, which is not always needed.
template <class T, class ByReceiver>
void backward(int threads, const GraphConvInputs& in, const SparseGraph<T>& by_sender,
              ByReceiver by_receiver, const Tensor& y, const Tensor& grad,
              const GraphConvGradients& out) {
  if (is_thin(in, by_sender, false)) return run_thin_backward(threads, in, by_sender, y, grad, out);
  if (out.x && out.x.size[2] > 0) compute_input_gradient(threads, in, by_sender, y, grad, out.x);
  if (out.weight || out.node_weight || out.bias) {
    compute_parameter_gradients(threads, in, by_receiver(), y, grad, out);
  }
}

// For the gradient of E: whether mixing Dout columns in place of Din saves more than computing
// x W_c again costs.
template <class T>
bool is_mixing_outputs_cheaper(const GraphConvInputs& in, const SparseGraph<T>& graph) {
  constexpr double kEdgeCost = 6;  // in multiply-adds for each column, over all passes
  const double depth = in.weight.size[1], width = in.weight.size[2];
  return graph.row_count * depth * width < kEdgeCost * graph.edge_count * (depth - width);
}

}  // namespace

void graph_conv_forward(int threads, const GraphConvInputs& in, const Tensor& y,
                        const Tensor& products) {
  dispatch_real(y.dtype, [&]<class T>() {
    if (in.sender_weight) return run_mixing_forward<T>(threads, in, y, products);
    const SparseGraph<T> graph(in, SparseGraph<T>::by_receiver);
    if (!is_worth_stacking(in, graph)) return forward(threads, in, graph, y);
    const StackedLayer<T> layer(threads, in, graph);
    forward(threads, layer.inputs, SparseGraph<T>(y.size[1]), y);
  });
}

void graph_conv_backward(int threads, const GraphConvInputs& in, const Tensor& y,
                         const Tensor& products, const Tensor& grad,
                         const GraphConvGradients& gradients) {
  dispatch_real(grad.dtype, [&]<class T>() {
    if (in.sender_weight) return run_mixing_backward<T>(threads, in, y, products, grad, gradients);
    const SparseGraph<T> by_sender(in, SparseGraph<T>::by_sender);
    const auto by_receiver = [&] { return SparseGraph<T>(in, SparseGraph<T>::by_receiver); };
    const bool stacks = is_worth_stacking(in, by_sender);
    GraphConvGradients out = gradients;
    if (out.edge_weight && (stacks || !is_thin(in, by_sender, false))) {
      if (is_mixing_outputs_cheaper(in, by_sender)) {
        return run_mixing_backward<T>(threads, in, y, {}, grad, out);
      }
      compute_edge_gradients<T>(threads, in, y, grad, std::exchange(out.x, {}),
                                std::exchange(out.edge_weight, {}));
    }
    if (!stacks) return backward(threads, in, by_sender, by_receiver, y, grad, out);
    const SparseGraph<T> graph = by_receiver();
    StackedLayer<T> layer(threads, in, graph);
    const GraphConvGradients stacked = layer.gradients(out);
    const SparseGraph<T> loops(grad.size[1]);  // the same by sender and by receiver
    backward(threads, layer.inputs, loops, [&]() -> auto& { return loops; }, y, grad, stacked);
    if (out.x) layer.unstack(stacked.x, out.x);
  });
}

}  // namespace pk::PK_ISA
