// The checked graph of graph_conv's CPU kernels.
#pragma once

#include <numeric>
#include <span>
#include <stdexcept>
#include <vector>

#include "common/cpu_kernels.h"
#include "common/cpu_matrix.h"
#include "common/simd_half.h"

namespace pk::PK_ISA {

template <class T>
T read_element(const Tensor& tensor, int64_t i, int64_t j, int64_t k) {
  if (tensor.dtype == kDType<T>) return tensor.at<T>(i, j, k);
  const HalfBits bits = {tensor.at<uint16_t>(i, j, k)};
  return (tensor.dtype == DType::float16 ? from_float16(bits) : from_bfloat16(bits))[0];
}

// One side of a CategoryGraph's tables, checked and regrouped by category. Its values are A ⊙ E.
template <class T>
class SparseGraph {
 public:
  struct Edge {
    int32_t node, category;
    T value;
  };
  // A node with at least one edge in a category, and whether this is its first or last such row.
  struct Row {
    int64_t node;
    std::span<const Edge> edges;
    bool first, last;
  };
  enum Side { by_receiver, by_sender };

  SparseGraph(const GraphConvInputs& in, Side side)
      : edge_count(in.values.size[1]),
        side_(side),
        edges_(edge_count),
        nodes_(in.x.size[1]),
        starts_(nodes_ + 1),
        rows_(in.weight.size[0] * nodes_),
        counts_(in.weight.size[0]) {
    const int64_t categories = counts_.size(), edges = edge_count;
    const auto check = [](bool valid) {
      if (!valid) throw std::invalid_argument("the graph's edges or offsets are corrupt");
    };
    for (int64_t edge = 0; edge < edges; ++edge) {
      edges_[edge] = {in.edges.at<int32_t>(side, edge, 2), 0, T(in.values.load_double(side, edge))};
      check(0 <= edges_[edge].node && edges_[edge].node < nodes_);
    }
    int64_t begin = in.offsets.at<int32_t>(side, 0);
    for (int64_t node = 0; node < nodes_; ++node) {
      Row* latest = nullptr;
      starts_[node] = begin;
      for (int64_t category = 0; category < categories; ++category) {
        const int64_t end = in.offsets.at<int32_t>(side, node * categories + category + 1);
        check(0 <= begin && begin <= end && end <= edges);
        if (begin == end) continue;
        Row& row = rows_[category * nodes_ + counts_[category]++];
        row = {node, {edges_.data() + begin, edges_.data() + end}, !latest, false};
        latest = &row;
        for (; begin < end; ++begin) edges_[begin].category = category;
        ++row_count;
      }
      if (latest) {
        latest->last = true;
      } else {
        isolated.push_back(node);
      }
    }
    starts_[nodes_] = begin;
    if (!in.edge_weight) return;
    for_each_edge([&](int64_t edge, int64_t category, int64_t receiver, int64_t sender) {
      edges_[edge].value *= read_element<T>(in.edge_weight, category, receiver, sender);
    });
  }

  // One category, in which each node receives from itself.
  explicit SparseGraph(int64_t nodes)
      : edge_count(nodes),
        row_count(nodes),
        edges_(nodes),
        nodes_(nodes),
        starts_(nodes + 1),
        rows_(nodes),
        counts_(1, nodes) {
    for (int32_t node = 0; node < nodes; ++node) {
      edges_[node] = {node, 0, 1};
      rows_[node] = {node, {&edges_[node], 1}, true, true};
    }
    std::iota(&starts_[0], &starts_[nodes + 1], 0);
  }

  // In the order of their nodes.
  std::span<const Row> rows(int64_t category) const {
    return {rows_.data() + category * nodes_, counts_[category]};
  }

  std::span<const Edge> get_edges(int64_t node) const {
    return {&edges_[starts_[node]], &edges_[starts_[node + 1]]};
  }

  // An edge's index is its distance from this one.
  const Edge* get_first_edge() const { return edges_.data(); }

  // Fills the (C, N, N) gradient of E, given that of each edge's value.
  void write_edge_gradient(const GraphConvInputs& in, const T* grad_values,
                           const Tensor& out) const {
    const int64_t size = counts_.size() * nodes_ * nodes_;
    Buffer<T> buffer;
    T* dense = out.dtype == kDType<T> ? out.data<T>() : buffer.reserve(pad_to_lanes<T>(size));
    std::fill_n(dense, size, 0);
    for_each_edge([&](int64_t edge, int64_t category, int64_t receiver, int64_t sender) {
      dense[(category * nodes_ + receiver) * nodes_ + sender] =
          grad_values[edge] * in.values.load_double(side_, edge);
    });
    if (dense != out.pointer) write_matrix(dense, 0, make_flat_matrix(out, size));
  }

  const int64_t edge_count;
  std::vector<int64_t> isolated;
  int64_t row_count = 0;

 private:
  // Calls `visit(index, category, receiver, sender)`.
  template <class Visit>
  void for_each_edge(Visit visit) const {
    for (int64_t node = 0; node < nodes_; ++node) {
      for (int64_t index = starts_[node]; index < starts_[node + 1]; ++index) {
        const int64_t other = edges_[index].node;
        visit(index, edges_[index].category, side_ == by_receiver ? node : other,
              side_ == by_receiver ? other : node);
      }
    }
  }

  Side side_ = by_receiver;
  Buffer<Edge> edges_;
  int64_t nodes_;
  Buffer<int64_t> starts_;
  Buffer<Row> rows_;
  std::vector<size_t> counts_;
};

}  // namespace pk::PK_ISA
