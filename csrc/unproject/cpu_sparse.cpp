#include "unproject/cpu_sparse.h"

#include <atomic>

namespace pk::PK_ISA {
namespace {

// How many samples ahead the table is prefetched.
constexpr int64_t kPrefetchDistance = 6;

}  // namespace

template <class T>
struct SparseSampler<T>::RowScratch {
  Buffer<T> cells;             // one row of a box
  std::vector<uint64_t> used;  // a bit for each group of columns
  std::vector<Range> spans, next_spans;
};

template <class T>
SparseSampler<T>::SparseSampler(int threads, const UnprojectTask<T>& task,
                                const AtlasLayout& layout, bool linear, Buffer<T>& table)
    : task_(task),
      layout_(layout),
      linear_(linear),
      is_nearest_(task.in.mode == Mode::nearest),
      voxel_count_(task.tiling.count_voxels()),
      cell_size_(task.group.cell_size()),
      threads_(choose_thread_count(task.estimate_cycles(), threads)),
      table_buffer_(table),
      sorted_(task.views) {}

template <class T>
bool SparseSampler<T>::sort_samples() {
  std::atomic<bool> fits = true;
  parallel_for(threads_, task_.views, [&](int64_t view) {
    if (!sort_view(view)) fits = false;
  });
  return fits;
}

template <class T>
bool SparseSampler<T>::sort_view(int64_t view) {
  const Box& box = layout_.boxes[view];
  const Tiling<T>& tiling = task_.tiling;
  const uint32_t pitch = layout_.pitch;
  const Buffer<Sample> unsorted(voxel_count_);
  Sample* end = unsorted.data();
  // Shifted by two, so that the counting sort below leaves each row's start at its index.
  std::vector<int64_t>& starts = sorted_[view].row_starts;
  starts.assign(box.y.size() + 2, 0);
  Locator<T> locator(task_, layout_, {.views = {view, view + 1}, .folds_weights = linear_});
  for (int64_t index = 0; index < tiling.count_tiles(); ++index) {
    const int64_t block_count = locator.start_tile(tiling.get_tile(index));
    for (int64_t block = 0; block < block_count; ++block) {
      if (!locator.locate_block(block)) return false;
      const Batch<T> batch = locator.get_batch();
      for (int run = 0; run < batch.run_count && !batch.views.empty(); ++run) {
        const Taps<T>& taps = batch.get_taps(run)[0];
        const Range voxels = tiling.get_run_voxels(batch.tile, batch.offsets[run]);
        for (int lane = 0; lane < voxels.size(); ++lane) {
          if (taps.cell[lane] == box.dummy_cell) continue;
          const uint32_t cell = taps.cell[lane] - box.first_cell;
          for (int tap = 0; tap < 4; ++tap) end->weight[tap] = taps.weight[tap][lane];
          end->voxel = voxels.begin + lane, end->row = cell / pitch, end->column = cell % pitch;
          ++starts[end++->row + 2];
        }
      }
    }
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  const int64_t count = end - unsorted.data();
  Sample* samples = sorted_[view].samples.reserve(count + kPrefetchDistance);
  std::fill_n(samples + count, kPrefetchDistance, Sample{});
  for (const Sample& sample : std::span(unsorted.data(), end)) {
    samples[starts[sample.row + 1]++] = sample;
  }
  return true;
}

// Those whose upper pixels lie in `rows` of the box.
template <class T>
auto SparseSampler<T>::get_samples(int64_t view, Range rows) const -> std::span<const Sample> {
  const auto& [samples, starts] = sorted_[view];
  rows = intersect_ranges(rows, {0, layout_.boxes[view].y.size()});
  if (rows.size() == 0) return {};
  return {samples.data() + starts[rows.begin], samples.data() + starts[rows.end]};
}

// Calls `visit(part, view, rows of its box, scratch)`. Each part is one thread's, and has about as
// many samples as the others.
template <class T>
template <class Visit>
void SparseSampler<T>::for_each_row_range(int64_t parts, Visit visit) const {
  int64_t total = 0;
  for (const SortedSamples& view : sorted_) total += view.row_starts.back();
  parallel_for(parts, parts, [&](int64_t part) {
    RowScratch scratch{Buffer<T>(layout_.pitch * cell_size_),
                       std::vector<uint64_t>(layout_.pitch / 64 + 1),
                       {},
                       {}};
    Range samples = partition_range(total, parts, part);
    for (int64_t view = 0; view < task_.views; ++view) {
      const std::vector<int64_t>& starts = sorted_[view].row_starts;
      const auto find_row = [&](int64_t sample) -> int64_t {
        if (sample >= starts.back()) return layout_.boxes[view].y.size();
        return std::ranges::lower_bound(starts, sample) - starts.begin();
      };
      const Range rows = {find_row(samples.begin), find_row(samples.end)};
      if (rows.size() > 0) visit(part, view, rows, scratch);
      samples = {samples.begin - starts.back(), samples.end - starts.back()};
    }
  });
}

// Returns the sample's cell in a table, and prefetches a later sample's if `row` is its first.
template <class T>
PK_INLINE T* SparseSampler<T>::fetch_cell(int64_t table, const Sample& sample, int64_t row) const {
  const T* ahead = get_cell(table, (&sample)[kPrefetchDistance].voxel);
  for (int64_t c = 0; sample.row == row && c < cell_size_; c += kCacheLine / sizeof(T)) {
    __builtin_prefetch(ahead + c);
  }
  return get_cell(table, sample.voxel);
}

// Calls `visit(row, samples, spans)` for each of `rows` that the samples of `sample_rows` read,
// with the ranges of columns that they read there. Meanwhile it prefetches the next row from
// `maps`.
template <class T>
template <class Visit>
void SparseSampler<T>::for_each_row(const Tensor& maps, int64_t view, Range rows, Range sample_rows,
                                    RowScratch& scratch, Visit visit) const {
  const ViewPixels pixels{maps, view};
  const Box& box = layout_.boxes[view];
  // read_matrix and write_matrix transpose a vector of columns in the time of one.
  const bool transposes = maps.stride[3] == 1 && maps.size[1] > 2;
  const int shift = transposes ? std::countr_zero<unsigned>(kLanes<T>) : 0;
  const auto select_samples = [&](int64_t row) {
    return get_samples(view, intersect_ranges({row - !is_nearest_, row + 1}, sample_rows));
  };
  const auto plan_row = [&](int64_t row, std::vector<Range>& spans) {
    spans.clear();
    if (select_samples(row).empty()) return;
    for (const Sample& sample : select_samples(row)) {
      for (const int32_t bit : {sample.column >> shift, (sample.column + 1) >> shift}) {
        scratch.used[bit / 64] |= uint64_t{1} << bit % 64;
      }
    }
    for (size_t word = 0; word < scratch.used.size(); ++word) {
      for (uint64_t bits = std::exchange(scratch.used[word], 0); bits;) {
        const int first = std::countr_zero(bits), count = std::countr_one(bits >> first);
        const int64_t begin = box.x.begin + ((64 * word + first) << shift);
        spans.push_back({begin, std::min(begin + (count << shift), box.x.end)});
        bits &= bits + (uint64_t{1} << first);
      }
    }
    if (!pixels.has_row(box.y.begin + row)) return;
    for (const Range span : spans) {
      const Range x = intersect_ranges(span, pixels.get_columns());
      prefetch_matrix(pixels.select_row(box.y.begin + row, x, task_.group.vector_channels));
    }
  };
  plan_row(rows.begin, scratch.next_spans);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    std::swap(scratch.spans, scratch.next_spans);
    if (row + 1 < rows.end) plan_row(row + 1, scratch.next_spans);
    if (!scratch.spans.empty()) visit(row, select_samples(row), scratch.spans);
  }
}

// Calls `visit(part, view, sample, row, cells)` for the upper and the lower pixels of each sample.
// One thread makes both calls.
template <class T>
template <class Visit>
void SparseSampler<T>::for_each_pixel_pair(int64_t parts, Visit visit) const {
  const Tensor maps = task_.scene.select_maps(task_.in.heatmaps);
  for_each_row_range(parts, [&](int64_t part, int64_t view, Range band, RowScratch& scratch) {
    const ViewPixels pixels{maps, view};
    const Box& box = layout_.boxes[view];
    const auto read_row = [&](int64_t row, std::span<const Sample> samples, const auto& spans) {
      for (const Range x : spans) {
        pixels.read_cells(box.y.begin + row, x, task_.group.vector_channels,
                          &scratch.cells[(x.begin - box.x.begin) * cell_size_]);
      }
      for (const Sample& sample : samples) {
        visit(part, view, sample, row, &scratch.cells[sample.column * cell_size_]);
      }
    };
    for_each_row(maps, view, {band.begin, band.end + 1}, band, scratch, read_row);
  });
}

template <class T>
void SparseSampler<T>::allocate_tables(int64_t linear_count) {
  table_count_ = linear_ ? linear_count : task_.views;
  tables_ = table_buffer_.reserve(table_count_ * voxel_count_ * cell_size_);
}

template <class T>
void SparseSampler<T>::read_heatmaps() {
  // A linear task's threads each add their views to a table of their own.
  const int64_t parts = linear_ ? std::min<int64_t>(threads_, task_.views) : threads_;
  allocate_tables(parts);
  zero_elements(parts, {.pointer = tables_, .dtype = kDType<T>},
                {0, table_count_ * voxel_count_ * cell_size_});
  const auto add = [&](int64_t part, int64_t view, const Sample& sample, int64_t row,
                       const T* pixels) {
    const int64_t size = cell_size_, tap = 2 * (row - sample.row);
    const T left = sample.weight[tap], right = sample.weight[tap + 1];
    // The nearest pixel's neighbour may hold anything.
    const bool is_pair = !is_nearest_;
    T* cell = fetch_cell(linear_ ? part : view, sample, row);
    for (int64_t c = 0; c < size; c += kLanes<T>) {
      const Vec<T> sum = load(cell + c) + left * load(pixels + c);
      store(cell + c, is_pair ? sum + right * load(pixels + size + c) : sum);
    }
  };
  for_each_pixel_pair(parts, add);
}

template <class T>
void SparseSampler<T>::write_gradient(const Tensor& grad_heatmaps) const {
  const Tensor maps = task_.scene.select_maps(grad_heatmaps);
  for_each_row_range(threads_, [&](int64_t, int64_t view, Range band, RowScratch& scratch) {
    const ViewPixels pixels{maps, view};
    const Box& box = layout_.boxes[view];
    const auto get_pixel = [&](int64_t x) {
      return &scratch.cells[(x - box.x.begin) * cell_size_];
    };
    const auto write_row = [&](int64_t row, std::span<const Sample> samples, const auto& spans) {
      if (!pixels.has_row(box.y.begin + row)) return;
      const int64_t size = cell_size_;
      const bool is_pair = !is_nearest_;
      for (const Range x : spans) std::fill(get_pixel(x.begin), get_pixel(x.end), 0);
      for (const Sample& sample : samples) {
        const int64_t tap = 2 * (row - sample.row);
        const T left = sample.weight[tap], right = sample.weight[tap + 1];
        const T* grads = fetch_cell(linear_ ? 0 : view, sample, row);
        T* pair = &scratch.cells[sample.column * size];
        for (int64_t c = 0; c < size; c += kLanes<T>) {
          const Vec<T> grad = load(grads + c);
          store(pair + c, load(pair + c) + left * grad);
          if (is_pair) store(pair + size + c, load(pair + size + c) + right * grad);
        }
      }
      for (const Range span : spans) {
        const Range x = intersect_ranges(span, pixels.get_columns());
        write_matrix(get_pixel(x.begin), size,
                     pixels.select_row(box.y.begin + row, x, task_.group.vector_channels));
      }
    };
    for_each_row(maps, view, band, {band.begin - 1, band.end}, scratch, write_row);
  });
}

template <class T>
void SparseSampler<T>::compute_position_gradients() {
  position_gradients_ = Buffer<PositionGradient<T>>::make_zeros(task_.views * voxel_count_);
  const auto add = [&](int64_t, int64_t view, const Sample& sample, int64_t row, const T* pixels) {
    const T* grad = fetch_cell(linear_ ? 0 : view, sample, row);
    Vec<T> left{}, right{};
    for (int64_t c = 0; c < cell_size_; c += kLanes<T>) {
      left += multiply_gradient(load(grad + c), load(pixels + c));
      right += multiply_gradient(load(grad + c), load(pixels + cell_size_ + c));
    }
    // As compute_position_gradient, with the other row's terms left out.
    const T(&weight)[4] = sample.weight;
    const bool is_upper = row == sample.row;
    const T x =
        sum_lanes(right - left) * (is_upper ? weight[0] + weight[1] : weight[2] + weight[3]);
    const T y = sum_lanes((weight[0] + weight[2]) * left + (weight[1] + weight[3]) * right);
    PositionGradient<T>& total = position_gradients_[view * voxel_count_ + sample.voxel];
    total.x += x, total.y += is_upper ? -y : y;
  };
  for_each_pixel_pair(threads_, add);
}

template <class T>
void SparseSampler<T>::sum(const Batch<T>& batch, VoxelValues<T> tile) const {
  const int64_t table_size = voxel_count_ * cell_size_;
  for (int run = 0; run < batch.run_count; ++run) {
    const Range voxels = task_.tiling.get_run_voxels(batch.tile, batch.offsets[run]);
    for (int lane = 0; lane < voxels.size(); ++lane) {
      const T scale = batch.scales[run][lane], *cell = get_cell(0, voxels.begin + lane);
      T* target = tile.get_cell(batch.offsets[run] + lane);
      for (int64_t c = 0; c < cell_size_; c += kLanes<T>) {
        Vec<T> total = load(cell + c);
        for (int64_t table = 1; table < table_count_; ++table)
          total += load(cell + table * table_size + c);
        store(target + c, total * scale);
      }
    }
  }
}

template <class T>
void SparseSampler<T>::sample(const Batch<T>& batch, VoxelValues<T> samples) const {
  for (int run = 0; run < batch.run_count; ++run) {
    const Range voxels = task_.tiling.get_run_voxels(batch.tile, batch.offsets[run]);
    T* target = samples.get_cell(run * kLanes<T>);
    for (const int64_t view : batch.views) {
      std::copy_n(get_cell(view, voxels.begin), voxels.size() * cell_size_, target);
      target += samples.view_stride;
    }
  }
}

template <class T>
void SparseSampler<T>::scatter(const Batch<T>& batch, Range indices, VoxelValues<T> grads) const {
  if (linear_) indices.end = std::min(indices.end, indices.begin + 1);
  for (int run = 0; run < batch.run_count; ++run) {
    const Range voxels = task_.tiling.get_run_voxels(batch.tile, batch.offsets[run]);
    for (int64_t index = indices.begin; index < indices.end; ++index) {
      std::copy_n(grads.get_cell(run * kLanes<T>) + index * grads.view_stride,
                  voxels.size() * cell_size_,
                  get_cell(linear_ ? 0 : batch.views[index], voxels.begin));
    }
  }
}

template <class T>
void SparseSampler<T>::differentiate(const Batch<T>& batch, Range indices, VoxelValues<T>,
                                     PositionGradient<Vec<T>>* out) const {
  for (int run = 0; run < batch.run_count; ++run) {
    const Range voxels = task_.tiling.get_run_voxels(batch.tile, batch.offsets[run]);
    for (int64_t index = indices.begin; index < indices.end; ++index) {
      const auto* source = &position_gradients_[batch.views[index] * voxel_count_ + voxels.begin];
      PositionGradient<Vec<T>>& target = out[index * kBlockRuns + run];
      target.x = target.y = Vec<T>{};
      for (int lane = 0; lane < voxels.size(); ++lane) {
        target.x[lane] = source[lane].x, target.y[lane] = source[lane].y;
      }
    }
  }
}

template class SparseSampler<float>;
template class SparseSampler<double>;

}  // namespace pk::PK_ISA
