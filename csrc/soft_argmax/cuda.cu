// soft_argmax in CUDA.
//
// In either layout the logits are matrices with X rows: contiguous, one per volume with Y Z
// columns; channels-last, one per grid with Y Z C columns. A thread walks down a few neighbouring
// columns, so reads are coalesced, and y, z and the channel are computed once, not per voxel.
#include "common/simt.h"
#include "soft_argmax/softmax_state.h"

namespace pk {
namespace {

constexpr int kBlockThreads = 128;

// The partition of the matrices: a block is `width` threads across and the rest down.
struct LaunchLayout {
  int64_t matrices, rows, columns;
  int rows_per_thread, width_log2, span;         // span: the columns of a block
  Divisor spans, interleaved, size_z, channels;  // interleaved: C if channels-last, else 1
  float middle[3];

  LaunchLayout(const GpuCall& call, const Tensor& logits, int pack, int blocks_per_multiprocessor) {
    const int64_t* size = logits.size;
    const bool channels_last = size[1] > 1 && logits.stride[1] == 1;
    interleaved = Divisor(channels_last ? size[1] : 1);
    matrices = size[0] * size[1] / interleaved.value;
    rows = to_checked_int32(size[2]);
    columns = to_checked_int32(size[3] * size[4] * interleaved.value);
    size_z = Divisor(size[4]);
    channels = Divisor(size[1]);
    for (int axis = 0; axis < 3; ++axis) middle[axis] = (size[2 + axis] - 1) / 2.0;

    // Partition the rows too, to get enough short blocks, and to fill blocks when rows are short.
    int width = call.tile ? call.tile : kBlockThreads;
    const auto blocks = [&] { return matrices * ceil_div<int64_t>(columns, width * pack); };
    while (!call.tile && width > kWarp && rows * width >= 32 * kBlockThreads &&
           blocks() < blocks_per_multiprocessor * count_multiprocessors(call)) {
      width /= 2;
    }
    while (width > 1 && width / 2 * pack >= columns) width /= 2;
    for (width_log2 = 0; 1 << width_log2 < width;) ++width_log2;
    rows_per_thread = ceil_div<int64_t>(rows, kBlockThreads / width);
    span = width * pack;
    spans = Divisor(ceil_div<int64_t>(columns, span));
  }

  int64_t blocks() const { return matrices * spans.value; }

  // A thread's rows and first column. It has no rows if its columns are past the end.
  struct ThreadRange {
    uint32_t matrix, column;
    int row, end_row;
    int64_t offset;
  };

  PK_DEVICE ThreadRange get_thread_range(int pack) const {
    ThreadRange at;
    at.matrix = block_index();
    at.column =
        spans.split_index(at.matrix) * span + (thread_index() & ((1 << width_log2) - 1)) * pack;
    at.row = (thread_index() >> width_log2) * rows_per_thread;
    at.end_row = at.column < columns ? min_value<int64_t>(at.row + rows_per_thread, rows) : 0;
    at.offset = (at.matrix * rows + at.row) * columns + at.column;
    return at;
  }

