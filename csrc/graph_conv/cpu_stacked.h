// Without F, a layer is one linear map of each node's messages, concatenated over the categories.
// With few inputs, that is faster than one pass over the output for each category.
#pragma once

#include "graph_conv/cpu.h"
#include "graph_conv/cpu_product.h"

namespace pk::PK_ISA {

// Compares the cost of both algorithms for one frame, in multiply-adds of vectors.
template <class T>
bool is_worth_stacking(const GraphConvInputs& in, const SparseGraph<T>& graph) {
  const Tensor& weight = in.weight;
  const int64_t categories = weight.size[0], depth = weight.size[1];
  const bool one_matrix = weight.stride[0] == depth * weight.stride[1];
  if (in.node_weight || !one_matrix || depth == 0 || depth > 16) return false;
  constexpr double kPassCost = 12, kCopyCost = 4;
  const double vectors = ceil_div(weight.size[2], kLanes<T>);
  const auto pass = [&](int64_t steps) {
    const int rate = get_product_rate(choose_arithmetic<T>(weight.dtype, steps));
    return vectors * (steps / rate + kPassCost);
  };
  return in.x.size[1] * pass(categories * depth) + graph.edge_count * depth * kCopyCost <
         graph.row_count * pass(depth);
}

// That linear layer's inputs. Its graph has one category, in which each node receives from itself.
template <class T>
class StackedLayer {
 public:
  // `graph` is the original one, listed by receiver.
  StackedLayer(int threads, const GraphConvInputs& in, const SparseGraph<T>& graph)
      : threads_(
            choose_thread_count(2.0 * in.x.size[0] * graph.edge_count * in.x.size[2], threads)),
        graph_(graph),
        x_(in.x) {
    inputs.weight = stack_weight(in.weight), inputs.x = allocate_stacked_rows(rows_);
    inputs.bias = in.bias, inputs.relu = in.relu;
    for_each_block([&](Range frames, Buffer<T>& scratch) {
      const Rows<T> stacked = view_rows<T>(inputs.x, frames.begin);
      const Rows<T> x = view_or_copy_rows(x_, frames, scratch);
      std::fill_n(stacked.data, frames.size() * stacked.outer_stride, 0);
      for_each_edge(frames, stacked, x, [](T& slot, T& input, T value) { slot += value * input; });
    });
  }

  // The stacked layer's gradient tensors. After `unstack`, `out` holds the original layer's.
  GraphConvGradients gradients(const GraphConvGradients& out) {
    return {out.x ? allocate_stacked_rows(grad_rows_) : Tensor{},
            out.weight ? stack_weight(out.weight) : Tensor{},
            {},
            out.bias};
  }

  void unstack(const Tensor& grad_stacked, const Tensor& grad_x) const {
    for_each_block([&](Range frames, Buffer<T>& scratch) {
      const Rows<T> dx = allocate_rows(scratch, frames.size(), nodes_, depth_);
      std::fill_n(dx.data, frames.size() * dx.outer_stride, 0);
      for_each_edge(frames, view_rows<T>(grad_stacked, frames.begin), dx,
                    [](T& slot, T& input, T value) { input += value * slot; });
      write_rows(dx, grad_x, frames, {0, depth_});
    });
  }

  GraphConvInputs inputs{};

 private:
  static Tensor stack_weight(Tensor weight) {
    weight.size[1] *= std::exchange(weight.size[0], 1);
    return weight;
  }

  Tensor allocate_stacked_rows(Buffer<T>& buffer) const {
    const int64_t columns = inputs.weight.size[1];
    const Rows<T> rows = allocate_rows(buffer, batch_, nodes_, columns);
    return {rows.data,
            kDType<T>,
            3,
            {batch_, nodes_, columns},
            {rows.outer_stride, rows.inner_stride, 1}};
  }

  template <class Visit>
  void for_each_block(Visit visit) const {
    const int64_t blocks = std::clamp<int64_t>(batch_ * nodes_ / 256, 1, batch_);
    parallel_for(
        threads_, blocks, [] { return Buffer<T>(); },
        [&](int64_t block, Buffer<T>& scratch) {
          visit(partition_range(batch_, blocks, block), scratch);
        });
  }

  // Calls `visit(a receiver's slot, the sender's input that goes there, the edge's value)`.
  template <class Visit>
  void for_each_edge(Range frames, Rows<T> stacked, Rows<T> x, Visit visit) const {
    const int64_t depth = depth_;
    for (int64_t node = 0; node < nodes_; ++node) {
      for (const auto edge : graph_.get_edges(node)) {
        for (int64_t frame = 0; frame < frames.size(); ++frame) {
          T *slots = stacked(frame, node) + edge.category * depth, *sent = x(frame, edge.node);
          for (int64_t i = 0; i < depth; ++i) visit(slots[i], sent[i], edge.value);
        }
      }
    }
  }

  const int threads_;
  const SparseGraph<T>& graph_;
  const Tensor& x_;
  const int64_t batch_ = x_.size[0], nodes_ = x_.size[1], depth_ = x_.size[2];
  Buffer<T> rows_, grad_rows_;
};

}  // namespace pk::PK_ISA
