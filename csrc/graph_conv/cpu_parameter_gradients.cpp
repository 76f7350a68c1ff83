// The gradients of W, F and the bias. One product serves the first two: with G = (A_c x)_nᵀ dy_n
// summed over the batch, dW_c = Σ_n G ⊙ F_cn and dF_cn = Σ_rows G ⊙ W_c.
#include "graph_conv/cpu.h"
#include "graph_conv/cpu_product.h"

namespace pk::PK_ISA {
namespace {

// With fewer terms in a node's sum, scaling its G costs more than one long product for dW and, if
// dF is needed, another for dF.
constexpr int64_t kMinSteps = 16, kMinStepsWithFactors = 6;
// That long product fills dW this many rows at a time, so that its memory is written in order.
// AMX packs dy again for each band.
constexpr int64_t kBandRows = 24, kAmxBandRows = 128;
// Each panel of dy reads all of a term's x. For more panels than this, a compact copy is faster.
constexpr int64_t kMaxInPlacePanels = 4;

template <class T>
class ParameterGradients {
 public:
  ParameterGradients(const GraphConvInputs& in, const SparseGraph<T>& graph, const Tensor& y,
                     const Tensor& grad, const GraphConvGradients& out)
      : in_(in), y_(y), grad_(grad), out_(out), graph_(graph) {}

  void run(int threads) {
    const double vector_products = double(graph_.row_count) * depth_ * ceil_div(width_, kLanes<T>);
    threads =
        choose_thread_count(vector_products * (batch_ + 3) / 2 + batch_ * nodes_ * 8.0, threads);
    // Partitioning by node needs a dW per part and a final sum; partitioning by column makes each
    // part gather x again. The first costs in proportion to the weights, the second to the rows.
    const bool few_rows = batch_ * nodes_ < 16 * width_ || nodes_ < 4 * threads;
    const int64_t column_parts =
        few_rows ? std::min<int64_t>(threads, ceil_div(width_, kPanel<T>)) : 1;
    const int64_t node_parts = std::min(nodes_, threads / column_parts);

    Buffer<T> factor_buffer, grad_factor_buffer, bias_buffer;
    if (out_.weight) factors_ = load_factors(in_.node_weight, width_, factor_buffer);
    if (out_.node_weight) {
      grad_factors_ = has_padded_rows<T>(out_.node_weight)
                          ? view_rows<T>(out_.node_weight)
                          : allocate_rows(grad_factor_buffer, categories_, nodes_, width_);
    }
    // Each node partition keeps its dW until the final sum.
    std::vector<Buffer<T>> grad_weight_buffers(node_parts);
    std::vector<Rows<T>> grad_weights(node_parts);
    for (int64_t part = 0; out_.weight && part < node_parts; ++part) {
      if (part == 0 && has_padded_rows<T>(out_.weight)) {
        grad_weights[part] = view_rows<T>(out_.weight);
      } else if (node_parts > 1) {
        grad_weights[part] = allocate_rows(grad_weight_buffers[part], categories_, depth_, width_);
      }
    }
    // A row for each node, or else for each node partition.
    const Rows<T> grad_biases =
        allocate_rows(bias_buffer, has_node_bias_ ? nodes_ : node_parts, 1, width_);

    parallel_for(threads, node_parts * column_parts, [&](int64_t task) {
      const int64_t part = task / column_parts;
      const Range nodes = partition_range(nodes_, node_parts, part);
      sum_part(nodes, partition_range(width_, column_parts, task % column_parts, kLanes<T>),
               grad_weights[part], grad_biases(has_node_bias_ ? nodes.begin : part, 0));
    });

    if (out_.weight && node_parts > 1) write_weight_gradient<T>(threads, grad_weights, out_.weight);
    if (out_.bias) {
      for (int64_t part = 1; !has_node_bias_ && part < node_parts; ++part) {
        add_vectors(grad_biases.data, grad_biases(part, 0), width_);
      }
      write_matrix(grad_biases.data, grad_biases.outer_stride, make_bias_matrix(out_.bias));
    }
  }

 private:
  using GraphRow = typename SparseGraph<T>::Row;

  static void zero_rows(Rows<T> rows, int64_t outer, Range inner, Range columns) {
    for (int64_t i = inner.begin; i < inner.end; ++i) {
      std::fill_n(rows(outer, i) + columns.begin, pad_to_lanes<T>(columns.size()), 0);
    }
  }

  // One thread's scratch. `dy` and `scaled` hold panels, whose rows go by node, then frame.
  struct Scratch {
    Buffer<T> dy, x, scaled, ones, converted, weights, grad_weights;
    std::vector<Term<T>> terms;
    Buffer<ProductRow<T>> rows;
  };