  // Sets a column's y and z, and returns its channel among the interleaved ones.
  template <class Real>
  PK_DEVICE uint32_t locate(uint32_t column, Real& y, Real& z) const {
    const uint32_t channel = interleaved.split_index(column);
    z = Real(size_z.split_index(column)) - middle[2];
    y = Real(column) - middle[1];
    return channel;
  }
};

// Merges parts[i + k unit] into parts[i] for all k, as a tree, and so in a fixed order.
template <bool kStats, int kThreads, class Real>
PK_DEVICE void reduce_states(SoftmaxState<Real>* parts, int count, int64_t unit, Real beta) {
  if (unit >= count) return;
  int gap = unit;
  while (2 * gap < count) gap *= 2;
  for (; gap >= unit; count = gap, gap /= 2) {
    for (int i = thread_index(); i + gap < count; i += kThreads) {
      SoftmaxState<Real> merged = parts[i];
      merged.template merge<kStats>(parts[i + gap], beta);
      parts[i] = merged;
    }
    sync_block();
  }
}

// Merges what the first `count` threads hold into parts[0], mostly in registers.
template <bool kStats, int kThreads, class Real>
PK_DEVICE void reduce_threads(SoftmaxState<Real> local, SoftmaxState<Real>* parts, int count,
                              Real beta) {
  for (int mask = 1; mask < min_value(count, kWarp); mask *= 2) {
    SoftmaxState<Real> other = local;
    other.max_logit = shuffle_xor(local.max_logit, mask);
    other.sum_exp = shuffle_xor(local.sum_exp, mask);
    if constexpr (kStats) other.max_count = shuffle_xor(local.max_count, mask);
    PK_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      other.mean[axis] = shuffle_xor(local.mean[axis], mask);
      if constexpr (kStats) other.variance[axis] = shuffle_xor(local.variance[axis], mask);
    }
    local.template merge<kStats>(other, beta);
  }
  if (lane_index() == 0) parts[warp_index()] = local;
  sync_block();
  reduce_states<kStats, kThreads>(parts, ceil_div(count, kWarp), 1, beta);
}

// Rows read before the first is used: 128 bytes a thread in flight.
template <class T>
constexpr int kRowsPerLoad = 32 / sizeof(T);

template <class T, int kPack>
PK_DEVICE void read_rows(Pack<T, kPack> (&rows)[kRowsPerLoad<T>], const T* first, int64_t pitch,
                         int count) {
  if (count >= kRowsPerLoad<T>) {
    PK_UNROLL
    for (int row = 0; row < kRowsPerLoad<T>; ++row, first += pitch) {
      rows[row] = *reinterpret_cast<const Pack<T, kPack>*>(first);
    }
    return;
  }
  PK_UNROLL
  for (int row = 0; row < kRowsPerLoad<T>; ++row, first += pitch) {
    PK_UNROLL
    for (int i = 0; i < kPack; ++i) rows[row].lane[i] = T(-INFINITY);
    if (row < count) rows[row] = *reinterpret_cast<const Pack<T, kPack>*>(first);
  }
}

// Each block writes the softmax states of its span, one per channel in it, in column order.
template <class T, int kPack, bool kStats>
struct SoftArgmaxReduceSpans {
  using Real = RealOf<T>;
  static constexpr int kThreads = kBlockThreads, kMinBlocks = kStats || sizeof(T) == 8 ? 3 : 5;
  static constexpr int kRows = kRowsPerLoad<T>;
  struct Shared {
    SoftmaxState<Real> parts[kThreads * kPack];
  };

  LaunchLayout layout;
  const T* logits;
  ScalarArgument beta_argument;
  SoftmaxState<Real>* partial;
  int slots;

  PK_DEVICE SoftmaxState<Real> summarize(const Pack<T, kPack> (&rows)[kRows], int lane, Real x,
                                         Real beta) const {
    SoftmaxState<Real> part = SoftmaxState<Real>::empty();
    PK_UNROLL
    for (int row = 0; row < kRows; ++row)
      part.max_logit = fmax(part.max_logit, Real(rows[row].lane[lane]));
    Real weights[kRows], mean = 0;
    PK_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Real shifted = Real(rows[row].lane[lane]) - part.max_logit;
      weights[row] = ScalarExp::exp_product(beta, shifted);
      part.sum_exp += weights[row];
      mean += weights[row] * row;
      if constexpr (kStats) part.max_count += shifted == 0;
    }
    const Real inverse = part.sum_exp > 0 ? 1 / part.sum_exp : 0;
    mean *= inverse;
    part.mean[0] = x + mean;
    if constexpr (kStats) {
      PK_UNROLL
      for (int row = 0; row < kRows; ++row) {
        part.variance[0] += weights[row] * (row - mean) * (row - mean);
      }
      part.variance[0] *= inverse;
    }
    return part;
  }

