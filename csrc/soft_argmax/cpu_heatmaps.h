// Positions alone, of many small contiguous heatmaps. VolumeTraversal's set-up and merges would
// take as long as their exponentials. Here a heatmap is a flat array, read in chunks of whole rows,
// and each element's coordinates come from two tables that all chunks share.
#pragma once

#include "soft_argmax/cpu.h"

namespace pk::PK_ISA {

template <class T>
class HeatmapTraversal {
  using V = Vec<T>;
  using Layout = ResultLayout<OutputSpace::pixels>;
  static constexpr int n = kLanes<T>, kStep = kUnroll * n;
  // A chunk, the next one and the tables stay in the L1 cache.
  static constexpr int64_t kChunkSize = 1024;
  // Longer sums in T would round away the small, uniform weights of a background.
  static constexpr int64_t kMaxSize = 64 * kChunkSize;
  // One thread takes a whole heatmap, so large ones balance only if there are several per thread.
  static constexpr int64_t kMaxUnbalancedSize = 16 * kChunkSize, kMinHeatmapsPerThread = 4;
  static constexpr int64_t kMinChunksToShareSlopes = 3;

 public:
  static bool is_applicable(const SoftArgmaxInputs& in, int threads) {
    const int64_t *size = in.logits.size, *stride = in.logits.stride;
    const int64_t pixels = size[2] * size[4];
    const bool is_balanced = size[0] * size[1] >= kMinHeatmapsPerThread * threads;
    return in.space == OutputSpace::pixels && !in.stats && stride[4] == 1 && stride[2] == size[4] &&
           size[4] > 1 && size[4] <= kChunkSize && pixels >= kStep &&
           pixels <= (is_balanced ? kMaxSize : kMaxUnbalancedSize);
  }

  explicit HeatmapTraversal(const SoftArgmaxInputs& in)
      : in_(in),
        beta_(to_base_two<T>(in.beta)),
        pixels_(in.logits.size[2] * in.logits.size[4]),
        vector_bytes_(n * get_element_size(in.logits.dtype)) {
    const int64_t height = in.logits.size[2], width = in.logits.size[4];
    // Of nearly equal sizes, so that none is shorter than kStep.
    const int64_t count = ceil_div(height, kChunkSize / width);
    for (int64_t i = 0; i < count; ++i) {
      const Range rows = partition_range(height, count, i);
      chunks_.push_back({{rows.begin * width, rows.end * width}, rows.begin - T(height - 1) / 2});
    }
    max_chunk_size_ = ceil_div(height, count) * width;
    for (int64_t row = 0; row < ceil_div(height, count); ++row) {
      for (int64_t column = 0; column < width; column += n) {
        store(x_ + row * width + column, lane_indices<T>() + (column - T(width - 1) / 2));
        store(y_ + row * width + column, splat(T(row)));
      }
    }
  }

  void forward(int threads, const Tensor& result, const Tensor& summary) const {
    for_each_heatmap(threads, false, [&](int64_t grid, int64_t channel, Scratch& scratch) {
      const SoftmaxState<T> state = reduce(get_heatmap(in_.logits, grid, channel), scratch.values);
      write_result<T, Layout>(in_, grid, channel, state, result, summary);
    });
  }

  void backward(int threads, const Tensor& summary, const Tensor& grad,
                const Tensor& grad_logits) const {
    // In reverse order, since the forward pass left the last heatmaps in the cache.
    for_each_heatmap(threads, true, [&](int64_t grid, int64_t channel, Scratch& scratch) {
      differentiate(get_heatmap(in_.logits, grid, channel),
                    {Layout{}, in_, grid, channel, summary, grad},
                    get_heatmap(grad_logits, grid, channel), scratch);
    });
  }

 private:
  struct Chunk {
    Range elements;
    T top;  // the y of its first row, from the heatmap's centre
  };

  struct Scratch {
    alignas(kCacheLine) T values[kChunkSize + n], gradient[kChunkSize + n], slopes[kChunkSize + n];
  };