  // Without `grad_weights` to add to, it writes its columns of dW itself.
  void sum_part(Range nodes, Range columns, Rows<T> grad_weights, T* grad_bias) const {
    const int64_t frame_blocks = ceil_div(batch_, kBlockRows);
    const int64_t block_nodes = std::max<int64_t>(1, kBlockRows / ceil_div(batch_, frame_blocks));
    const int64_t node_blocks = ceil_div(nodes.size(), block_nodes);
    const int64_t blocks = frame_blocks * node_blocks, panels = ceil_div(columns.size(), kPanel<T>);
    Scratch scratch;
    scratch.dy.reserve(panels * kPanelSize<T>);
    std::vector<bool> started(categories_);
    const int64_t bias_rows = has_node_bias_ ? nodes.size() : 1, bias_pitch = panels * kPanel<T>;
    std::vector<double> bias_sums(bias_rows * bias_pitch);
    for (int64_t category = 0; out_.node_weight && category < categories_; ++category) {
      zero_rows(grad_factors_, category, nodes, columns);
    }

    // With a single block, the categories reuse one buffer, which stays in the cache.
    const auto allocate_copy = [&](Buffer<T>& buffer) {
      Rows<T> rows = allocate_rows(buffer, blocks > 1 ? categories_ : 1, depth_, columns.size());
      if (blocks == 1) rows.outer_stride = 0;
      return rows;
    };
    const bool reads_weights = out_.node_weight && !few_frames_;
    const bool copies_weights = reads_weights && !has_padded_rows<T>(in_.weight);
    const bool writes_gradient = out_.weight && !grad_weights.data;
    const bool in_bands = writes_gradient && few_frames_ && blocks == 1;
    Rows<T> weights;
    if (reads_weights) {
      weights = copies_weights ? allocate_copy(scratch.weights)
                               : view_rows<T>(in_.weight, 0, columns.begin);
    }
    if (writes_gradient) {
      grad_weights = allocate_copy(scratch.grad_weights);
    } else if (out_.weight) {
      grad_weights.data += columns.begin;
    }

    for (int64_t index = 0; index < blocks; ++index) {
      const Range frames = partition_range(batch_, frame_blocks, index / node_blocks);
      const int64_t first = nodes.begin + index % node_blocks * block_nodes;
      const Range block = {first, std::min(first + block_nodes, nodes.end)};
      const int64_t bias_row = has_node_bias_ ? first - nodes.begin : 0;
      for (int64_t panel = 0; panel < panels; ++panel) {
        pack_gradient(frames, block, get_panel(columns, panel), &scratch.dy[panel * kPanelSize<T>],
                      {&bias_sums[bias_row * bias_pitch + panel * kPanel<T>], bias_pitch},
                      scratch.converted);
      }
      if (!out_.weight && !out_.node_weight) continue;

      for (int64_t category = 0; category < categories_; ++category) {
        const Matrix input = select(in_.weight, 0, category).with_columns(columns);
        const auto finish = [&](Range rows, const T* sums) {
          write_matrix(sums, grad_weights.inner_stride,
                       select(out_.weight, 0, category).with_rows(rows).with_columns(columns));
        };
        list_terms(category, frames, block, columns.begin, scratch);
        if (!scratch.terms.empty()) {
          if (copies_weights && !started[category]) {
            read_matrix(input, weights(category, 0), weights.inner_stride);
          }
          const Products<T> products = {scratch.terms,
                                        frames.size(),
                                        reads_weights ? weights(category, 0) : nullptr,
                                        out_.weight ? grad_weights(category, 0) : nullptr,
                                        weights.inner_stride,
                                        grad_weights.inner_stride,
                                        started[category]};
          if (few_frames_) {
            multiply_separately(products, input, scratch, in_bands ? &finish : nullptr);
          } else {
            multiply_terms(products, depth_, columns.size(), arithmetic_, scratch.converted);
          }
          started[category] = true;
        }
        if (!out_.weight || index < blocks - 1) continue;
        if (!started[category]) zero_rows(grad_weights, category, {0, depth_}, {0, columns.size()});
        if (writes_gradient && !(in_bands && started[category]))
          finish({0, depth_}, grad_weights(category, 0));
      }
    }

    if (out_.node_weight && grad_factors_.data != out_.node_weight.pointer) {
      for (int64_t category = 0; category < categories_; ++category) {
        write_matrix(grad_factors_(category, nodes.begin) + columns.begin,
                     grad_factors_.inner_stride,
                     select(out_.node_weight, 0, category).with_rows(nodes).with_columns(columns));
      }
    }
    for (int64_t row = 0; row < bias_rows; ++row, grad_bias += pad_to_lanes<T>(width_)) {
      std::copy_n(&bias_sums[row * bias_pitch], pad_to_lanes<T>(columns.size()),
                  grad_bias + columns.begin);
    }
  }

