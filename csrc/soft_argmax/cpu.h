// The traversal of a volume, in either layout and at any size, with few idle lanes.
//
// The volume is a matrix. A row, or step, is a few whole lines along z, with the channels if they
// are interleaved. Down a column, the channel and z are fixed, and x and y are those of the step
// plus a constant. So each lane can keep its own sums, which are merged at the end.
#pragma once

#include <limits>
#include <vector>

#include "common/cpu_kernels.h"
#include "common/cpu_matrix.h"
#include "common/cpu_unrolled.h"

namespace pk::PK_ISA {

constexpr int64_t kBlockSteps = 128;  // at most

struct BlockSize {
  int64_t bytes, min_steps;
};

// Steps that stay in the cache while they are worked on.
template <class T>
struct Block {
  const T* values;
  int64_t steps;
  T x[kBlockSteps], y[kBlockSteps];  // of each step's first line, from the volume's centre
  const char* next_block;            // the next block, to prefetch
};

template <class T>
class VolumeTraversal {
 public:
  static constexpr int n = kLanes<T>;

  VolumeTraversal(const Tensor& logits, bool interleaved, BlockSize block)
      : channels(interleaved ? logits.size[1] : 1),
        volumes(logits.size[0] * logits.size[1] / channels),
        width(choose_step_lines(logits, channels) * logits.size[4] * channels),
        columns(round_up(ceil_div(width, n), kUnroll)),
        steps(logits.size[2] * logits.size[3] * logits.size[4] * channels / width),
        vector_bytes(n * get_element_size(logits.dtype)),
        logits_(logits),
        line_size_(logits.size[4] * channels),
        step_lines_(width / line_size_),
        block_steps_(choose_block_steps(block)),
        channel_(width + n),
        offsets_(3 * (width + n)) {
    int64_t element = 0;
    for (int64_t line = 0; line < step_lines_; ++line) {
      const T x = line / logits.size[3], y = line % logits.size[3];
      for (int64_t k = 0; k < logits.size[4]; ++k) {
        for (int64_t channel = 0; channel < channels; ++channel, ++element) {
          channel_[element] = channel;
          offsets_[element] = x;
          offsets_[width + n + element] = y;
          offsets_[2 * (width + n) + element] = k - T(logits.size[4] - 1) / 2;
        }
      }
    }
  }

  // Where a column of vectors starts. The column count is a multiple of kUnroll, so the last few
  // may overlap their neighbours or repeat them.
  int64_t get_offset(int64_t column) const {
    return std::max<int64_t>(0, std::min(column * n, width - n));
  }
  UnrolledVec<int64_t> get_offsets(int64_t column) const {
    return make_unrolled([&](int i) { return get_offset(column + i); });
  }
  // Which of a column's lanes an earlier column has too.
  Mask<Vec<T>> mask_duplicates(int64_t column) const {
    return lane_indices<T>() < T(column * n - get_offset(column));
  }
  // What each lane adds to its step's coordinate. For z that is all of it.
  Vec<T> get_lane_coordinates(int axis, int64_t column) const {
    return load(&offsets_[axis * (width + n) + get_offset(column)]);
  }
  // The address at which a column starts to prefetch.
  const char* get_prefetch_address(const Block<T>& block, int64_t column) const {
    return block.next_block + column * block.steps * vector_bytes;
  }
  int64_t get_channel(int64_t element) const { return channel_[element]; }
  int64_t get_grid(int64_t volume) const { return volume * channels / logits_.size[1]; }
  int64_t first_channel(int64_t volume) const { return volume * channels % logits_.size[1]; }

  int count_threads(int threads) const {
    return choose_thread_count(5.0 * volumes * (steps + 100) * columns, threads);
  }

  // The number of tasks per volume: enough to balance the threads, and so that no sum in
  // T runs over more than some hundreds of blocks.
  int64_t count_parts(int threads) const {
    const int64_t blocks = ceil_div(steps, block_steps_);
    const int64_t level = threads > 1 ? ceil_div(16 * threads, volumes) : 1;
    const int64_t worthwhile = std::max(ceil_div(threads, volumes), blocks / 4);
    return std::min(blocks, std::max(std::min(level, worthwhile), ceil_div(blocks, 256)));
  }

  // A thread takes several consecutive small parts, so that each prefetches the next.
  int64_t count_batches(int64_t parts, int threads) const {
    return std::min<int64_t>(volumes * parts, 24 * threads + volumes * steps * width / (1 << 20));
  }

  Range get_part(int64_t parts, int64_t index) const {
    return partition_range(steps, parts, index, block_steps_);
  }

  // Calls `visit(block, first step)` for one part of a volume.
  template <class Visit>
  void for_each_block(int64_t volume, Range part, Buffer<T>& scratch, Visit visit) const {
    const Matrix whole = make_flat_matrix(logits_, steps * width)
                             .shifted(get_grid(volume) * logits_.stride[0] +
                                      first_channel(volume) * logits_.stride[1]);
    [[maybe_unused]] const FlushToZero flush;
    Block<T> block;
    for (int64_t first = part.begin; first < part.end; first += block_steps_) {
      block.steps = std::min(block_steps_, part.end - first);
      set_coordinates(block, first);
      const Matrix flat = whole.with_columns({first * width, (first + block.steps) * width});
      block.next_block = flat.shifted(flat.columns).data;
      if (dense_ && logits_.dtype == kDType<T> && width >= n) {
        block.values = reinterpret_cast<const T*>(flat.data);
      } else {
        block.values = scratch.reserve(flat.columns + n);
        if (dense_) {
          read_matrix(flat, scratch.data(), 0);
        } else {
          gather(whole, {first * step_lines_, (first + block.steps) * step_lines_}, scratch.data());
        }
      }
      visit(block, first);
    }
  }

