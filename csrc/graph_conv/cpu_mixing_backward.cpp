#include <optional>

#include "graph_conv/cpu_mixing.h"

namespace pk::PK_ISA {
namespace {

// A block has about this many rows, and a second thread gets no fewer than the minimum.
constexpr int64_t kBackwardBlockRows = 2 * kBlockRows, kMinThreadRows = 32;

// Once for each cache line, as `offset` steps along a row by vectors.
template <class T>
PK_INLINE void prefetch_line(const T* row, int offset) {
  if (offset * sizeof(T) % kCacheLine == 0) __builtin_prefetch(row + offset, 0, 2);
}

// Which evaluation of the forward pass is differentiated.
enum class Order { products_first, messages_first };

// Each thread has a fixed range of the frames, and its own sums for the parameters.
template <class T>
class MixingBackward : MixingLayer<T> {
  using Base = MixingLayer<T>;
  using Base::batch_, Base::categories_, Base::depth_, Base::nodes_, Base::width_;
  using Base::by_receiver_, Base::by_sender_, Base::in_, Base::n;

 public:
  MixingBackward(const GraphConvInputs& in, const Tensor& y, const Tensor& products,
                 const Tensor& grad, const GraphConvGradients& out, Order order)
      : Base(in), y_(y), products_(products), grad_(grad), out_(out), order_(order) {}

  void run(int threads) const {
    const double vector_steps = by_sender_.row_count * (depth_ + 8.0) + by_sender_.edge_count;
    threads = choose_thread_count(batch_ * vector_steps * ceil_div(width_, n), threads);
    const int64_t parts =
        std::clamp<int64_t>(std::min(batch_, batch_ * nodes_ / kMinThreadRows), 1, threads);
    const int64_t block_frames = std::max<int64_t>(1, kBackwardBlockRows / nodes_);
    const int64_t blocks = std::min(batch_, round_up(ceil_div(batch_, block_frames), parts));

    const Buffer<T> totals(parts * sum_size_);
    std::vector<Buffer<T>> grad_weight_buffers(parts);
    std::vector<Rows<T>> grad_weights(parts);
    parallel_for(threads, parts, [&](int64_t part) {
      if (out_.weight) {
        grad_weights[part] =
            part == 0 && has_padded_rows<T>(out_.weight)
                ? view_rows<T>(out_.weight)
                : allocate_rows(grad_weight_buffers[part], categories_, depth_, width_);
      }
      Scratch scratch;
      T *total = &totals[part * sum_size_], *sums = scratch.sums.reserve(sum_size_);
      std::fill_n(total, sum_size_, 0);
      const Range range = partition_range(blocks, parts, part);
      for (int64_t index = range.begin; index < range.end; ++index) {
        // Summing block by block keeps a large batch accurate.
        std::fill_n(sums, sum_size_, 0);
        differentiate_block(partition_range(batch_, blocks, index), locate_sums(sums),
                            grad_weights[part], index > range.begin, scratch);
        add_vectors(total, sums, sum_size_);
      }
    });

    if (out_.weight) write_weight_gradient<T>(threads, grad_weights, out_.weight);
    for (int64_t part = 1; part < parts; ++part) {
      add_vectors(totals.data(), &totals[part * sum_size_], sum_size_);
    }
    const Sums sums = locate_sums(totals.data());
    const Range categories = {0, categories_}, columns = {0, width_};
    if (out_.sender_weight) write_rows(sums.sender_weight, out_.sender_weight, categories, columns);
    if (out_.node_weight) write_rows(sums.node_weight, out_.node_weight, categories, columns);
    if (out_.bias) write_matrix(sums.bias.data, pitch_, make_bias_matrix(out_.bias));
    if (out_.edge_weight) by_sender_.write_edge_gradient(in_, sums.edges, out_.edge_weight);
  }

 private:
  struct Scratch : Base::Scratch {
    Buffer<T> dy, outputs, sources, panels, gathered, dots, sums;
  };
  // The small gradients, in one buffer. A bias that the nodes share has an inner stride of 0.
  struct Sums {
    Rows<T> sender_weight, node_weight, bias;
    T* edges;
  };
  // One block's operands and results. `dx` may be null.
  struct Block {
    Range frames;
    Rows<T> x, dy, dx;
    Sums sums;
  };

