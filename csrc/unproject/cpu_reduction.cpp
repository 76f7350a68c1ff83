#include "unproject/cpu_reduction.h"

#include "common/cpu_unrolled.h"

namespace pk::PK_ISA {
namespace {

// Vectors whose reductions are interleaved, to hide their latency.
constexpr int kGroupSize = 4;

// e^x for x ≤ 0.
struct VectorExp {
  template <class V>
  PK_INLINE V operator()(V x) const {
    return vector_exp2<Element<V>>(x * std::numbers::log2e_v<Element<V>>);
  }
};

// Arrays of `size` elements, one for each of at least one view.
template <class T>
struct ViewArrays {
  T *samples, *weights;  // null weights are all 1
  int64_t size, view_count;
};

// A group of vectors in every view. Without kWeighted, the formulas' tests of the weight fold away.
template <Reduce kReduce, bool kWeighted, class T>
struct Group {
  using V = Vec<T>;
  using Reduction = ViewReduction<kReduce, V, VectorExp>;

  const ViewArrays<T> arrays;
  const int64_t first;

  // Calls `visit(i, sample, weight, view, offset in the arrays)`.
  template <class Visit>
  PK_INLINE void for_each_sample(Visit visit) const {
    V view{};
    int64_t at = first, left = arrays.view_count;
    do {
      PK_UNROLL_HOST
      for (int i = 0; i < kGroupSize; ++i) {
        const int64_t offset = at + i * kLanes<T>;
        const V weight = kWeighted ? load(arrays.weights + offset) : splat<T>(1);
        visit(i, load(arrays.samples + offset), weight, view, offset);
      }
      at += arrays.size, view += 1;
    } while (--left > 0);
  }

