#include "soft_argmax/cpu_heatmaps.h"

namespace pk::PK_ISA {
namespace {

// With nothing to merge, blocks can be small enough for the L1 cache.
constexpr BlockSize kBlockSize = {8 << 10, 8};

template <class T>
struct Column {
  // Of each lane's channel. Its means of x and y exclude what the lane adds to a step's
  // coordinates.
  GradCoefficients<Vec<T>> coefficients;
  Vec<T> fixed;  // the part of the slope that all steps share
};

template <class T>
struct Scratch {
  Buffer<T> values, gradient;
  Buffer<GradCoefficients<T>> channels;
  Buffer<Column<T>> columns;
  int64_t volume = -1;  // that the coefficients belong to
};

template <class T>
void prepare_columns(const VolumeTraversal<T>& traversal, const GradCoefficients<T>* channels,
                     Column<T>* columns) {
  for (int64_t column = 0; column < traversal.columns; ++column) {
    GradCoefficients<Vec<T>>& to = columns[column].coefficients;
    const bool repeats = column > 0 && traversal.channels == 1;
    if (repeats) to = columns[0].coefficients;
    for (int lane = 0; !repeats && lane < kLanes<T>; ++lane) {
      const GradCoefficients<T>& from =
          channels[traversal.get_channel(traversal.get_offset(column) + lane)];
      to.max_logit[lane] = from.max_logit, to.constant[lane] = from.constant,
      to.grad_at_max[lane] = from.grad_at_max;
      for (int axis = 0; axis < 3; ++axis) {
        to.mean[axis][lane] = from.mean[axis];
        to.linear[axis][lane] = from.linear[axis];
        to.quadratic[axis][lane] = from.quadratic[axis];
      }
    }
    for (int axis = 0; axis < 2; ++axis) {
      if (repeats) to.mean[axis] = splat(channels->mean[axis]);
      to.mean[axis] -= traversal.get_lane_coordinates(axis, column);
    }
    columns[column].fixed = to.constant + to.evaluate(2, traversal.get_lane_coordinates(2, column));
  }
}

template <bool kStats, class T>
void differentiate_block(const VolumeTraversal<T>& traversal, const Block<T>& block,
                         const Column<T>* columns, T beta, T* gradient, const char* written_next) {
  using V = Vec<T>;
  const int64_t width = traversal.width, steps = block.steps, vector_bytes = traversal.vector_bytes;
  const char* read_next = block.next_block;
  for (int64_t column = 0; column < traversal.columns; column += kUnroll) {
    const UnrolledVec<int64_t> starts = traversal.get_offsets(column);
    const auto max_logit =
        make_unrolled([&](int i) { return columns[column + i].coefficients.max_logit; });
    for (int64_t step = 0; step < steps; ++step) {
      prefetch_vectors(read_next, vector_bytes);
      prefetch_vectors<true>(written_next, vector_bytes);
      const UnrolledVec<V> shifted = load_step(block.values + step * width, starts) - max_logit;
      const UnrolledVec<V> weight = vector_exp2<T>(shifted * beta);
      const V x = splat(block.x[step]), y = splat(block.y[step]);
      for (int i = 0; i < kUnroll; ++i) {
        const Column<T>& c = columns[column + i];
        const auto evaluate = [&](int axis, V coordinate) PK_INLINE_LAMBDA {
          if constexpr (kStats) return c.coefficients.evaluate(axis, coordinate);
          return c.coefficients.linear[axis] * (coordinate - c.coefficients.mean[axis]);
        };
        V slope = c.fixed + evaluate(0, x) + evaluate(1, y);
        if constexpr (kStats)
          slope = shifted.part[i] == 0 ? slope + c.coefficients.grad_at_max : slope;
        store(gradient + step * width + starts.part[i], weight.part[i] * slope);
      }
    }
  }
}

template <class T>
void backward(int threads, const SoftArgmaxInputs& in, const Tensor& summary, const Tensor& grad,
              const Tensor& grad_logits) {
  if (HeatmapTraversal<T>::is_applicable(in, threads)) {
    return HeatmapTraversal<T>(in).backward(threads, summary, grad, grad_logits);
  }
  // The gradient is dense, so it sets the order, and logits in any other are gathered.
  const VolumeTraversal<T> traversal(in.logits, grad_logits.stride[1] == 1, kBlockSize);
  threads = traversal.count_threads(threads);
  const int64_t parts = traversal.count_parts(threads);
  const bool in_place = grad_logits.dtype == kDType<T> && traversal.width >= kLanes<T>;
  const auto differentiate =
      in.stats ? differentiate_block<true, T> : differentiate_block<false, T>;

  const auto run = [&](int64_t task, Scratch<T>& scratch) {
    const int64_t volume = task / parts;
    if (std::exchange(scratch.volume, volume) != volume) {
      GradCoefficients<T>* channels = scratch.channels.reserve(traversal.channels);
      const int64_t grid = traversal.get_grid(volume), first = traversal.first_channel(volume);
      dispatch_result_layout(in.space, [&](auto layout) {
        for (int64_t c = 0; c < traversal.channels; ++c) {
          channels[c] = {layout, in, grid, first + c, summary, grad};
        }
      });
      prepare_columns(traversal, channels, scratch.columns.reserve(traversal.columns));
    }
    const Range part = traversal.get_part(parts, task % parts);
    traversal.for_each_block(
        volume, part, scratch.values, [&](const Block<T>& block, int64_t first) {
          const int64_t size = block.steps * traversal.width;
          const Matrix target = make_flat_matrix(grad_logits, size)
                                    .shifted((volume * traversal.steps + first) * traversal.width);
          T* out = in_place ? reinterpret_cast<T*>(target.data)
                            : scratch.gradient.reserve(size + kLanes<T>);
          differentiate(traversal, block, scratch.columns.data(), to_base_two<T>(in.beta), out,
                        target.shifted(size).data);
          if (!in_place) write_matrix(out, 0, target);
        });
  };
  const int64_t batches = traversal.count_batches(parts, threads);
  parallel_for(
      threads, batches, [] { return Scratch<T>{}; },
      [&](int64_t step_index, Scratch<T>& scratch) {
        // In reverse order, since the forward pass left the last part in the cache.
        const Range tasks =
            partition_range(traversal.volumes * parts, batches, batches - 1 - step_index);
        for (int64_t task = tasks.begin; task < tasks.end; ++task) run(task, scratch);
      });
}

}  // namespace

void soft_argmax_backward(int threads, const SoftArgmaxInputs& in, const Tensor& summary,
                          const Tensor& grad, const Tensor& grad_logits) {
  dispatch_real(in.logits.dtype,
                [&]<class T>() { backward<T>(threads, in, summary, grad, grad_logits); });
}

}  // namespace pk::PK_ISA
