// The heatmaps of one frame, cropped to what its grids cover and laid out for sampling.
#pragma once

#include <stdexcept>
#include <vector>

#include "common/cpu_matrix.h"

namespace pk::PK_ISA {

// A range of channels that is sampled in one pass. `vector_channels` are interleaved, in whole
// vectors per pixel. A few more would waste most of another, so each of the `tail_channels` has a
// plane.
template <class T>
struct ChannelGroup {
  static constexpr int kMaxVectors = kVectorBytes == 64 ? 2 : 4;
  static constexpr int kMaxTailChannels = kLanes<T> / 4;

  static std::vector<ChannelGroup> partition(int64_t channels) {
    const int64_t rest = channels % kLanes<T>, tail_channels = rest <= kMaxTailChannels ? rest : 0;
    const int64_t vector_count = channels - tail_channels;
    const int64_t count = std::max<int64_t>(1, ceil_div(vector_count, kMaxVectors * kLanes<T>));
    std::vector<ChannelGroup> groups;
    for (int64_t i = 0; i < count; ++i) {
      groups.push_back({partition_range(vector_count, count, i, kLanes<T>), {}});
    }
    groups.front().tail_channels = {vector_count, channels};
    return groups;
  }

  int64_t count_vectors() const { return ceil_div(vector_channels.size(), kLanes<T>); }
  int64_t cell_size() const { return pad_to_lanes<T>(vector_channels.size()); }
  // The values of one voxel, with their padding.
  int64_t count_values() const { return cell_size() + tail_channels.size(); }

  Range vector_channels, tail_channels;
};

// Pixels of one view. It may extend one pixel beyond the heatmap on each side, where it holds
// zeros.
struct Box {
  Range x{}, y{};
  int64_t dummy_cell = 0, first_cell = 0;
};

// The boxes of all views, one below the other. Dummy cells precede each: a voxel that the view
// does not see reads zeros there, or leaves its gradient there, so sampling needs no branch.
struct AtlasLayout {
  explicit AtlasLayout(std::vector<Box> views) : boxes(std::move(views)) {
    // An odd pitch spreads a column of cells over the cache's sets.
    for (const Box& box : boxes) pitch = std::max(pitch, box.x.size() | 1);
    for (Box& box : boxes) {
      box.dummy_cell = cells;
      box.first_cell = cells + pitch + 2;
      cells = box.first_cell + box.y.size() * pitch;
    }
    if (cells > INT32_MAX) throw std::length_error("one frame's grids cover over 2^31 pixels");
  }

  std::vector<Box> boxes;
  int64_t pitch = 1, cells = 0;
};

// One view of a frame's (V, C, H, W) heatmaps.
struct ViewPixels {
  const Tensor& maps;
  int64_t view;

  Range get_rows() const { return {0, maps.size[2]}; }
  Range get_columns() const { return {0, maps.size[3]}; }
  bool has_row(int64_t y) const { return 0 <= y && y < maps.size[2]; }
  // Pixels by channels.
  Matrix select_row(int64_t y, Range x, Range channels) const {
    const int64_t offset = view * maps.stride[0] + y * maps.stride[2];
    return make_matrix(maps, 3, 1).shifted(offset).with_rows(x).with_columns(channels);
  }
  // Rows by columns.
  Matrix select_channel(Range y, Range x, int64_t channel) const {
    const int64_t offset = view * maps.stride[0] + channel * maps.stride[1];
    return make_matrix(maps, 2, 3).shifted(offset).with_rows(y).with_columns(x);
  }