  Sums locate_sums(T* data) const {
    T *node_weight = data + sender_weight_size_, *bias = node_weight + node_weight_size_;
    return {{data, nodes_ * pitch_, pitch_},
            {node_weight, nodes_ * pitch_, pitch_},
            {bias, 0, out_.bias.ndim == 2 ? pitch_ : 0},
            bias + bias_size_};
  }

  void differentiate_block(Range frames, Sums sums, Rows<T> grad_weights, bool accumulate,
                           Scratch& scratch) const {
    Block block = {frames, view_or_pad_rows(in_.x, frames, scratch.x), {}, {}, sums};
    if (!in_.relu && has_padded_rows<T>(grad_)) {
      block.dy = view_rows<T>(grad_, frames.begin);
    } else {
      block.dy = allocate_rows(scratch.dy, frames.size(), nodes_, width_);
      read_gradient_rows(in_, y_, grad_, frames, block.dy, scratch.outputs);
    }
    for (int64_t frame = 0; out_.bias && frame < frames.size(); ++frame) {
      for (int64_t node = 0; node < nodes_; ++node) {
        add_vectors(sums.bias(0, node), block.dy(frame, node), width_);
      }
    }
    std::optional<OutputBlock<T>> dx;
    if (out_.x && depth_ > 0) {
      block.dx = dx.emplace(out_.x, frames, Range{0, depth_}, scratch.target).rows;
    } else if (order_ == Order::messages_first) {
      block.dx = allocate_rows(scratch.target, frames.size(), nodes_, depth_);  // discarded
    }
    const int64_t dot_count = out_.edge_weight ? by_sender_.edge_count : 0;
    std::fill_n(scratch.dots.reserve(dot_count * n), dot_count * n, 0);

    for (int64_t category = 0; category < categories_; ++category) {
      if (order_ == Order::products_first) {
        const Rows<T> dh = mix_output_gradient(category, block, scratch);
        if (block.dx.data) add_input_gradient(category, block, dh, scratch);
        if (!out_.weight) continue;
        add_weight_gradient(category, block, dh, grad_weights(category, 0), accumulate, scratch);
      } else if (depth_ > 0) {
        mix_input_gradient(category, block, scratch);
      }
    }

    // The padding of a narrow product is arbitrary.
    const auto is_column = lane_indices<T>() < T(order_ == Order::products_first ? width_ : depth_);
    for (int64_t edge = 0; edge < dot_count; ++edge) {
      sums.edges[edge] = sum_lanes(is_column ? load(&scratch.dots[edge * n]) : Vec<T>{});
    }
    if (!dx) return;
    for (const int64_t node : by_sender_.isolated) dx->fill_node(node, this->zeros_);
    dx->flush();
  }

  template <class MakeReader>
  EdgeDots<T, MakeReader> make_edge_dots(Scratch& scratch, MakeReader make_reader) const {
    return {by_sender_.get_first_edge(), scratch.dots.data(), make_reader};
  }

  // With U = (dy ⊙ F) Wᵀ at each receiver, an edge adds its value × U to dx, and U · x
  // is the gradient of that value.
  void mix_input_gradient(int64_t category, const Block& block, Scratch& scratch) const {
    const int64_t frame_count = block.frames.size();
    const Rows<T> u = allocate_rows(scratch.products, frame_count, nodes_, depth_);
    const Rows<T> scaled =
        allocate_rows(scratch.sources, in_.node_weight ? frame_count : 0, nodes_, width_);
    this->multiply_nodes(by_receiver_.rows(category), frame_count,
                         select(in_.weight, 0, category).transposed(), scratch,
                         [&](int64_t frame, const auto& row) PK_INLINE_LAMBDA {
                           T* source = block.dy(frame, row.node);
                           if (in_.node_weight) {
                             const T* dy = std::exchange(source, scaled(frame, row.node));
                             const T* factor = this->factors_(category, row.node);
                             for (int64_t i = 0; i < pitch_; i += n) {
                               store(source + i, load(dy + i) * load(factor + i));
                             }
                           }
                           return this->make_plain_row(source, u(frame, row.node));
                         });
    for (int64_t frame = 0; frame < frame_count; ++frame) {
      const Rows<T> x = select_rows(block.x, frame), dx = select_rows(block.dx, frame);
      const auto make_writer = [=, zeros = this->zeros_](const auto& row,
                                                         int64_t column) PK_INLINE_LAMBDA {
        T* total = dx(0, row.node) + column;
        const T* start = row.first ? zeros : total;
        return [=](int i, Vec<T> sum) PK_INLINE_LAMBDA { store(total + i, load(start + i) + sum); };
      };
      const auto make_reader = [=, next = block.x.outer_stride](int64_t node,
                                                                int64_t column) PK_INLINE_LAMBDA {
        return [=, input = x(0, node) + column](int i) PK_INLINE_LAMBDA {
          prefetch_line(input + next, i);
          return load(input + i);
        };
      };
      Base::mix(by_sender_.rows(category), {select_rows(u, frame)}, pad_to_lanes<T>(depth_),
                scratch, make_writer, make_edge_dots(scratch, make_reader));
    }
  }