  // Calls `run(grid, channel, scratch)`.
  template <class Run>
  void for_each_heatmap(int threads, bool in_reverse, Run run) const {
    const int64_t channels = in_.logits.size[1], count = in_.logits.size[0] * channels;
    threads = choose_thread_count(count * (8.0 * pixels_ / n + 100), threads);
    const int64_t tasks = std::min<int64_t>(count, threads > 1 ? 8 * threads : 1);
    parallel_for(threads, tasks, [&](int64_t task) {
      [[maybe_unused]] const FlushToZero flush;
      Scratch scratch;
      const Range range = partition_range(count, tasks, in_reverse ? tasks - 1 - task : task);
      for (int64_t i = range.begin; i < range.end; ++i) run(i / channels, i % channels, scratch);
    });
  }

  Matrix get_heatmap(const Tensor& tensor, int64_t grid, int64_t channel) const {
    return make_flat_matrix(tensor, pixels_)
        .shifted(grid * tensor.stride[0] + channel * tensor.stride[1]);
  }

  static PK_INLINE const T* read_chunk(const Matrix& chunk, T* scratch) {
    if (chunk.dtype == kDType<T>) return reinterpret_cast<const T*>(chunk.data);
    read_matrix(chunk, scratch, 0);
    return scratch;
  }

  static PK_INLINE UnrolledVec<V> load_vectors(const T* source) {
    return make_unrolled([&](int i) PK_INLINE_LAMBDA { return load(source + i * n); });
  }

  // Calls `visit(offset, repeated)` for steps that cover `count` elements. The last may start with
  // `repeated` elements of the one before it.
  template <class Visit>
  static PK_INLINE void for_each_step(int64_t count, Visit visit) {
    int64_t offset = 0;
    for (; offset + kStep <= count; offset += kStep) visit(offset, 0);
    if (offset < count) visit(count - kStep, offset + kStep - count);
  }

  SoftmaxState<T> reduce(const Matrix& heatmap, T* scratch) const {
    const auto take_max = [](V a, V b) PK_INLINE_LAMBDA { return vector_max(a, b); };
    const T beta = beta_;
    const int64_t vector_bytes = vector_bytes_;
    // Each lane has its own maximum until the end.
    V max_logit = splat(get_lowest<T>()), sum_exp{}, moment_x{}, moment_y{};
    const auto rescale = [&](V new_max) PK_INLINE_LAMBDA {
      const V decay = vector_exp2<T>((max_logit - new_max) * beta);
      sum_exp *= decay, moment_x *= decay, moment_y *= decay;
    };
    for (const Chunk& chunk : chunks_) {
      const Matrix source = heatmap.with_columns(chunk.elements);
      const T* values = read_chunk(source, scratch);
      UnrolledVec<V> maxima = UnrolledVec<V>{} + max_logit;
      for_each_step(source.columns, [&](int64_t offset, int64_t) PK_INLINE_LAMBDA {
        maxima = map_vectors(take_max, load_vectors(values + offset), maxima);
      });
      V new_max = maxima.part[0];
      for (int i = 1; i < kUnroll; ++i) new_max = take_max(maxima.part[i], new_max);
      if (chunk.elements.begin > 0) rescale(new_max);
      max_logit = new_max;

      V sum{};
      UnrolledVec<V> x{}, y{};
      const char* next_chunk = source.shifted(source.columns).data;
      for_each_step(source.columns, [&](int64_t offset, int64_t repeated) PK_INLINE_LAMBDA {
        prefetch_vectors(next_chunk, vector_bytes);
        auto weights = vector_exp2<T>((load_vectors(values + offset) - max_logit) * beta);
        for (int i = 0; repeated > 0 && i < kUnroll; ++i) {
          weights.part[i] = lane_indices<T>() < T(repeated - i * n) ? 0 : weights.part[i];
        }
        sum += sum_vectors(weights);
        x += weights * load_vectors(x_ + offset);
        y += weights * load_vectors(y_ + offset);
      });
      sum_exp += sum, moment_x += sum_vectors(x), moment_y += sum_vectors(y) + sum * chunk.top;
    }
    const V overall_max = reduce_lanes(max_logit, take_max);
    rescale(overall_max);
    const T total = sum_lanes(sum_exp), divisor = total > 0 ? total : 1;
    return {
        overall_max[0], total, {sum_lanes(moment_y) / divisor, 0, sum_lanes(moment_x) / divisor}};
  }

