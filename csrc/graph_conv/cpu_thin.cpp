// Layers with few outputs, which would leave most lanes of a product's tile idle. Here vectors run
// along the inputs instead, and the work goes edge by edge, a few outputs at a time.
#include "graph_conv/cpu.h"
#include "graph_conv/cpu_product.h"

namespace pk::PK_ISA {
namespace {

// A register tile is this many outputs by this many frames.
constexpr int kOutputs = 4, kFrames = kVectorRegisters / 8;
// Backward, it is this many of a node's messages, each being one output along one edge.
constexpr int kMessages = kVectorRegisters / 4;
constexpr int64_t kBlockBytes = 192 << 10, kMinBlockFrames = 8, kMaxBlockFrames = 64;

template <class T>
class ThinLayer {
 public:
  ThinLayer(const GraphConvInputs& in, const SparseGraph<T>& graph)
      : in_(in), graph_(graph), factors_(load_factors(in.node_weight, width_, factor_buffer_)) {
    for (int64_t category = 0; category < categories_; ++category) {
      read_matrix(select(in.weight, 0, category).transposed(), weights_(category, 0), pitch_);
    }
  }

  void forward(int threads, const Tensor& y) const {
    Buffer<T> bias_buffer;
    const Rows<T> bias = load_bias(in_, bias_buffer);
    const T floor = in_.relu ? 0 : -INFINITY;
    threads = count_threads(threads, 1);
    const int64_t blocks = count_blocks(threads);
    const int64_t node_parts = std::min(nodes_, ceil_div(threads, blocks));
    parallel_for(
        threads, blocks * node_parts, [] { return Scratch{}; },
        [&](int64_t task, Scratch& scratch) {
          const Range frames = partition_range(batch_, blocks, task / node_parts, kFrames);
          const Range nodes = partition_range(nodes_, node_parts, task % node_parts);
          const Rows<T> x = view_or_pad_rows(in_.x, frames, scratch.inputs);
          const Rows<T> out = allocate_rows(scratch.outputs, frames.size(), nodes_, width_);
          for (int64_t first = 0; first < width_; first += kOutputs) {
            dispatch_constant<kOutputs>(width_ - first, [&](auto outputs) {
              for (int64_t frame = 0; frame < frames.size(); frame += kFrames) {
                aggregate<outputs>(x, {frame, std::min(frame + kFrames, frames.size())}, nodes,
                                   first, bias, floor, out);
              }
            });
          }
          if (node_parts == 1) return write_rows(out, y, frames, {0, width_});
          for (int64_t i = 0; i < frames.size(); ++i) {
            write_matrix(out(i, nodes.begin), out.inner_stride,
                         select(y, 0, frames.begin + i).with_rows(nodes));
          }
        });
  }

  // Each thread has a fixed range of the frames, and its own accumulators for the parameters.
  void backward(int threads, const Tensor& y, const Tensor& grad,
                const GraphConvGradients& out) const {
    threads = count_threads(threads, 3);
    const int64_t blocks = count_blocks(threads), parts = std::min<int64_t>(threads, blocks);
    const int64_t weights_size = categories_ * width_ * pitch_;
    const int64_t factors_size = pad_to_lanes<T>(categories_ * nodes_ * width_);
    const int64_t bias_pitch = out.bias.ndim == 2 ? width_ : 0;
    const int64_t bias_size = pad_to_lanes<T>((nodes_ - 1) * bias_pitch + width_);
    const int64_t edges_offset = weights_size + factors_size + bias_size;
    const int64_t size = edges_offset + pad_to_lanes<T>(out.edge_weight ? graph_.edge_count : 0);
    const Buffer<T> sums(parts * size);
    parallel_for(threads, parts, [&](int64_t part) {
      Scratch scratch;
      T *total = &sums[part * size], *grad_weights = scratch.sums.reserve(size);
      T *grad_factors = grad_weights + weights_size, *grad_bias = grad_factors + factors_size;
      std::fill_n(total, size, 0);
      const Range range = partition_range(blocks, parts, part);
      for (int64_t block = range.begin; block < range.end; ++block) {
        const Range frames = partition_range(batch_, blocks, block, kFrames);
        const Rows<T> input = allocate_rows(scratch.outputs, frames.size(), nodes_, width_);
        const Rows<T> dy = allocate_rows(scratch.dy, nodes_, width_, frames.size());
        const Rows<T> dx = allocate_rows(scratch.dx, frames.size(), nodes_, depth_);
        std::fill_n(dx.data, frames.size() * dx.outer_stride, 0);
        std::fill_n(grad_weights, size, 0);
        read_gradient_rows(in_, y, grad, frames, input, scratch.inputs);
        for (int64_t node = 0; node < nodes_; ++node) {
          for (int64_t output = 0; output < width_; ++output) {
            T sum = 0, *row = dy(node, output);
            for (int64_t i = 0; i < frames.size(); ++i) sum += row[i] = input(i, node)[output];
            grad_bias[node * bias_pitch + output] += sum;
          }
        }
        const Pass pass{view_or_pad_rows(in_.x, frames, scratch.inputs),
                        dy,
                        dx,
                        frames.size(),
                        grad_weights,
                        grad_factors,
                        out.edge_weight ? grad_weights + edges_offset : nullptr};
        for (int64_t node = 0; node < nodes_; ++node) backpropagate_node(pass, node);
        if (out.x) write_rows(dx, out.x, frames, {0, depth_});
        add_vectors(total, grad_weights, size);
      }
    });
    for (int64_t part = 1; part < parts; ++part) add_vectors(sums.data(), &sums[part * size], size);
    for (int64_t category = 0; out.weight && category < categories_; ++category) {
      write_matrix(&sums[category * width_ * pitch_], pitch_,
                   select(out.weight, 0, category).transposed());
    }
    if (out.node_weight) {
      write_matrix(&sums[weights_size], 0,
                   make_flat_matrix(out.node_weight, categories_ * nodes_ * width_));
    }
    if (out.bias) {
      write_matrix(&sums[weights_size + factors_size], bias_pitch, make_bias_matrix(out.bias));
    }
    if (out.edge_weight) graph_.write_edge_gradient(in_, &sums[edges_offset], out.edge_weight);
  }