  PK_INLINE std::array<Reduction, kGroupSize> reduce() const {
    std::array<Reduction, kGroupSize> states;
    if constexpr (kReduce == Reduce::softmax) {
      // The online softmax would make each view wait for the last one's exponential.
      PK_UNROLL_HOST
      for (Reduction& state : states) state.max_sample = splat<T>(-INFINITY);
      for_each_sample([&](int i, V sample, V weight, V, int64_t) PK_INLINE_LAMBDA {
        V& max_sample = states[i].max_sample;
        max_sample = weight != 0 ? vector_max(sample, max_sample) : max_sample;
      });
      for_each_sample([&](int i, V sample, V weight, V, int64_t) PK_INLINE_LAMBDA {
        Reduction& state = states[i];
        const V exponential = VectorExp{}(sample - state.max_sample);
        state.total += weight != 0 ? exponential * sample : 0;
        state.weight_sum += weight != 0 ? exponential : 0;
      });
    } else if constexpr (kReduce == Reduce::variance && !kWeighted) {
      // Two passes need no division for each view.
      const T count = arrays.view_count, inverse = 1 / count;
      for_each_sample([&](int i, V sample, V, V, int64_t)
                          PK_INLINE_LAMBDA { states[i].mean += sample; });
      PK_UNROLL_HOST
      for (Reduction& state : states) state.mean *= inverse, state.weight_sum = splat(count);
      for_each_sample([&](int i, V sample, V, V, int64_t) PK_INLINE_LAMBDA {
        states[i].variance += (sample - states[i].mean) * (sample - states[i].mean);
      });
      PK_UNROLL_HOST
      for (Reduction& state : states) state.variance *= inverse;
    } else {
      for_each_sample([&](int i, V sample, V weight, V view, int64_t)
                          PK_INLINE_LAMBDA { states[i].add(sample, weight, view); });
    }
    return states;
  }
};

// Calls `visit(group)` for all groups of the arrays. Unweighted means and sums are linear tasks, so
// they have no code of their own here.
template <class T, class Visit>
PK_INLINE void for_each_group(Reduce reduce, const ViewArrays<T> arrays, Visit visit) {
  dispatch_reduce<true>(reduce, [&]<Reduce kReduce>() {
    const auto run = [&]<bool kWeighted>() __attribute__((noinline)) {
      const ViewArrays<T> local = arrays;
      for (int64_t first = 0; first < local.size; first += kGroupSize * kLanes<T>) {
        visit(Group<kReduce, kWeighted, T>{local, first});
      }
    };
    if constexpr (kReduce != Reduce::mean && kReduce != Reduce::sum) {
      if (!arrays.weights) return run.template operator()<false>();
    }
    run.template operator()<true>();
  });
}

}  // namespace

// The arrays' padding is reduced too, and must not be subnormal, which is slow.
template <class T>
BatchReducer<T>::BatchReducer(const UnprojectTask<T>& task, bool linear)
    : task_(task),
      voxel_count_(choose_batch_runs(task.group) * kLanes<T>),
      view_stride_(round_up(voxel_count_ * task.group.count_values(), kGroupSize * kLanes<T>)),
      slot_count_(task.group.count_vectors() + task.group.tail_channels.size()),
      results_(Buffer<T>::make_zeros(view_stride_)),
      samples_(Buffer<T>::make_zeros(linear ? 0 : task.views * view_stride_)),
      weights_(Buffer<T>::make_zeros(linear ? 0 : task.views * view_stride_)),
      weight_sums_(Buffer<Vec<T>>::make_zeros(linear ? 0 : task.views * slot_count_)) {}

// Calls `copy(address in the tile, address in results_, run, voxel or -1 for a tail channel)`.
template <class T>
template <class Copy>
PK_INLINE void BatchReducer<T>::for_each_vector(const Batch<T>& batch, VoxelValues<T> tile,
                                                Copy copy) const {
  constexpr int n = kLanes<T>;
  const VoxelValues<T> results = get_values(results_);
  const int64_t tail_count = task_.group.tail_channels.size();
  for (int run = 0; run < batch.run_count; ++run) {
    const int64_t offset = batch.offsets[run];
    T *in_tile = tile.get_cell(offset), *in_batch = results.get_cell(run * n);
    for (int64_t c = 0; c < tile.cell_size; c += n) {
      PK_UNROLL_HOST
      for (int voxel = 0; voxel < n; ++voxel) {
        const int64_t at = voxel * tile.cell_size + c;
        copy(in_tile + at, in_batch + at, run, voxel);
      }
    }
    for (int64_t s = 0; s < tail_count; ++s) {
      copy(tile.get_tail(s, offset), results.get_tail(s, run * n), run, -1);
    }
  }
}

// Returns null if the weights make no difference.
template <class T>
T* BatchReducer<T>::expand_weights(const Batch<T>& batch) {
  constexpr int n = kLanes<T>;
  const Reduce reduce = task_.reduce;
  const bool is_uniform = reduce == Reduce::variance ? !task_.in.view_weights
                          : reduce == Reduce::max || reduce == Reduce::softmax
                              ? task_.has_shared_weights
                              : false;
  if (is_uniform && batch.is_complete) return nullptr;
  VoxelValues<T> weights = get_values(weights_);
  const int64_t cell_size = weights.cell_size, value_count = task_.group.count_values();
  for (size_t index = 0; index < batch.views.size(); ++index, weights.data += view_stride_) {
    const T* channels = &task_.channel_weights[batch.views[index] * value_count];
    for (int run = 0; run < batch.run_count; ++run) {
      const Mask<Vec<T>>& takes_part = batch.get_taps(run)[index].takes_part;
      T* cells = weights.get_cell(run * n);
      for (int64_t c = 0; c < cell_size; c += n) {
        const Vec<T> weight = load(channels + c);
        PK_UNROLL_HOST
        for (int voxel = 0; voxel < n; ++voxel) {
          store(cells + voxel * cell_size + c,
                vector_select(Mask<Vec<T>>{} + takes_part[voxel], weight, Vec<T>{}));
        }
      }
      for (int64_t c = cell_size; c < value_count; ++c) {
        store(weights.get_tail(c - cell_size, run * n),
              vector_select(takes_part, splat(channels[c]), Vec<T>{}));
      }
    }
  }
  return weights_.data();
}

template <class T>
void BatchReducer<T>::reduce(const Batch<T>& batch, VoxelValues<T> tile) {
  T* const results = results_.data();
  if (batch.views.empty()) {
    std::fill_n(results, view_stride_, 0);
  } else {
    const ViewArrays<T> arrays{samples_.data(), expand_weights(batch), view_stride_,
                               int64_t(batch.views.size())};
    for_each_group(task_.reduce, arrays, [results](const auto& group) PK_INLINE_LAMBDA {
      const auto states = group.reduce();
      PK_UNROLL_HOST
      for (int i = 0; i < kGroupSize; ++i) {
        store(results + group.first + i * kLanes<T>, states[i].result());
      }
    });
  }
  for_each_vector(batch, tile, [](T* in_tile, const T* in_batch, int, int) PK_INLINE_LAMBDA {
    store(in_tile, load(in_batch));
  });
}

template <class T>
VoxelValues<T> BatchReducer<T>::backpropagate(const Batch<T>& batch, VoxelValues<T> tile,
                                              bool needs_weights) {
  using V = Vec<T>;
  for_each_vector(batch, tile, [](const T* in_tile, T* in_batch, int, int) PK_INLINE_LAMBDA {
    store(in_batch, load(in_tile));
  });
  const T* const results = results_.data();
  const ViewArrays<T> arrays{samples_.data(), expand_weights(batch), view_stride_,
                             int64_t(batch.views.size())};
  // The gradients replace the samples and the weights.
  const auto replace = [=]<Reduce kReduce, bool kWeighted>(
                           const Group<kReduce, kWeighted, T>& group) PK_INLINE_LAMBDA {
    const auto states = group.reduce();
    V grads[kGroupSize];
    PK_UNROLL_HOST
    for (int i = 0; i < kGroupSize; ++i) grads[i] = load(results + group.first + i * kLanes<T>);
    group.for_each_sample([&](int i, V sample, V weight, V view, int64_t offset) PK_INLINE_LAMBDA {
      store(group.arrays.samples + offset,
            states[i].compute_sample_gradient(grads[i], sample, weight, view));
      if constexpr (kWeighted && kReduce != Reduce::max && kReduce != Reduce::softmax) {
        if (needs_weights) {
          store(group.arrays.weights + offset,
                states[i].compute_weight_gradient(grads[i], sample, weight));
        }
      }
    });
  };
  for_each_group(task_.reduce, arrays, replace);
  if (needs_weights) add_weight_gradient(batch);
  return get_samples();
}

template <class T>
VoxelValues<T> BatchReducer<T>::scale_gradient(const Batch<T>& batch, VoxelValues<T> tile) {
  const Vec<T>* const scales = batch.scales;
  for_each_vector(
      batch, tile, [=](const T* in_tile, T* in_batch, int run, int voxel) PK_INLINE_LAMBDA {
        store(in_batch, load(in_tile) * (voxel < 0 ? scales[run] : splat<T>(scales[run][voxel])));
      });
  return get_values(results_);
}

template <class T>
void BatchReducer<T>::add_weight_gradient(const Batch<T>& batch) {
  constexpr int n = kLanes<T>;
  VoxelValues<T> grads = get_values(weights_);
  const int64_t vectors = task_.group.count_vectors(), voxel_count = batch.run_count * n;
  for (const int64_t view : batch.views) {
    for (int64_t slot = 0; slot < slot_count_; ++slot) {
      const bool is_tail = slot >= vectors;
      const T* source = is_tail ? grads.get_tail(slot - vectors, 0) : grads.data + slot * n;
      const int64_t count = is_tail ? batch.run_count : voxel_count;
      const int64_t stride = is_tail ? n : grads.cell_size;
      Vec<T> sum{};
      for (int64_t i = 0; i < count; ++i) sum += load(source + i * stride);
      weight_sums_[view * slot_count_ + slot] += sum;
    }
    grads.data += view_stride_;
  }
}

template <class T>
void BatchReducer<T>::flush_weight_gradient(Range views, double* totals) {
  const int64_t vectors = task_.group.count_vectors();
  for (int64_t view = views.begin; view < views.end; ++view) {
    const Vec<T>* sums = &weight_sums_[view * slot_count_];
    double* total = totals + view * task_.group.count_values();
    for (int64_t c = 0; c < vectors * kLanes<T>; ++c)
      *total++ += sums[c / kLanes<T>][c % kLanes<T>];
    for (int64_t slot = vectors; slot < slot_count_; ++slot) *total++ += sum_lanes(sums[slot]);
  }
  std::fill_n(weight_sums_.data(), task_.views * slot_count_, Vec<T>{});
}

template class BatchReducer<float>;
template class BatchReducer<double>;

}  // namespace pk::PK_ISA
