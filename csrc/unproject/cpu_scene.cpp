#include "unproject/cpu_scene.h"

namespace pk::PK_ISA {
namespace {

// The least and greatest of some vectors' lanes, which ignore NaN.
template <class T>
struct Bounds {
  Vec<T> low = splat<T>(INFINITY), high = splat<T>(-INFINITY);

  void add(Vec<T> v) { low = v < low ? v : low, high = v > high ? v : high; }
  T get_low() const { return -reduce_lanes(-low, vector_max<Vec<T>>)[0]; }
  T get_high() const { return reduce_lanes(high, vector_max<Vec<T>>)[0]; }
};

// An axis-aligned cuboid that contains a grid's voxels or points.
template <class T>
struct Extent {
  T low[3], high[3];
};

template <class T>
Extent<T> compute_extent(const Scene<T>& scene, int64_t slot) {
  const Tiling<T>& tiling = scene.tiling;
  Extent<T> extent;
  if (!scene.in.points) {
    for (int axis = 0; axis < 3; ++axis) {
      extent.high[axis] = T(tiling.shape[axis] - 1) / 2, extent.low[axis] = -extent.high[axis];
    }
    return extent;
  }
  const Buffer<T> coordinates(3 * tiling.tile_size);
  Bounds<T> bounds[3];
  for (int64_t index = 0; index < tiling.tiles_per_grid; ++index) {
    const Tile tile = tiling.get_tile(slot * tiling.tiles_per_grid + index);
    tiling.read_points(scene.in.points, tile, coordinates.data());
    for (int64_t plane = 0; plane < tile.planes.size(); ++plane) {
      for (int64_t voxel = 0; voxel < tile.voxels.size(); voxel += kLanes<T>) {
        const auto is_voxel = lane_indices<T>() < T(tile.voxels.size() - voxel);
        PK_UNROLL_HOST
        for (int axis = 0; axis < 3; ++axis) {
          const T* source = &coordinates[axis * tiling.tile_size + plane * tiling.plane_pitch];
          bounds[axis].add(is_voxel ? load(source + voxel) : splat<T>(NAN));
        }
      }
    }
  }
  for (int axis = 0; axis < 3; ++axis) {
    extent.low[axis] = bounds[axis].get_low(), extent.high[axis] = bounds[axis].get_high();
  }
  return extent;
}

// From 4 × 4 × 4 points of each extent, corners included, and a margin for the curves between them.
template <class T>
Box estimate_box(const Scene<T>& scene, const std::vector<Extent<T>>& extents, int64_t view) {
  const Box full = scene.get_full_box();
  Bounds<T> bounds[2];
  for (size_t slot = 0; slot < extents.size(); ++slot) {
    const GridView<T>& camera = scene.cameras[slot * scene.views + view];
    for (int first = 0; first < 64; first += kLanes<T>) {
      const auto point =
          __builtin_convertvector(lane_indices<T>(), Vec<int32_t, kLanes<T>>) + first;
      const auto along = [&](int axis) {
        const T low = extents[slot].low[axis], step = (extents[slot].high[axis] - low) / 3;
        return low + __builtin_convertvector(point >> 2 * axis & 3, Vec<T>) * step;
      };
      const auto ray = camera.template distort<VectorMath>(along(0), along(1), along(2));
      const auto [x, y, seen] = camera.crop(ray);
      if (is_any_set(~ray.seen | (x - x != 0) | (y - y != 0))) return full;
      bounds[0].add(x), bounds[1].add(y);
    }
  }
  const auto span = [&](int axis, Range whole) {
    double low = bounds[axis].get_low(), high = bounds[axis].get_high();
    const double margin = 0.5 + 0.02 * (high - low);
    low -= margin, high += margin;
    if (scene.in.padding == Padding::border) {
      low = std::min(low, whole.end - 2.0), high = std::max(high, 0.0);
    }
    const auto bound = [&](double pixel) {
      return int64_t(std::clamp<double>(std::floor(pixel), whole.begin, whole.end));
    };
    // Nearest coordinates may round up.
    return Range{bound(low), bound(high + (scene.in.mode == Mode::nearest ? 2.5 : 2))};
  };
  const Box box = {span(0, full.x), span(1, full.y)};
  return box.x.size() < 2 || box.y.size() < 2 ? Box{} : box;
}

}  // namespace

template <class T>
void Scene<T>::project_grids() {
  std::vector<Extent<T>> extents;
  cameras.reserve(tiling.grids.size() * views);
  for (const int64_t grid : tiling.grids) {
    extents.push_back(compute_extent(*this, extents.size()));
    for (int64_t view = 0; view < views; ++view) {
      cameras.push_back(in.make_grid_view<T>(grid, frame, first_view + view));
    }
  }
  for (int64_t view = 0; view < views; ++view) boxes.push_back(estimate_box(*this, extents, view));
}

template <class T>
std::vector<Scene<T>> make_scenes(int threads, const GeneralUnprojectInputs& in,
                                  const std::vector<std::vector<int64_t>>& grids) {
  constexpr double kCyclesPerCamera = 1500, kCyclesPerPoint = 4;
  const int64_t views = in.heatmaps.size[1], step = in.reduce == Reduce::none ? 1 : views;
  std::vector<Scene<T>> scenes;
  double cycles = 0;
  for (int64_t frame = 0; frame < in.heatmaps.size[0]; ++frame) {
    for (int64_t view = 0; view < views && !grids[frame].empty(); view += step) {
      const Scene<T>& scene =
          scenes.emplace_back(in, frame, Range{view, view + step}, grids[frame]);
      cycles += kCyclesPerCamera * grids[frame].size() * step;
      if (in.points) cycles += kCyclesPerPoint * scene.tiling.count_voxels();
    }
  }
  parallel_for(choose_thread_count(cycles, threads), scenes.size(),
               [&](int64_t index) { scenes[index].project_grids(); });
  return scenes;
}

template std::vector<Scene<float>> make_scenes(int, const GeneralUnprojectInputs&,
                                               const std::vector<std::vector<int64_t>>&);
template std::vector<Scene<double>> make_scenes(int, const GeneralUnprojectInputs&,
                                                const std::vector<std::vector<int64_t>>&);

}  // namespace pk::PK_ISA