 private:
  static constexpr int n = kLanes<T>;

  struct Scratch {
    Buffer<T> inputs, outputs, dy, dx, sums;
  };
  // One block of the backward pass. dy goes by node and output, with rows of frames. dW is laid
  // out as `weights_`, and dF without padding. The gradient of the edges' values may be null.
  struct Pass {
    Rows<T> x, dy, dx;
    int64_t frames;
    T *grad_weights, *grad_factors, *grad_values;
  };

  struct Message {
    int64_t receiver, category, output, edge;
    T value;
  };

  int count_threads(int threads, int passes) const {
    return choose_thread_count(
        passes * batch_ * graph_.edge_count * (width_ * pitch_ / n + 4.0) / 2, threads);
  }

  int64_t count_blocks(int threads) const {
    const int64_t frames = std::clamp<int64_t>(kBlockBytes / sizeof(T) / (nodes_ * pitch_),
                                               kMinBlockFrames, kMaxBlockFrames);
    return std::min(round_up(ceil_div(batch_, frames), threads), ceil_div(batch_, kFrames));
  }

  // F and the edge's value go into W, so lanes are added up only once for each node.
  template <int Outputs>
  __attribute__((noinline)) void aggregate(Rows<T> x, Range frames, Range nodes, int64_t first,
                                           Rows<T> bias, T floor, Rows<T> out) const {
    const int64_t pitch = pitch_;
    const T* sources[kFrames];
    for (int r = 0; r < kFrames; ++r) sources[r] = x(std::min(frames.begin + r, frames.end - 1), 0);
    for (int64_t node = nodes.begin; node < nodes.end; ++node) {
      Vec<T> sum[kFrames * kOutputs] = {};
      for (const auto& edge : graph_.get_edges(node)) {
        const T *weights = weights_(edge.category, first), *factors = factors_(edge.category, node);
        T scales[Outputs];
        PK_UNROLL_HOST
        for (int o = 0; o < Outputs; ++o) scales[o] = edge.value * factors[first + o];
        const int64_t sender = edge.node * x.inner_stride;
        for (int64_t k = 0; k < pitch; k += n) {
          PK_UNROLL_HOST
          for (int o = 0; o < Outputs; ++o) {
            const Vec<T> weight = scales[o] * load(weights + o * pitch + k);
            PK_UNROLL_HOST
            for (int r = 0; r < kFrames; ++r) {
              sum[r * kOutputs + o] += weight * load(sources[r] + sender + k);
            }
          }
        }
      }
      T totals[kFrames * kOutputs];
      PK_UNROLL_HOST
      for (int i = 0; i < kFrames * kOutputs; i += n) store(totals + i, sum_rows(sum + i));
      for (int r = 0; r < frames.size(); ++r) {
        PK_UNROLL_HOST
        for (int o = 0; o < Outputs; ++o) {
          out(frames.begin + r, node)[first + o] =
              max_value(totals[r * kOutputs + o] + bias(0, node)[first + o], floor);
        }
      }
    }
  }

  // Going by sender, x and its gradient are read once for several edges.
  void backpropagate_node(const Pass& pass, int64_t sender) const {
    Message messages[kMessages];
    int64_t count = 0;
    const auto flush = [&] {
      dispatch_constant<kMessages>(std::exchange(count, 0),
                                   [&](auto size) { differentiate<size>(pass, sender, messages); });
    };
    for (const auto& edge : graph_.get_edges(sender)) {
      for (int64_t output = 0; output < width_; ++output) {
        messages[count++] = {edge.node, edge.category, output, &edge - graph_.get_first_edge(),
                             edge.value};
        if (count == kMessages) flush();
      }
    }
    if (count > 0) flush();
  }

