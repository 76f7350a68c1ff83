#include <memory>

#include "soft_argmax/cpu_heatmaps.h"
#include "soft_argmax/cpu_positions.h"

namespace pk::PK_ISA {
namespace {

// A block and the next must fit in the L2 cache, but each column of each block costs a merge.
constexpr BlockSize kBlockSize = {128 << 10, 16};
// Positions alone need no merges.
constexpr BlockSize kPositionsBlockSize = {32 << 10, 32};

struct VectorExp2 {
  template <class V>
  PK_INLINE V operator()(V x) const {
    return vector_exp2<Element<V>>(x);
  }
};

// The softmax state of each lane of kUnroll columns in a block: first its maximum, then its sums.
template <class T>
PK_INLINE auto compute_column_states(const VolumeTraversal<T>& traversal, const Block<T>& block,
                                     int64_t column, T beta) {
  using V = Vec<T>;
  const int64_t width = traversal.width, steps = block.steps, vector_bytes = traversal.vector_bytes;
  const UnrolledVec<int64_t> starts = traversal.get_offsets(column);
  const auto max_logit =
      reduce_column_max(traversal, block, column, UnrolledVec<V>{} + get_lowest<T>());

  UnrolledVec<V> weights[kBlockSteps], sum_exp{}, x{}, y{}, max_count{};
  const char* next_block = traversal.get_prefetch_address(block, column);
  const T* values = block.values;
  for (int64_t step = 0; step < steps; ++step, values += width) {
    prefetch_vectors(next_block, vector_bytes);
    const UnrolledVec<V> shifted = load_step(values, starts) - max_logit,
                         weight = vector_exp2<T>(shifted * beta);
    sum_exp += weight;
    x += weight * block.x[step];
    y += weight * block.y[step];
    weights[step] = weight;
    max_count = map_vectors([](V count, V gap) { return gap == 0 ? count + 1 : count; }, max_count,
                            shifted);
  }
  const auto divisor = map_vectors([](V sum) { return sum > 0 ? sum : 1; }, sum_exp);
  x /= divisor, y /= divisor;

  UnrolledVec<V> variance_x{}, variance_y{};
  for (int64_t step = 0; step < steps; ++step) {
    const UnrolledVec<V> dx = block.x[step] - x, dy = block.y[step] - y;
    variance_x += weights[step] * dx * dx;
    variance_y += weights[step] * dy * dy;
  }
  variance_x /= divisor, variance_y /= divisor;
  return make_unrolled([&](int i) PK_INLINE_LAMBDA {
    const auto offset = [&](int axis) { return traversal.get_lane_coordinates(axis, column + i); };
    return SoftmaxState<V>{max_logit.part[i],
                           sum_exp.part[i],
                           {x.part[i] + offset(0), y.part[i] + offset(1), offset(2)},
                           {variance_x.part[i], variance_y.part[i], V{}},
                           max_count.part[i]};
  });
}

// Calls `visit(field, its index)`.
template <class Real, class Visit>
PK_INLINE void for_each_field(SoftmaxState<Real>& m, Visit visit) {
  visit(m.max_logit, 0), visit(m.sum_exp, 1), visit(m.max_count, 2);
  PK_UNROLL_HOST
  for (int axis = 0; axis < 3; ++axis) {
    visit(m.mean[axis], 3 + axis), visit(m.variance[axis], 6 + axis);
  }
}
constexpr int kFields = 9;

template <class T>
struct Scratch {
  Buffer<T> values, fields;
  Buffer<SoftmaxState<Vec<T>>> columns;
  Buffer<PositionSums<T, UnrolledVec<Vec<T>>>> positions;
};

// Merges the lanes of each channel, by merging the upper half of a step's voxels into the lower
// half until one is left.
template <bool kStats, class T>
void merge_lanes(const VolumeTraversal<T>& traversal, T beta, Scratch<T>& scratch,
                 SoftmaxState<double>* out) {
  using V = Vec<T>;
  const int64_t pitch = traversal.width + kLanes<T>;
  T* fields = scratch.fields.reserve(kFields * pitch);
  for (int64_t column = 0; column < traversal.columns; ++column) {
    for_each_field(scratch.columns[column], [&](V v, int field) {
      store(fields + field * pitch + traversal.get_offset(column), v);
    });
  }
  for (int64_t voxels = traversal.width / traversal.channels; voxels > 1; voxels -= voxels / 2) {
    const int64_t count = voxels / 2 * traversal.channels,
                  upper = voxels * traversal.channels - count;
    for (int64_t at = 0; at < count; at += kLanes<T>) {
      const auto read = [&](int64_t first) PK_INLINE_LAMBDA {
        SoftmaxState<V> m;
        for_each_field(m, [&](V& v, int field) {
          v = load_first(fields + field * pitch + first, count - at);
        });
        return m;
      };
      SoftmaxState<V> sum = read(at);
      sum.template merge<kStats, VectorExp2>(read(upper + at), splat(beta));
      for_each_field(
          sum, [&](V v, int field) { store_first(fields + field * pitch + at, v, count - at); });
    }
  }
  for (int64_t channel = 0; channel < traversal.channels; ++channel) {
    for_each_field(out[channel],
                   [&](double& v, int field) { v = fields[field * pitch + channel]; });
  }
}

template <class T>
void sum_with_stats(const VolumeTraversal<T>& traversal, int64_t volume, Range part, T beta,
                    Scratch<T>& scratch, SoftmaxState<double>* out) {
  SoftmaxState<Vec<T>>* columns = scratch.columns.reserve(traversal.columns);
  traversal.for_each_block(volume, part, scratch.values, [&](const Block<T>& block, int64_t first) {
    for (int64_t column = 0; column < traversal.columns; column += kUnroll) {
      const auto states = compute_column_states(traversal, block, column, beta);
      for (int i = 0; i < kUnroll; ++i) {
        if (first == part.begin) {
          columns[column + i] = states.part[i];
        } else {
          columns[column + i].template merge<true, VectorExp2>(states.part[i], splat(beta));
        }
      }
    }
  });
  merge_lanes<true>(traversal, beta, scratch, out);
}

template <class T>
void sum_positions(const VolumeTraversal<T>& traversal, int64_t volume, Range part, T beta,
                   Scratch<T>& scratch, SoftmaxState<double>* out) {
  const int64_t groups = traversal.columns / kUnroll;
  auto* sums = scratch.positions.reserve(groups);
  std::uninitialized_value_construct_n(sums, groups);
  traversal.for_each_block(volume, part, scratch.values, [&](const Block<T>& block, int64_t) {
    for (int64_t i = 0; i < groups; ++i) sums[i].add(traversal, block, i * kUnroll, beta);
  });
  SoftmaxState<Vec<T>>* columns = scratch.columns.reserve(traversal.columns);
  for (int64_t column = 0; column < traversal.columns; ++column) {
    columns[column] = sums[column / kUnroll].get_column_state(column % kUnroll);
  }
  merge_lanes<false>(traversal, beta, scratch, out);
}

template <class T>
void sum_pooled(const VolumeTraversal<T>& traversal, int64_t volume, Range part, T beta,
                Scratch<T>& scratch, SoftmaxState<double>* out) {
  // A longer sum in T would round away the small, uniform weights of a background.
  constexpr int kMaxAdditions = 64;
  PositionSums<T, Vec<T>> sums;
  *out = SoftmaxState<double>::empty();
  int64_t additions = 0;
  traversal.for_each_block(volume, part, scratch.values, [&](const Block<T>& block, int64_t) {
    for (int64_t column = 0; column < traversal.columns; column += kUnroll) {
      sums.add(traversal, block, column, beta);
      if (++additions % kMaxAdditions == 0) sums.flush_into(*out, beta);
    }
  });
  sums.flush_into(*out, beta);
}

template <class T>
void forward(int threads, const SoftArgmaxInputs& in, const Tensor& result, const Tensor& summary) {
  if (HeatmapTraversal<T>::is_applicable(in, threads)) {
    return HeatmapTraversal<T>(in).forward(threads, result, summary);
  }
  const bool interleaved = in.logits.stride[1] == 1 && in.logits.size[1] > 1;
  const VolumeTraversal<T> traversal(in.logits, interleaved,
                                     in.stats ? kBlockSize : kPositionsBlockSize);
  threads = traversal.count_threads(threads);
  const int64_t parts = traversal.count_parts(threads), channels = traversal.channels;
  Buffer<SoftmaxState<double>> sums(traversal.volumes * parts * channels);
  const bool pooled = !interleaved && traversal.width >= kLanes<T>;
  const auto sum = in.stats ? sum_with_stats<T> : pooled ? sum_pooled<T> : sum_positions<T>;
  const auto finish = [&](int64_t volume) {
    for (int64_t channel = 0; channel < channels; ++channel) {
      const SoftmaxState<double>* part = &sums[volume * parts * channels + channel];
      SoftmaxState<double> whole = *part;
      for (int64_t i = 1; i < parts; ++i) whole.merge(part[i * channels], in.beta);
      dispatch_result_layout(in.space, [&]<class Layout>(Layout) {
        write_result<T, Layout>(in, traversal.get_grid(volume),
                                traversal.first_channel(volume) + channel, whole, result, summary);
      });
    }
  };
  const int64_t batches = traversal.count_batches(parts, threads);
  parallel_for(
      threads, batches, [] { return Scratch<T>{}; },
      [&](int64_t batch, Scratch<T>& scratch) {
        const Range tasks = partition_range(traversal.volumes * parts, batches, batch);
        for (int64_t task = tasks.begin; task < tasks.end; ++task) {
          sum(traversal, task / parts, traversal.get_part(parts, task % parts),
              to_base_two<T>(in.beta), scratch, &sums[task * channels]);
          if (parts == 1) finish(task);
        }
      });
  for (int64_t volume = 0; parts > 1 && volume < traversal.volumes; ++volume) finish(volume);
}

}  // namespace

void soft_argmax_forward(int threads, const SoftArgmaxInputs& in, const Tensor& result,
                         const Tensor& summary) {
  dispatch_real(in.logits.dtype, [&]<class T>() { forward<T>(threads, in, result, summary); });
}

}  // namespace pk::PK_ISA