  // Adds to the gradients of E, S and F, and returns that of H = x W_c.
  Rows<T> mix_output_gradient(int64_t category, const Block& block, Scratch& scratch) const {
    const Rows<T> products = load_products(category, block, scratch);
    const Rows<T> grad_products =
        allocate_rows(scratch.sources, block.frames.size(), nodes_, width_);
    const auto senders = by_sender_.rows(category), receivers = by_receiver_.rows(category);
    const Rows<T> scales = select_rows(this->sender_factors_, category);
    const Rows<T> factors = in_.node_weight ? select_rows(this->factors_, category) : Rows<T>{};
    const Rows<T> ds =
        out_.sender_weight ? select_rows(block.sums.sender_weight, category) : Rows<T>{};
    const Rows<T> df = select_rows(block.sums.node_weight, category);

    for (int64_t frame = 0; frame < block.frames.size(); ++frame) {
      const Rows<T> h = select_rows(products, frame), dh = select_rows(grad_products, frame);
      const Rows<T> dy = select_rows(block.dy, frame);
      const auto make_writer = [=, next = products.outer_stride](const auto& row,
                                                                 int64_t column) PK_INLINE_LAMBDA {
        const auto locate = [&](Rows<T> rows) { return rows(0, row.node) + column; };
        T *grad_product = locate(dh), *grad_scale = locate(ds);
        const T *product = locate(h), *scale = locate(scales);
        return [=](int i, Vec<T> sum) PK_INLINE_LAMBDA {
          store(grad_product + i, sum * load(scale + i));
          if (!ds.data) return;
          prefetch_line(product + next, i);
          store(grad_scale + i, load(grad_scale + i) + sum * load(product + i));
        };
      };
      const auto make_reader = [=](int64_t node, int64_t column) PK_INLINE_LAMBDA {
        const T *product = h(0, node) + column, *scale = scales(0, node) + column;
        return [=](int i) PK_INLINE_LAMBDA { return load(product + i) * load(scale + i); };
      };
      if (out_.edge_weight) {
        Base::mix(senders, {dy, factors, receivers}, pitch_, scratch, make_writer,
                  make_edge_dots(scratch, make_reader));
      } else {
        Base::mix(senders, {dy, factors, receivers}, pitch_, scratch, make_writer);
      }
      if (!out_.node_weight) continue;
      Base::mix(receivers, {h, scales, senders}, pitch_, scratch,
                [=](const auto& row, int64_t column) PK_INLINE_LAMBDA {
                  T* total = df(0, row.node) + column;
                  return [=, grad = dy(0, row.node) + column](int i, Vec<T> sum) PK_INLINE_LAMBDA {
                    store(total + i, load(total + i) + sum * load(grad + i));
                  };
                });
    }
    return grad_products;
  }

  // H, if a gradient needs it.
  Rows<T> load_products(int64_t category, const Block& block, Scratch& scratch) const {
    if (!out_.sender_weight && !out_.edge_weight && !out_.node_weight) return {};
    if (products_) {
      return view_or_pad_rows(select_category(products_, category), block.frames, scratch.products);
    }
    const Rows<T> h = allocate_rows(scratch.products, block.frames.size(), nodes_, width_);
    this->multiply_senders(category, block.x, block.frames.size(), {0, width_}, h, scratch);
    return h;
  }