  static Range get_panel(Range columns, int64_t panel) {
    const int64_t first = columns.begin + panel * kPanel<T>;
    return {first, std::min(first + kPanel<T>, columns.end)};
  }

  void list_terms(int64_t category, Range frames, Range nodes, int64_t column,
                  Scratch& scratch) const {
    scratch.terms.clear();
    T* scratch_row = scratch.x.reserve(kBlockRows * x_pitch_);
    const auto rows = graph_.rows(category);
    auto row = std::ranges::lower_bound(rows, nodes.begin, {}, &GraphRow::node);
    for (; row != rows.end() && row->node < nodes.end; ++row) {
      Term<T> term = gather(*row, frames, scratch_row, scratch.converted);
      if (pairs_ && !few_frames_) pair_rows(scratch_row, frames.size(), depth_, term.x_pitch);
      scratch_row += frames.size() * x_pitch_;
      term.dy = &scratch.dy[(row->node - nodes.begin) * frames.size() * kPanel<T>];
      if (out_.weight) term.factor = factors_(category, row->node) + column;
      if (out_.node_weight) term.grad_factor = grad_factors_(category, row->node) + column;
      scratch.terms.push_back(term);
    }
  }

  // Packs one panel of the gradient by node, then frame, and adds its rows to `bias_sums`.
  void pack_gradient(Range frames, Range nodes, Range columns, T* panel, Rows<double> bias_sums,
                     Buffer<T>& scratch) const {
    for (int64_t node = nodes.begin; node < nodes.end; ++node) {
      const auto part = [&](const Tensor& tensor) {
        return select(tensor, 1, node).with_rows(frames).with_columns(columns);
      };
      T* rows = panel + (node - nodes.begin) * frames.size() * kPanel<T>;
      read_gradient(in_, y_, grad_, part, rows, kPanel<T>, scratch);
    }
    const int64_t bias_rows = !out_.bias ? 0 : has_node_bias_ ? nodes.size() : 1;
    const int64_t count = (has_node_bias_ ? 1 : nodes.size()) * frames.size();
    for (int64_t bias_row = 0; bias_row < bias_rows; ++bias_row) {
      for (int64_t column = 0; column < columns.size(); column += kLanes<T>) {
        Vec<T> sum{};
        for (int64_t row = bias_row * count; row < (bias_row + 1) * count; ++row) {
          sum += load(panel + row * kPanel<T> + column);
        }
        for (int lane = 0; lane < kLanes<T>; ++lane)
          bias_sums(bias_row, 0)[column + lane] += sum[lane];
      }
    }
    for (int64_t node = 0; pairs_ && !few_frames_ && node < nodes.size(); ++node) {
      pair_rows(panel + node * frames.size() * kPanel<T>, frames.size(), columns.size(), kPanel<T>);
    }
  }

  // A term's x, x_pitch and scale: the sum of a node's messages in each frame.
  Term<T> gather(const GraphRow& row, Range frames, T* scratch_row, Buffer<T>& scratch) const {
    const int64_t pitch = x_pitch_;
    const auto read = [&](int64_t node, T* target) {
      read_matrix(select(in_.x, 1, node).with_rows(frames), target, pitch);
    };
    const auto& head = row.edges[0];
    if (row.edges.size() == 1) {
      if (has_dense_rows<T>(in_.x) && !few_frames_ && !pairs_ &&
          width_ <= kMaxInPlacePanels * kPanel<T>) {
        return {.x = &in_.x.at<T>(frames.begin, head.node),
                .x_pitch = in_.x.stride[0],
                .scale = head.value};
      }
      read(head.node, scratch_row);
      return {.x = scratch_row, .x_pitch = pitch, .scale = head.value};
    }
    if (has_dense_rows<T>(in_.x)) {
      const Rows<T> x = view_rows<T>(in_.x, frames.begin);
      for (int64_t frame = 0; frame < frames.size(); ++frame) {
        sum_over_edges(row.edges, depth_, scratch_row + frame * pitch,
                       [&](int64_t node) { return make_row_reader(x(frame, node)); });
      }
    } else {
      T* converted = scratch.reserve(frames.size() * pitch);
      std::fill_n(scratch_row, frames.size() * pitch, 0);
      for (const auto& edge : row.edges) {
        read(edge.node, converted);
        for (int64_t start = 0; start < frames.size() * pitch; start += pitch) {
          for (int64_t i = start; i < start + depth_; i += kLanes<T>) {
            store(scratch_row + i, load(scratch_row + i) + edge.value * load(converted + i));
          }
        }
      }
    }
    return {.x = scratch_row, .x_pitch = pitch, .scale = 1};
  }

