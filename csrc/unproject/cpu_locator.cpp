#include "unproject/cpu_locator.h"

namespace pk::PK_ISA {
namespace {

// A smaller atlas stays in the L2 cache.
constexpr int64_t kMinPrefetchedBytes = 512 << 10;

template <class T>
using Indices = Vec<int32_t, kLanes<T>>;

// `right` and `down` are the fractions of the position.
template <class V>
PK_INLINE void set_bilinear_weights(V right, V down, V weight, V (&weights)[4]) {
  const V lower = down * weight, upper = (1 - down) * weight;
  weights[0] = upper * (1 - right), weights[1] = upper * right;
  weights[2] = lower * (1 - right), weights[3] = lower * right;
}

}  // namespace

template <class T>
Locator<T>::Locator(const UnprojectTask<T>& task, const AtlasLayout& layout, Options options)
    : task_(task),
      layout_(layout),
      options_(options),
      coordinates_(3 * task.tiling.tile_size),
      taps_(kBlockRuns * options.views.size()),
      positions_(kBlockRuns * (options.keeps_positions ? options.views.size() : 1)),
      views_(options.views.size()) {
  // Scattered points miss the cache in every tap, and their loads already overlap.
  for (const Atlas<T>*& atlas : options_.prefetched) {
    const bool is_small =
        atlas && Atlas<T>::size(layout, task.group) * sizeof(T) < kMinPrefetchedBytes;
    if (is_small || task.scene.is_scattered()) atlas = nullptr;
  }
  interiors_.reserve(options.views.size());
  for (int64_t view = options.views.begin; view < options.views.end; ++view) {
    interiors_.emplace_back(task.scene.cameras[view], layout.boxes[view], task.in.padding);
  }
}

template <class T>
int64_t Locator<T>::start_tile(const Tile& tile) {
  if (tile.voxels.size() != tile_.voxels.size() || tile.planes.size() != tile_.planes.size()) {
    plan_runs(tile);
  }
  const Tiling<T>& tiling = task_.tiling;
  const int64_t* shape = tiling.shape;
  const int64_t size = tile.voxels.size();
  if (task_.in.points) {
    tiling.read_points(task_.in.points, tile, coordinates_.data());
  } else if (tile.voxels.begin != tile_.voxels.begin || tile_.voxels.size() == 0) {
    // All planes share j and k.
    T *j = &coordinates_[tiling.tile_size], *k = j + tiling.tile_size;
    for (int64_t voxel = 0; voxel < size;) {
      const auto [row, first] = std::div(tile.voxels.begin + voxel, shape[2]);
      const int64_t count = std::min(size - voxel, shape[2] - first);
      for (int64_t i = 0; i < count; i += kLanes<T>) {
        store(j + voxel + i, splat(row - T(shape[1] - 1) / 2));
        store(k + voxel + i, lane_indices<T>() + (first + i - T(shape[2] - 1) / 2));
      }
      voxel += count;
    }
  }
  // No view reads the lanes beyond the tile's end.
  for (int64_t plane = 0; plane < tile.planes.size(); ++plane) {
    for (int axis = 0; axis < 3; ++axis) {
      store(&coordinates_[axis * tiling.tile_size + plane * tiling.plane_pitch + size],
            splat<T>(NAN));
    }
  }
  tile_ = tile;
  return ceil_div(tile_run_count_, kBlockRuns);
}

// Runs that lie side by side, along x or y, share most of their pixels, and follow each other while
// those are in the L1 cache.
template <class T>
void Locator<T>::plan_runs(const Tile& tile) {
  constexpr int n = kLanes<T>;
  const int32_t line = std::clamp<int64_t>((task_.in.shape[2] + n / 2) / n * n, n, kTileVoxels);
  tile_run_count_ = 0;
  for (int32_t first = 0; first < line; first += n) {
    for (int32_t voxel = first; voxel < tile.voxels.size(); voxel += line) {
      for (int32_t plane = 0; plane < tile.planes.size(); ++plane) {
        order_[tile_run_count_++] = {plane, voxel};
      }
    }
  }
  std::fill_n(order_ + tile_run_count_, kBlockRuns - 1, order_[tile_run_count_ - 1]);
}

template <class T>
void Locator<T>::load_points(const Start* starts) {
  const int64_t pitch = task_.tiling.plane_pitch, size = task_.tiling.tile_size;
  const T first_i = tile_.planes.begin - T(task_.in.shape[0] - 1) / 2;
  const bool has_points = bool(task_.in.points);
  for (int run = 0; run < kBlockRuns; ++run) {
    const auto [plane, voxel] = starts[run];
    offsets_[run] = plane * pitch + voxel;
    const T* source = &coordinates_[has_points ? offsets_[run] : voxel];
    points_[0][run] = has_points ? load(source) : splat(first_i + plane);
    points_[1][run] = load(source + size);
    points_[2][run] = load(source + 2 * size);
  }
}

template <class T>
bool Locator<T>::locate_block(int64_t block_index) {
  const Start* starts = order_ + block_index * kBlockRuns;
  run_count_ = std::min<int64_t>(kBlockRuns, tile_run_count_ - block_index * kBlockRuns);
  load_points(starts);
  view_count_ = 0;
  is_complete_ = fits_ = true;
  for (int64_t view = options_.views.begin; view < options_.views.end; ++view) {
    if (task_.is_absent(view)) continue;
    Projection<V>* positions = &positions_[options_.keeps_positions ? view_count_ * kBlockRuns : 0];
    project_block(view);
    if (!add_interior_taps(view, positions) && !add_edge_taps(view, starts, positions)) continue;
    for (const Atlas<T>* atlas : options_.prefetched) {
      if (atlas && atlas->cell_size > 0) prefetch_cells(*atlas);
    }
    views_[view_count_++] = view;
  }

  if (!options_.folds_weights) return fits_;
  const bool is_mean = task_.reduce == Reduce::mean;
  for (int run = 0; run < run_count_; ++run) {
    if (run > 0 && (is_complete_ || !is_mean)) {
      scales_[run] = scales_[0];
      continue;
    }
    V total = splat<T>(!is_mean);
    for (size_t index = 0; is_mean && index < view_count_; ++index) {
      const Taps<T>& taps = taps_[run * options_.views.size() + index];
      total += vector_select(taps.takes_part, splat(task_.view_weights[views_[index]]), V{});
    }
    scales_[run] = total != 0 ? 1 / total : 0;
  }
  return fits_;
}

template <class T>
PK_INLINE void Locator<T>::project_block(int64_t view) {
  // A copy, which the stores below cannot alias, stays in registers.
  const GridView<T> camera = get_camera(view);
  PK_UNROLL_HOST
  for (int run = 0; run < kBlockRuns; ++run) {
    rays_[run] = camera.normalize(points_[0][run], points_[1][run], points_[2][run]);
  }
  for (int run = 0; camera.lens != camera.pinhole && run < kBlockRuns; ++run) {
    rays_[run] = camera.template apply_lens<VectorMath>(rays_[run]);
  }
}

// Returns whether the whole block lies in the view's interior. Otherwise the taps are invalid.
template <class T>
PK_INLINE bool Locator<T>::add_interior_taps(int64_t view, Projection<V>* positions) {
  using Unsigned = Vec<uint32_t, kLanes<T>>;
  const auto [first, count] = interiors_[view - options_.views.begin];
  if (count[0] == 0 || task_.in.mode != Mode::bilinear) return false;
  const GridView<T> camera = get_camera(view);
  const Box& box = layout_.boxes[view];
  const uint32_t pitch = layout_.pitch;
  const uint32_t first_cell =
      box.first_cell + (first[1] - box.y.begin) * pitch + first[0] - box.x.begin;
  const V weight = splat<T>(options_.folds_weights ? task_.view_weights[view] : 1);
  const int64_t taps_pitch = options_.views.size();
  const bool keeps_positions = options_.keeps_positions;
  Taps<T>* taps = &taps_[view_count_];
  Mask<V> seen = ~Mask<V>{};
  Unsigned max_column{}, max_row{};
  for (int run = 0; run < kBlockRuns; ++run, taps += taps_pitch) {
    const Projection<V> ray = rays_[run];
    const V x = camera.map(camera.to_heatmap[0], ray), y = camera.map(camera.to_heatmap[1], ray);
    // NaN and infinity become 0 or an extreme integer, which are outside the interior too.
    const auto left = __builtin_convertvector(x, Indices<T>),
               top = __builtin_convertvector(y, Indices<T>);
    const Unsigned column = (Unsigned)left - first[0], row = (Unsigned)top - first[1];
    max_column = column > max_column ? column : max_column;
    max_row = row > max_row ? row : max_row;
    seen &= ray.seen;
    set_bilinear_weights(x - __builtin_convertvector(left, V), y - __builtin_convertvector(top, V),
                         weight, taps->weight);
    taps->cell = (Indices<T>)(row * pitch + column + first_cell);
    taps->takes_part = ray.seen;
    if (keeps_positions) positions[run] = {x, y, ray.seen};
  }
  const auto outside = (max_column >= uint32_t(count[0])) | (max_row >= uint32_t(count[1]));
  return !is_any_set(~seen | __builtin_convertvector(outside, Mask<V>));
}

// Fetches one pixel of each sample in the last view while the next is projected. Runs take
// different corners, so that their neighbours' prefetches cover most of the others.
template <class T>
void Locator<T>::prefetch_cells(const Atlas<T>& atlas) const {
  const int64_t cell_size = atlas.cell_size;
  for (int run = 0; run < run_count_; ++run) {
    const Taps<T>& taps = taps_[run * options_.views.size() + view_count_];
    const T* corner = atlas.get_cell(run % 2 + run / 4 % 2 * layout_.pitch);
    for (int64_t c = 0; c < cell_size; c += kCacheLine / sizeof(T)) {
      PK_UNROLL_HOST
      for (int lane = 0; lane < kLanes<T>; ++lane)
        __builtin_prefetch(corner + c + taps.cell[lane] * cell_size);
    }
  }
}

// Returns whether the view takes part in any voxel.
template <class T>
bool Locator<T>::add_edge_taps(int64_t view, const Start* starts, Projection<V>* positions) {
  const GridView<T> camera = get_camera(view);
  const Mode mode = task_.in.mode;
  const Padding padding = task_.in.padding;
  Taps<T>* const first_taps = &taps_[view_count_];
  const int64_t taps_pitch = options_.views.size();
  Mask<V> any_takes_part{}, any_left_out{};
  for (int run = 0; run < kBlockRuns; ++run) {
    const Projection<V> ray = rays_[run];
    positions[run] = camera.template locate<VectorMath>(ray, mode, padding);
    const Mask<V> takes_part = padding != Padding::none
                                   ? lane_indices<T>() < T(tile_.voxels.size() - starts[run].voxel)
                               : mode == Mode::nearest ? camera.crop(ray).seen
                                                       : positions[run].seen;
    first_taps[run * taps_pitch].takes_part = takes_part;
    any_takes_part |= takes_part, any_left_out |= ~takes_part;
  }
  if (!is_any_set(any_takes_part)) return false;
  is_complete_ &= !is_any_set(any_left_out);

  const Box& box = layout_.boxes[view];
  const T left = box.x.begin, top = box.y.begin;
  const T last_column = box.x.size() - 1, last_row = box.y.size() - 1;
  const int32_t pitch = layout_.pitch, first_cell = box.first_cell;
  const V weight = splat<T>(options_.folds_weights ? task_.view_weights[view] : 1);
  Mask<V> outside_box{};
  for (int run = 0; run < kBlockRuns; ++run) {
    const auto [any_x, any_y, seen] = positions[run];
    const V x = vector_select(seen, any_x, V{}), y = vector_select(seen, any_y, V{});
    const V floor_x = vector_floor(x), floor_y = vector_floor(y);
    const V column = floor_x - left, row = floor_y - top;
    const auto is_read =
        seen & (column >= 0) & (column < last_column) & (row >= 0) & (row < last_row);
    outside_box |= seen ^ is_read;

    Taps<T>& taps = first_taps[run * taps_pitch];
    set_bilinear_weights(x - floor_x, y - floor_y, vector_select(is_read, weight, V{}),
                         taps.weight);
    // The dummy cell is at (-2, -1) in the box.
    const auto to_index = [&](V value, T dummy) {
      return __builtin_convertvector(vector_select(is_read, value, splat(dummy)), Indices<T>);
    };
    taps.cell = to_index(row, -1) * pitch + to_index(column, -2) + first_cell;
  }
  fits_ &= !is_any_set(outside_box);
  return true;
}

template class Locator<float>;
template class Locator<double>;

}  // namespace pk::PK_ISA