  // Reads the cells `x` of a row. Those outside the heatmap are zeros.
  template <class T>
  void read_cells(int64_t y, Range x, Range channels, T* cells) const {
    const int64_t cell_size = pad_to_lanes<T>(channels.size());
    const auto at = [&](int64_t column) { return cells + (column - x.begin) * cell_size; };
    const Range inside = has_row(y) ? intersect_ranges(x, get_columns()) : Range{x.end, x.end};
    std::fill(cells, at(inside.begin), 0);
    if (inside.size() > 0)
      read_matrix(select_row(y, inside, channels), at(inside.begin), cell_size);
    std::fill(at(inside.end), at(x.end), 0);
  }
};

// Rows of a view are packed and unpacked in bands of this many.
constexpr int64_t kBandRows = 16;

// Heatmaps, or their gradient. A cell of a tail channel holds its pixel and the one below, so one
// read of two cells fetches all four pixels of a bilinear sample.
template <class T>
class Atlas {
  static constexpr int n = kLanes<T>;

 public:
  Atlas(const AtlasLayout& layout, const ChannelGroup<T>& group, Buffer<T>& buffer)
      : layout(layout),
        group(group),
        cell_size(group.cell_size()),
        data_(buffer.reserve(size(layout, group) + 2 * n)) {}

  static int64_t size(const AtlasLayout& layout, const ChannelGroup<T>& group) {
    return layout.cells * (group.cell_size() + 2 * group.tail_channels.size());
  }

  T* get_cell(int64_t cell = 0) const { return data_ + cell * cell_size; }
  T* get_tail_cell(int64_t tail_index, int64_t cell = 0) const {
    return get_cell(layout.cells) + 2 * (tail_index * layout.cells + cell);
  }

  void zero(Range views) const {
    for (int64_t view = views.begin; view < views.end; ++view) {
      const Box& box = layout.boxes[view];
      zero_cells(box.dummy_cell, get_cell_index(box, box.x.begin, box.y.end) - box.dummy_cell);
    }
  }

  void pack(int threads, const Tensor& heatmaps) const {
    for (const Box& box : layout.boxes) {
      for (const int64_t row : {0, 1}) zero_cells(box.dummy_cell + row * layout.pitch, 2);
    }
    for_each_band(threads, [&](int64_t view, Range rows, T* lines) {
      const ViewPixels pixels{heatmaps, view};
      const Box& box = layout.boxes[view];
      const Range inside = intersect_ranges(box.x, pixels.get_columns());
      for (int64_t y = rows.begin; cell_size > 0 && y < rows.end; ++y) {
        prefetch_matrix(pixels.select_row(y + 1, inside, group.vector_channels));
        pixels.read_cells(y, box.x, group.vector_channels,
                          get_cell(get_cell_index(box, box.x.begin, y)));
      }
      for (int64_t s = 0; s < group.tail_channels.size(); ++s) {
        pack_tail(pixels, box, rows, s, lines);
      }
    });
  }

  // Writes the sum of the atlases to their boxes in the heatmaps.
  static void unpack_sum(int threads, const std::vector<Atlas>& atlases, const Tensor& heatmaps) {
    const Atlas& total = atlases.front();
    total.for_each_band(threads, [&](int64_t view, Range band, T* lines) {
      const ViewPixels pixels{heatmaps, view};
      const Box& box = total.layout.boxes[view];
      const Range x = intersect_ranges(box.x, pixels.get_columns());
      const Range rows = intersect_ranges(band, pixels.get_rows());
      for (int64_t y = rows.begin; total.cell_size > 0 && y < rows.end; ++y) {
        prefetch_matrix(pixels.select_row(y + 1, x, total.group.vector_channels));
        const int64_t first = total.get_cell_index(box, x.begin, y);
        T* sum = total.get_cell(first);
        for (size_t part = 1; part < atlases.size(); ++part) {
          add_vectors(sum, atlases[part].get_cell(first), x.size() * total.cell_size);
        }
        write_matrix(sum, total.cell_size, pixels.select_row(y, x, total.group.vector_channels));
      }
      for (int64_t s = 0; s < total.group.tail_channels.size(); ++s) {
        sum_tails(atlases, box, rows, x, s, lines);
        write_matrix(lines, total.get_line_pitch(),
                     pixels.select_channel(rows, x, total.group.tail_channels.begin + s));
      }
    });
  }

  const AtlasLayout& layout;
  const ChannelGroup<T> group;
  const int64_t cell_size;