  // dx += dH W_cᵀ
  void add_input_gradient(int64_t category, const Block& block, Rows<T> dh,
                          Scratch& scratch) const {
    this->multiply_nodes(by_sender_.rows(category), block.frames.size(),
                         select(in_.weight, 0, category).transposed(), scratch,
                         [&](int64_t frame, const auto& row) {
                           ProductRow<T> product =
                               this->make_plain_row(dh(frame, row.node), block.dx(frame, row.node));
                           if (!row.first) product.start = product.target;
                           return product;
                         });
  }

  // dW_c += xᵀ dH, as long products of up to kBlockRows rows.
  void add_weight_gradient(int64_t category, const Block& block, Rows<T> dh, T* grad_weight,
                           bool accumulate, Scratch& scratch) const {
    const auto senders = by_sender_.rows(category);
    const int64_t count = block.frames.size() * senders.size();
    const int64_t groups = ceil_div(count, kBlockRows), x_pitch = get_term_pitch<T>(depth_);
    if (count == 0 && !accumulate) std::fill_n(grad_weight, depth_ * pitch_, 0);
    T* x = scratch.gathered.reserve(kBlockRows * x_pitch);
    T* panels = scratch.panels.reserve(ceil_div(width_, kPanel<T>) * kPanelSize<T>);
    const Term<T> term = {x, panels, this->ones_, nullptr, x_pitch, 1};
    for (int64_t group = 0; group < groups; ++group, accumulate = true) {
      const Range rows = partition_range(count, groups, group);
      for (int64_t row = 0; row < rows.size(); ++row) {
        const auto [frame, index] = std::div(rows.begin + row, std::ssize(senders));
        const T *input = block.x(frame, senders[index].node), *dy = dh(frame, senders[index].node);
        for (int64_t i = 0; i < depth_; i += n) store(x + row * x_pitch + i, load(input + i));
        for (int64_t i = 0; i < width_; i += n) {
          store(panels + get_panel_offset<T>(row, i), load(dy + i));
        }
      }
      if (arithmetic_ == Arithmetic::pairs) {
        pair_term(x, x_pitch, panels, rows.size(), depth_, width_);
      }
      multiply_terms<T>({{&term, 1}, rows.size(), nullptr, grad_weight, 0, pitch_, accumulate},
                        depth_, width_, arithmetic_, scratch.panel);
    }
  }

  const Tensor &y_, &products_, &grad_;
  const GraphConvGradients& out_;
  const Order order_;
  const Arithmetic arithmetic_ = choose_arithmetic<T>(grad_.dtype, depth_);
  const int64_t pitch_ = pad_to_lanes<T>(width_);
  const int64_t sender_weight_size_ = out_.sender_weight ? categories_ * nodes_ * pitch_ : 0;
  const int64_t node_weight_size_ = out_.node_weight ? categories_ * nodes_ * pitch_ : 0;
  const int64_t bias_size_ = out_.bias ? make_bias_matrix(out_.bias).rows * pitch_ : 0;
  const int64_t sum_size_ = sender_weight_size_ + node_weight_size_ + bias_size_ +
                            pad_to_lanes<T>(out_.edge_weight ? by_sender_.edge_count : 0);
};

}  // namespace

template <class T>
void run_mixing_backward(int threads, const GraphConvInputs& in, const Tensor& y,
                         const Tensor& products, const Tensor& grad,
                         const GraphConvGradients& out) {
  MixingBackward<T>(in, y, products, grad, out, Order::products_first).run(threads);
}

template <class T>
void compute_edge_gradients(int threads, const GraphConvInputs& in, const Tensor& y,
                            const Tensor& grad, const Tensor& grad_x, const Tensor& grad_edges) {
  const GraphConvGradients out = {.x = grad_x, .edge_weight = grad_edges};
  MixingBackward<T>(in, y, {}, grad, out, Order::messages_first).run(threads);
}

#define PK_INSTANTIATE(T)                                                                         \
  template void run_mixing_backward<T>(int, const GraphConvInputs&, const Tensor&, const Tensor&, \
                                       const Tensor&, const GraphConvGradients&);                 \
  template void compute_edge_gradients<T>(int, const GraphConvInputs&, const Tensor&,             \
                                          const Tensor&, const Tensor&, const Tensor&);
PK_INSTANTIATE(float)
PK_INSTANTIATE(double)

}  // namespace pk::PK_ISA