  // With G = dyᵀ x over the frames, a message adds G ⊙ F to dW, and the sum of G ⊙ W to dF.
  template <int Count>
  __attribute__((noinline)) void differentiate(const Pass pass, int64_t sender,
                                               const Message* messages) const {
    const T* dy[Count];
    T scales[Count];
    int64_t rows[Count];
    PK_UNROLL_HOST
    for (int m = 0; m < Count; ++m) {
      const auto [receiver, category, output, edge, value] = messages[m];
      dy[m] = pass.dy(receiver, output);
      scales[m] = value * factors_(category, receiver)[output];
      rows[m] = weights_(category, output) - weights_.data;
    }
    Vec<T> grad_factors[Count] = {};
    for (int64_t k = 0, pitch = pitch_; k < pitch; k += n) {
      const T* weights = weights_.data + k;
      Vec<T> sum[Count] = {}, scaled[Count];
      PK_UNROLL_HOST
      for (int m = 0; m < Count; ++m) scaled[m] = scales[m] * load(weights + rows[m]);
      const T* x = pass.x(0, sender) + k;
      T* dx = pass.dx(0, sender) + k;
      for (int64_t frame = 0; frame < pass.frames; ++frame) {
        Vec<T> back = load(dx);
        PK_UNROLL_HOST
        for (int m = 0; m < Count; ++m) {
          sum[m] += dy[m][frame] * load(x);
          back += dy[m][frame] * scaled[m];
        }
        store(dx, back);
        x += pass.x.outer_stride, dx += pass.dx.outer_stride;
      }
      PK_UNROLL_HOST
      for (int m = 0; m < Count; ++m) {
        T* at = pass.grad_weights + rows[m] + k;
        store(at, load(at) + scales[m] * sum[m]);
        grad_factors[m] += sum[m] * load(weights + rows[m]);
      }
    }
    PK_UNROLL_HOST
    for (int m = 0; m < Count; ++m) {
      const auto [receiver, category, output, edge, value] = messages[m];
      const T total = sum_lanes(grad_factors[m]);
      pass.grad_factors[(category * nodes_ + receiver) * width_ + output] += value * total;
      if (pass.grad_values) pass.grad_values[edge] += factors_(category, receiver)[output] * total;
    }
  }

  const GraphConvInputs& in_;
  const SparseGraph<T>& graph_;
  const int64_t batch_ = in_.x.size[0], nodes_ = in_.x.size[1], depth_ = in_.x.size[2];
  const int64_t categories_ = in_.weight.size[0], width_ = in_.weight.size[2];
  const int64_t pitch_ = pad_to_lanes<T>(depth_);
  Buffer<T> factor_buffer_, weight_buffer_;
  const Rows<T> factors_;
  const Rows<T> weights_ =
      allocate_rows(weight_buffer_, categories_, width_, depth_);  // transposed
};

}  // namespace

// Compares the cost of both algorithms for one frame, in multiply-adds of vectors.
template <class T>
bool is_thin(const GraphConvInputs& in, const SparseGraph<T>& graph, bool forward) {
  const int64_t batch = in.x.size[0], depth = in.weight.size[1], width = in.weight.size[2];
  const double thin = graph.edge_count * width * ceil_div(depth, kLanes<T>) * 2.2 +
                      in.x.size[1] * ceil_div(width, kOutputs) * 24;
  const int rate = get_product_rate(choose_arithmetic<T>(in.weight.dtype, depth));
  const double tiled = graph.row_count * (depth * ceil_div(width, kLanes<T>) / rate + 24.0);
  return depth > 0 && thin * (forward ? round_up(batch, kFrames) : batch) < tiled * batch;
}

template <class T>
void run_thin_forward(int threads, const GraphConvInputs& in, const SparseGraph<T>& graph,
                      const Tensor& y) {
  ThinLayer<T>(in, graph).forward(threads, y);
}

template <class T>
void run_thin_backward(int threads, const GraphConvInputs& in, const SparseGraph<T>& graph,
                       const Tensor& y, const Tensor& grad, const GraphConvGradients& out) {
  ThinLayer<T>(in, graph).backward(threads, y, grad, out);
}

#define PK_INSTANTIATE(T)                                                             \
  template bool is_thin(const GraphConvInputs&, const SparseGraph<T>&, bool);         \
  template void run_thin_forward(int, const GraphConvInputs&, const SparseGraph<T>&,  \
                                 const Tensor&);                                      \
  template void run_thin_backward(int, const GraphConvInputs&, const SparseGraph<T>&, \
                                  const Tensor&, const Tensor&, const GraphConvGradients&);
PK_INSTANTIATE(float)
PK_INSTANTIATE(double)

}  // namespace pk::PK_ISA