  PK_DEVICE void operator()(Shared& shared) const {
    const LaunchLayout::ThreadRange at = layout.get_thread_range(kPack);
    const Real beta = beta_argument;
    SoftmaxState<Real> columns[kPack];
    PK_UNROLL
    for (int i = 0; i < kPack; ++i) columns[i] = SoftmaxState<Real>::empty();
    const T* source = logits + at.offset;
    for (int row = at.row; row < at.end_row; row += kRows, source += kRows * layout.columns) {
      Pack<T, kPack> rows[kRows];
      read_rows(rows, source, layout.columns, at.end_row - row);
      PK_UNROLL
      for (int i = 0; i < kPack; ++i) {
        columns[i].template merge<kStats>(summarize(rows, i, Real(row) - layout.middle[0], beta),
                                          beta);
      }
    }
    PK_UNROLL
    for (int i = 0; i < kPack; ++i) {
      layout.locate(at.column + i, columns[i].mean[1], columns[i].mean[2]);
      columns[i].variance[1] = columns[i].variance[2] = 0;
    }
    if (layout.interleaved.value == 1) {
      PK_UNROLL
      for (int i = 1; i < kPack; ++i) columns[0].template merge<kStats>(columns[i], beta);
      reduce_threads<kStats, kThreads>(columns[0], shared.parts, kThreads, beta);
    } else {
      PK_UNROLL
      for (int i = 0; i < kPack; ++i) shared.parts[thread_index() * kPack + i] = columns[i];
      sync_block();
      reduce_states<kStats, kThreads>(shared.parts, kThreads * kPack, layout.span, beta);
      reduce_states<kStats, kThreads>(shared.parts, layout.span, layout.interleaved.value, beta);
    }
    for (int slot = thread_index(); slot < slots; slot += kThreads) {
      partial[int64_t{block_index()} * slots + slot] = shared.parts[slot];
    }
  }
};

// One block per volume.
template <class Real, bool kStats, class Result>
struct SoftArgmaxMergeSpans {
  static constexpr int kThreads = 128, kMinBlocks = 1;
  struct Shared {
    SoftmaxState<Real> parts[kThreads / kWarp];
  };

  LaunchLayout layout;
  SoftArgmaxInputs in;
  const SoftmaxState<Real>* partial;
  int slots;
  Tensor result, summary;

  PK_DEVICE void operator()(Shared& shared) const {
    uint32_t matrix = block_index();
    const uint32_t target_channel = layout.interleaved.split_index(matrix),
                   spans = layout.spans.value;
    const Real beta = in.beta;
    SoftmaxState<Real> merged = SoftmaxState<Real>::empty();
    for (uint32_t span = thread_index(); span < spans; span += kThreads) {
      uint32_t column = span * layout.span;
      const uint32_t first = layout.interleaved.split_index(column);
      const int slot =
          target_channel - first + (target_channel < first ? layout.interleaved.value : 0);
      if (slot >= slots) continue;
      merged.template merge<kStats>(partial[(int64_t{matrix} * spans + span) * slots + slot], beta);
    }
    reduce_threads<kStats, kThreads>(merged, shared.parts, min_value<uint32_t>(spans, kThreads),
                                     beta);
    if (thread_index() == 0) {
      uint32_t grid = block_index();
      const uint32_t channel = layout.channels.split_index(grid);
      write_result<Real, Result>(in, grid, channel, shared.parts[0], result, summary);
    }
  }
};

// One thread per volume.
template <class Real, class Result>
struct SoftArgmaxGradCoefficients {
  static constexpr int kThreads = 64, kMinBlocks = 1;
  struct Shared {};

  LaunchLayout layout;
  SoftArgmaxInputs in;
  Tensor summary, grad;
  GradCoefficients<Real>* coefficients;

  PK_DEVICE void operator()(Shared&) const {
    const uint32_t volume = block_index() * kThreads + thread_index();
    uint32_t grid = volume;
    const uint32_t channel = layout.channels.split_index(grid);
    if (grid < in.logits.size[0])
      coefficients[volume] = GradCoefficients<Real>(Result{}, in, grid, channel, summary, grad);
  }
};

template <class T, int kPack>
struct SoftArgmaxBackward {
  using Real = RealOf<T>;
  static constexpr int kThreads = kBlockThreads, kMinBlocks = sizeof(T) == 8 ? 2 : 4;
  static constexpr int kRows = kRowsPerLoad<T>;
  struct Shared {};

  LaunchLayout layout;
  const T* logits;
  ScalarArgument beta_argument;
  const GradCoefficients<Real>* coefficients;
  T* grad_logits;