  // A logit's gradient is its weight times a slope, which is linear in x and y.
  void differentiate(const Matrix& heatmap, const GradCoefficients<T> coefficients,
                     const Matrix& grad_heatmap, Scratch& scratch) const {
    const T mean_x = coefficients.mean[2], mean_y = coefficients.mean[0];
    // Negated, so that the tables are subtracted straight from memory, which saves registers.
    const T linear_x = -coefficients.linear[2], linear_y = -coefficients.linear[0];
    const auto compute_slope = [&](int64_t at, T top) PK_INLINE_LAMBDA {
      return (mean_x - load(x_ + at)) * linear_x + (mean_y - top - load(y_ + at)) * linear_y;
    };
    const auto differentiate_chunks = [&](auto get_slope) PK_INLINE_LAMBDA {
      for (const Chunk& chunk : chunks_) {
        differentiate_chunk(heatmap.with_columns(chunk.elements), coefficients.max_logit,
                            grad_heatmap.with_columns(chunk.elements), scratch,
                            [&, top = chunk.top](int64_t at)
                                PK_INLINE_LAMBDA { return get_slope(at, top); });
      }
    };
    if (std::ssize(chunks_) < kMinChunksToShareSlopes) return differentiate_chunks(compute_slope);

    // The chunks' slopes differ by a constant. It is 0 at the mean, where rounding matters most.
    T mean_top = chunks_[0].top;
    for (const Chunk& chunk : chunks_)
      mean_top = chunk.top <= mean_y + T(0.5) ? chunk.top : mean_top;
    for (int64_t at = 0; at < max_chunk_size_; at += n)
      store(scratch.slopes + at, compute_slope(at, mean_top));
    differentiate_chunks([&](int64_t at, T top) PK_INLINE_LAMBDA {
      return load(scratch.slopes + at) + (mean_top - top) * linear_y;
    });
  }

  template <class GetSlope>
  PK_INLINE void differentiate_chunk(const Matrix& source, T max_logit, const Matrix& target,
                                     Scratch& scratch, GetSlope get_slope) const {
    const T beta = beta_;
    const int64_t vector_bytes = vector_bytes_;
    const bool in_place = target.dtype == kDType<T>;
    const T* values = read_chunk(source, scratch.values);
    T* gradient = in_place ? reinterpret_cast<T*>(target.data) : scratch.gradient;
    const char* read_next = source.shifted(source.columns).data;
    const char* written_next = target.shifted(target.columns).data;
    for_each_step(source.columns, [&](int64_t offset, int64_t) PK_INLINE_LAMBDA {
      prefetch_vectors(read_next, vector_bytes);
      prefetch_vectors<true>(written_next, vector_bytes);
      const auto weights = vector_exp2<T>((load_vectors(values + offset) - max_logit) * beta);
      PK_UNROLL_HOST
      for (int i = 0; i < kUnroll; ++i) {
        store(gradient + offset + i * n, weights.part[i] * get_slope(offset + i * n));
      }
    });
    if (!in_place) write_matrix(gradient, 0, target);
  }

  const SoftArgmaxInputs& in_;
  const T beta_;
  const int64_t pixels_, vector_bytes_;
  int64_t max_chunk_size_;
  std::vector<Chunk> chunks_;
  // Of each element of a chunk: x from the heatmap's centre, and y from the chunk's first row.
  alignas(kCacheLine) T x_[kChunkSize + n] = {}, y_[kChunkSize + n] = {};
};

}  // namespace pk::PK_ISA