  const int64_t channels;  // in one volume
  const int64_t volumes, width, columns, steps;
  const int64_t vector_bytes;  // how far Block::next_block advances for each vector that is used

 private:
  // Steps must not straddle planes unless they hold whole ones. Of those that do not, this takes
  // the one that costs the fewest vectors, counting half for a step and twelve for a column's last
  // merge.
  static int64_t choose_step_lines(const Tensor& logits, int64_t channels) {
    const int64_t height = logits.size[3], lines = logits.size[2] * height;
    int64_t best = lines, min_cost = INT64_MAX;
    for (int64_t count = 1; count <= lines; count += count < height ? 1 : height) {
      const int64_t size = count * logits.size[4] * channels;
      if (size < n || (count < height ? height : lines) % count != 0) continue;
      const int64_t cost = (2 * round_up(ceil_div(size, n), kUnroll) + 1) * (lines / count + 12);
      if (cost < min_cost) best = count, min_cost = cost;
      if ((size % (kUnroll * n) == 0 && size >= 4 * n) || size > 256 * n) break;
    }
    return best;
  }

  // Blocks are of about one size, since each prefetches only as much as it reads.
  int64_t choose_block_steps(BlockSize block) const {
    const int64_t target_steps =
        std::max<int64_t>(block.bytes / sizeof(T) / width, block.min_steps);
    return ceil_div(steps, std::max(steps / target_steps, ceil_div(steps, kBlockSteps)));
  }

  void set_coordinates(Block<T>& block, int64_t first) const {
    const int64_t height = logits_.size[3], line = first * step_lines_;
    const T left = line / height - T(logits_.size[2] - 1) / 2, first_y = line % height;
    for (int64_t step = 0; step < block.steps; step += n) {
      const Vec<T> lines = first_y + (lane_indices<T>() + T(step)) * T(step_lines_);
      const Vec<T> planes = vector_floor((lines + T(0.5)) / T(height));
      store(block.x + step, left + planes);
      store(block.y + step, lines - planes * T(height) - T(height - 1) / 2);
    }
  }

  bool is_dense() const {
    int64_t stride = channels;
    for (int dim = 4; dim >= 2; stride *= logits_.size[dim--]) {
      if (logits_.size[dim] > 1 && logits_.stride[dim] != stride) return false;
    }
    return channels == 1 || logits_.stride[1] == 1;
  }

  void gather(const Matrix& origin, Range lines, T* target) const {
    const int64_t height = logits_.size[3];
    Matrix part = channels > 1 ? make_matrix(logits_, 4, 1) : make_matrix(logits_, 3, 4);
    for (int64_t line = lines.begin; line < lines.end;) {
      const int64_t i = line / height, j = line % height;
      const int64_t count = channels > 1 ? 1 : std::min(height - j, lines.end - line);
      part.data = origin.shifted(i * logits_.stride[2] + j * logits_.stride[3]).data;
      if (channels == 1) part.rows = count;
      read_matrix(part, target + (line - lines.begin) * line_size_, part.columns);
      line += count;
    }
  }

  const Tensor& logits_;
  const int64_t line_size_, step_lines_, block_steps_;
  const bool dense_ = is_dense();
  std::vector<int32_t> channel_;
  std::vector<T> offsets_;
};

// One step of kUnroll columns.
template <class T>
PK_INLINE UnrolledVec<Vec<T>> load_step(const T* step, const UnrolledVec<int64_t>& starts) {
  return map_vectors([&](int64_t start) { return load(step + start); }, starts);
}

// The largest value in each lane of kUnroll columns, and `max_logit`.
template <class T>
PK_INLINE auto reduce_column_max(const VolumeTraversal<T>& traversal, const Block<T>& block,
                                 int64_t column, UnrolledVec<Vec<T>> max_logit) {
  const int64_t width = traversal.width;
  const UnrolledVec<int64_t> starts = traversal.get_offsets(column);
  const T* values = block.values;
  for (int64_t step = 0; step < block.steps; ++step, values += width) {
    max_logit = map_vectors([](Vec<T> a, Vec<T> b) PK_INLINE_LAMBDA { return vector_max(a, b); },
                            load_step(values, starts), max_logit);
  }
  return max_logit;
}

// Prefetches kUnroll vectors, and advances the address.
template <bool kForWriting = false>
PK_INLINE void prefetch_vectors(const char*& next_block, int64_t vector_bytes) {
  for (int i = 0; i < kUnroll * kVectorBytes; i += kCacheLine) {
    __builtin_prefetch(next_block + i, kForWriting);
  }
  next_block += kUnroll * vector_bytes;
}

// β log2(e), for base-2 exponentials. Kept within T's range: 0 × ∞ would turn a weight into NaN.
template <class T>
T to_base_two(double beta) {
  using Limits = std::numeric_limits<T>;
  return std::clamp<double>(beta * std::numbers::log2e, Limits::min(), Limits::max());
}

}  // namespace pk::PK_ISA