  PK_DEVICE void operator()(Shared&) const {
    const LaunchLayout::ThreadRange at = layout.get_thread_range(kPack);
    const Real beta = beta_argument;
    if (at.row >= at.end_row) return;
    GradCoefficients<Real> columns[kPack];
    PK_UNROLL
    for (int i = 0; i < kPack; ++i) {
      Real y, z;
      columns[i] =
          coefficients[at.matrix * layout.interleaved.value + layout.locate(at.column + i, y, z)];
      columns[i].constant += columns[i].evaluate(1, y) + columns[i].evaluate(2, z);
    }
    const T* source = logits + at.offset;
    T* target = grad_logits + at.offset;
    for (int first = at.row; first < at.end_row; first += kRows, source += kRows * layout.columns) {
      Pack<T, kPack> rows[kRows];
      read_rows(rows, source, layout.columns, at.end_row - first);
      const Real x = Real(first) - layout.middle[0];
      PK_UNROLL
      for (int row = 0; row < kRows; ++row, target += layout.columns) {
        Pack<T, kPack> gradient;
        PK_UNROLL
        for (int i = 0; i < kPack; ++i) {
          const GradCoefficients<Real>& column = columns[i];
          const Real shifted = Real(rows[row].lane[i]) - column.max_logit;
          const Real slope = column.constant + column.evaluate(0, x + row);
          gradient.lane[i] = T(ScalarExp::exp_product(beta, shifted) * slope +
                               (shifted == 0 ? column.grad_at_max : 0));
        }
        if (first + row < at.end_row) *reinterpret_cast<Pack<T, kPack>*>(target) = gradient;
      }
    }
  }
};

// Calls body.template operator()<T, kPack>(sweep), with packs of 4 where every row is aligned.
template <class Body>
void dispatch_layout(const GpuCall& call, const Tensor& logits, int blocks_per_multiprocessor,
                     Body&& body) {
  dispatch_float(logits.dtype, [&]<class T>() {
    const LaunchLayout packed(call, logits, 4, blocks_per_multiprocessor);
    const auto address = reinterpret_cast<uintptr_t>(logits.pointer);
    if (packed.columns % 4 == 0 && address % alignof(Pack<T, 4>) == 0) {
      body.template operator()<T, 4>(packed);
    } else {
      body.template operator()<T, 1>(LaunchLayout(call, logits, 1, blocks_per_multiprocessor));
    }
  });
}

}  // namespace

void soft_argmax_forward(const GpuCall& call, const SoftArgmaxInputs& in, const Tensor& result,
                         const Tensor& summary) {
  dispatch_layout(call, in.logits, 12, [&]<class T, int kPack>(const LaunchLayout& layout) {
    using Real = RealOf<T>;
    const int slots = min_value<int64_t>(layout.span, layout.interleaved.value);
    auto* partial = static_cast<SoftmaxState<Real>*>(
        call.allocate(layout.blocks() * slots * sizeof(SoftmaxState<Real>)));
    const auto summarize = [&]<bool kStats>() {
      launch(call, layout.blocks(),
             SoftArgmaxReduceSpans<T, kPack, kStats>{layout, in.logits.data<T>(), in.beta, partial,
                                                     slots});
      dispatch_result_layout(in.space, [&]<class Result>(Result) {
        launch(call, in.logits.size[0] * in.logits.size[1],
               SoftArgmaxMergeSpans<Real, kStats, Result>{layout, in, partial, slots, result,
                                                          summary});
      });
    };
    in.stats ? summarize.template operator()<true>() : summarize.template operator()<false>();
  });
}

void soft_argmax_backward(const GpuCall& call, const SoftArgmaxInputs& in, const Tensor& summary,
                          const Tensor& grad, const Tensor& grad_logits) {
  dispatch_layout(call, in.logits, 32, [&]<class T, int kPack>(const LaunchLayout& layout) {
    using Real = RealOf<T>;
    const int64_t volumes = in.logits.size[0] * in.logits.size[1];
    auto* coefficients = static_cast<GradCoefficients<Real>*>(
        call.allocate(volumes * sizeof(GradCoefficients<Real>)));
    dispatch_result_layout(in.space, [&]<class Result>(Result) {
      using Kernel = SoftArgmaxGradCoefficients<Real, Result>;
      launch(call, ceil_div<int64_t>(volumes, Kernel::kThreads),
             Kernel{layout, in, summary, grad, coefficients});
    });
    launch(call, layout.blocks(),
           SoftArgmaxBackward<T, kPack>{layout, in.logits.data<T>(), in.beta, coefficients,
                                        grad_logits.data<T>()});
  });
}

}  // namespace pk