  // For few frames: dF = Σ (x W) ⊙ dy and dW = xᵀ (dy ⊙ F), each over all terms at once. Their x
  // lie one after the other. With `finish`, each band of dW goes to it while in the L1 cache.
  template <class Finish>
  void multiply_separately(const Products<T>& products, const Matrix& weight, Scratch& scratch,
                           const Finish* finish) const {
    const int64_t columns = weight.columns, count = products.terms.size() * products.frames;
    ProductRow<T>* rows = scratch.rows.reserve(kBlockRows);
    T* scaled = scratch.scaled.reserve(ceil_div(columns, kPanel<T>) * kPanelSize<T>);
    for (int64_t panel = 0; panel * kPanel<T> < columns; ++panel) {
      const Range part = get_panel({0, columns}, panel);
      int64_t row = 0;
      for (const Term<T>& term : products.terms) {
        for (int64_t frame = 0; frame < products.frames; ++frame, ++row) {
          const T* dy = term.dy + panel * kPanelSize<T> + frame * kPanel<T>;
          if (out_.node_weight) {
            T* sum = term.grad_factor + part.begin;
            rows[row] = {term.x + frame * term.x_pitch, dy, sum, sum, term.scale, -INFINITY};
          }
          for (int64_t i = 0; products.grad_weight && i < part.size(); i += kLanes<T>) {
            store(scaled + panel * kPanelSize<T> + row * kPanel<T> + i,
                  term.scale * load(dy + i) * load(term.factor + part.begin + i));
          }
        }
      }
      if (out_.node_weight) {
        multiply_rows(rows, count, weight.with_columns(part), scratch.converted);
      }
    }
    if (!products.grad_weight) return;
    Term<T> all = products.terms[0];
    all.dy = scaled, all.factor = fill_constant_rows<T>(1, columns, scratch.ones).data,
    all.scale = 1;
    Products<T> merged = products;
    merged.terms = {&all, 1}, merged.frames = count;
    if (pairs_) pair_term(scratch.x.data(), all.x_pitch, scaled, count, depth_, columns);
    const int64_t band_rows = arithmetic_ == Arithmetic::amx ? kAmxBandRows : kBandRows;
    for (int64_t first = 0; first < depth_; first += band_rows, all.x += band_rows) {
      const Range band = {first, std::min(first + band_rows, depth_)};
      merged.grad_weight = products.grad_weight + (finish ? 0 : first * merged.grad_weight_pitch);
      multiply_terms(merged, band.size(), columns, arithmetic_, scratch.converted);
      if (finish) (*finish)(band, merged.grad_weight);
    }
  }

  const GraphConvInputs& in_;
  const Tensor &y_, &grad_;
  const GraphConvGradients& out_;
  const SparseGraph<T>& graph_;
  const int64_t batch_ = grad_.size[0], nodes_ = grad_.size[1], width_ = grad_.size[2];
  const int64_t categories_ = in_.weight.size[0], depth_ = in_.weight.size[1];
  const int64_t x_pitch_ = get_term_pitch<T>(depth_);
  const Arithmetic arithmetic_ = choose_arithmetic<T>(grad_.dtype, depth_);
  const bool pairs_ = arithmetic_ == Arithmetic::pairs, has_node_bias_ = out_.bias.ndim == 2;
  const bool few_frames_ = batch_ / get_product_rate(arithmetic_) <
                           (out_.node_weight ? kMinStepsWithFactors : kMinSteps);
  Rows<T> factors_, grad_factors_;
};

}  // namespace

template <class T>
void compute_parameter_gradients(int threads, const GraphConvInputs& in,
                                 const SparseGraph<T>& graph, const Tensor& y, const Tensor& grad,
                                 const GraphConvGradients& out) {
  ParameterGradients<T>(in, graph, y, grad, out).run(threads);
}

template void compute_parameter_gradients(int, const GraphConvInputs&, const SparseGraph<float>&,
                                          const Tensor&, const Tensor&, const GraphConvGradients&);
template void compute_parameter_gradients(int, const GraphConvInputs&, const SparseGraph<double>&,
                                          const Tensor&, const Tensor&, const GraphConvGradients&);

}  // namespace pk::PK_ISA
