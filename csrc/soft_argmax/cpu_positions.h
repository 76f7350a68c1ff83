// Sums for positions alone. They need no true maximum, only a `max_logit` that keeps the weights in
// range. So once it has stopped rising fast, logits are read only once, with the `max_logit` so
// far, and again only if their weights are too large.
#pragma once

#include "soft_argmax/cpu.h"

namespace pk::PK_ISA {

// Lanes is an UnrolledVec, for kUnroll columns. In a volume of one channel it can be one vector,
// into which all columns are pooled under one `max_logit`.
template <class T, class Lanes>
class PositionSums {
  using V = Vec<T>;
  static constexpr bool kPooled = !kIsUnrolled<Lanes>;

 public:
  // Adds a block's part of kUnroll columns.
  __attribute__((noinline)) void add(const VolumeTraversal<T>& traversal, const Block<T>& block,
                                     int64_t column, T beta) {
    Sums more;
    for (bool uses_old_max = max_is_stable_;; uses_old_max = false) {
      if (!uses_old_max)
        update_max(reduce_column_max(traversal, block, column, UnrolledVec<V>{} + max_logit_),
                   beta);
      more = sum_weights(traversal, block, column, beta);
      // A NaN must fail too, or it would hide another channel's overflow.
      if (!uses_old_max || !is_any_set(~(sum_vectors(more.sum_exp) <= kMaxSumExp))) break;
    }
    sum_exp_ += pool(more.sum_exp);
    moment_[0] += more.x, moment_[1] += more.y;
    PK_UNROLL_HOST
    for (int axis = 0; axis < 3; ++axis) {
      const auto offsets =
          make_unrolled([&](int i) { return traversal.get_lane_coordinates(axis, column + i); });
      moment_[axis] += pool(more.sum_exp * offsets);
    }
  }

  SoftmaxState<V> get_column_state(int part) const
    requires(!kPooled)
  {
    SoftmaxState<V> lanes{};
    lanes.max_logit = max_logit_.part[part], lanes.sum_exp = sum_exp_.part[part];
    const V inverse = lanes.sum_exp > 0 ? 1 / lanes.sum_exp : 0;
    for (int axis = 0; axis < 3; ++axis) lanes.mean[axis] = moment_[axis].part[part] * inverse;
    return lanes;
  }

  // Moves what has been added so far into `whole`.
  void flush_into(SoftmaxState<double>& whole, T beta)
    requires kPooled
  {
    SoftmaxState<double> part = {max_logit_[0], sum_lanes(std::exchange(sum_exp_, V{}))};
    for (int axis = 0; axis < 3; ++axis) {
      const double moment = sum_lanes(std::exchange(moment_[axis], V{}));
      part.mean[axis] = part.sum_exp > 0 ? moment / part.sum_exp : 0;
    }
    if (whole.sum_exp == 0) {
      whole = part;
    } else {
      whole.merge<false>(part, beta * std::numbers::ln2);
    }
  }

 private:
  // Larger weights would lose digits in their exponents.
  static constexpr T kMaxSumExp = 1 << 16;
  // After a steeper rise of `max_logit`, the next logits are likely to exceed kMaxSumExp.
  static constexpr T kMinStableDecay = T(1) / (1 << 8);

  // x and y exclude the lanes' offsets.
  struct Sums {
    UnrolledVec<V> sum_exp;
    Lanes x, y;
  };

  static PK_INLINE Lanes pool(const UnrolledVec<V>& vectors) {
    if constexpr (kPooled) {
      return sum_vectors(vectors);
    } else {
      return vectors;
    }
  }

  PK_INLINE void update_max(const UnrolledVec<V>& maxima, T beta) {
    const Lanes before = max_logit_;
    if constexpr (kPooled) {
      for_each_vector([&](V lanes) PK_INLINE_LAMBDA { max_logit_ = vector_max(lanes, max_logit_); },
                      maxima);
      max_logit_ =
          reduce_lanes(max_logit_, [](V a, V b) PK_INLINE_LAMBDA { return vector_max(a, b); });
    } else {
      max_logit_ = maxima;
    }
    const Lanes decay = vector_exp2<T>((before - max_logit_) * beta);
    sum_exp_ *= decay, moment_[0] *= decay, moment_[1] *= decay, moment_[2] *= decay;
    max_is_stable_ = true;
    for_each_vector([&](V lanes) { max_is_stable_ &= !is_any_set(lanes < kMinStableDecay); },
                    decay);
  }

  PK_INLINE Sums sum_weights(const VolumeTraversal<T>& traversal, const Block<T>& block,
                             int64_t column, T beta) const {
    const int64_t width = traversal.width, steps = block.steps,
                  vector_bytes = traversal.vector_bytes;
    const UnrolledVec<int64_t> starts = traversal.get_offsets(column);
    const auto max_logit = make_unrolled([&](int i) {
      if constexpr (kPooled) {
        return traversal.mask_duplicates(column + i) ? T(INFINITY)
                                                     : max_logit_;  // weight 0 for a duplicate
      } else {
        return max_logit_.part[i];
      }
    });
    UnrolledVec<V> sum_exp{};
    Lanes x{}, y{};
    const char* next_block = traversal.get_prefetch_address(block, column);
    const T* values = block.values;
    for (int64_t step = 0; step < steps; ++step, values += width) {
      prefetch_vectors(next_block, vector_bytes);
      const UnrolledVec<V> exponent = (load_step(values, starts) - max_logit) * beta;
      const auto weight = vector_exp2<T>(
          map_vectors([](V v) PK_INLINE_LAMBDA { return cap_exponent(v); }, exponent));
      const Lanes pooled = pool(weight);
      sum_exp += weight, x += pooled * block.x[step], y += pooled * block.y[step];
    }
    return {sum_exp, x, y};
  }

  Lanes max_logit_ = Lanes{} + get_lowest<T>(), sum_exp_{}, moment_[3] = {};
  bool max_is_stable_ = false;
};

}  // namespace pk::PK_ISA