 private:
  int64_t get_cell_index(const Box& box, int64_t x, int64_t y) const {
    return box.first_cell + (y - box.y.begin) * layout.pitch + (x - box.x.begin);
  }
  int64_t get_line_pitch() const { return pad_to_lanes<T>(layout.pitch) + n; }

  void zero_cells(int64_t first, int64_t count) const {
    std::fill_n(get_cell(first), count * cell_size, 0);
    for (int64_t s = 0; s < group.tail_channels.size(); ++s) {
      std::fill_n(get_tail_cell(s, first), 2 * count, 0);
    }
  }

  // Calls `visit(view, rows of its box, scratch for one channel of those rows and one more)`.
  template <class Visit>
  void for_each_band(int threads, Visit visit) const {
    int64_t bands = 0;
    for (const Box& box : layout.boxes) bands = std::max(bands, ceil_div(box.y.size(), kBandRows));
    parallel_for(
        choose_thread_count(size(layout, group) / 2, threads), layout.boxes.size() * bands,
        [&] { return Buffer<T>((kBandRows + 1) * get_line_pitch()); },
        [&](int64_t work_item, Buffer<T>& lines) {
          const Range y = layout.boxes[work_item / bands].y;
          const int64_t first = y.begin + work_item % bands * kBandRows;
          const Range rows = intersect_ranges({first, first + kBandRows}, y);
          if (rows.size() > 0) visit(work_item / bands, rows, lines.data());
        });
  }

  void pack_tail(const ViewPixels& pixels, const Box& box, Range rows, int64_t tail_index,
                 T* lines) const {
    const int64_t width = box.x.size(), pitch = get_line_pitch();
    const auto get_line = [&](int64_t y) { return lines + (y - rows.begin) * pitch; };
    for (int64_t y = rows.begin; y <= rows.end; ++y) {
      get_line(y)[0] = get_line(y)[width - 1] = 0;
      if (!pixels.has_row(y)) std::fill_n(get_line(y), width, 0);
    }
    const Range x = intersect_ranges(box.x, pixels.get_columns());
    const Range inside = intersect_ranges({rows.begin, rows.end + 1}, pixels.get_rows());
    read_matrix(pixels.select_channel(inside, x, group.tail_channels.begin + tail_index),
                get_line(inside.begin) + x.begin - box.x.begin, pitch);
    for (int64_t y = rows.begin; y < rows.end; ++y) {
      const T* upper = get_line(y);
      T* cells = get_tail_cell(tail_index, get_cell_index(box, box.x.begin, y));
      for (int64_t i = 0; i < width; i += n) {
        const Vec<T> a = load(upper + i), b = load(upper + pitch + i);
        const int64_t left = 2 * (width - i);
        store_first(cells + 2 * i, shuffle<lane_patterns::zip<n, 0>>(a, b), left);
        if (left > n) {
          store_first(cells + 2 * i + n, shuffle<lane_patterns::zip<n, 1>>(a, b), left - n);
        }
      }
    }
  }

  // A pixel's gradient is in its own cell and in the one above.
  static void sum_tails(const std::vector<Atlas>& atlases, const Box& box, Range rows, Range x,
                        int64_t tail_index, T* lines) {
    const Atlas& total = atlases.front();
    for (int64_t y = rows.begin; y < rows.end; ++y, lines += total.get_line_pitch()) {
      for (int64_t i = 0; i < x.size(); i += n) {
        const int64_t cell = total.get_cell_index(box, x.begin + i, y);
        const auto read = [&](auto parity, const T* cells) {
          return shuffle<lane_patterns::unzip<parity>>(load(cells), load(cells + n));
        };
        Vec<T> sum{};
        for (const Atlas& atlas : atlases) {
          sum += read(std::false_type{}, atlas.get_tail_cell(tail_index, cell));
          if (y == box.y.begin) continue;
          sum += read(std::true_type{}, atlas.get_tail_cell(tail_index, cell - total.layout.pitch));
        }
        store(lines + i, sum);
      }
    }
  }

  T* data_;
};

}  // namespace pk::PK_ISA
