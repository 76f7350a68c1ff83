// The partition of a frame's voxels: a tile is a voxel range in a few planes of one grid, and a run
// is as many of a tile's voxels as a vector has lanes.
#pragma once

#include <cstdlib>
#include <span>
#include <vector>

#include "common/cpu_matrix.h"

namespace pk::PK_ISA {

// Tiles go along x in strips a few wide, whose pixels stay in the L2 cache from step to step.
constexpr int64_t kTileVoxels = 256, kTilePlanes = 4, kStripTiles = 4;

struct Tile {
  int64_t slot;  // the index among the frame's grids
  Range planes, voxels;
};

template <class T>
struct Tiling {
  int64_t count_voxels() const { return grids.size() * shape[0] * plane_size; }
  int64_t count_tiles() const { return grids.size() * tiles_per_grid; }

  Tile get_tile(int64_t index) const {
    const int64_t per_strip = kStripTiles * slabs;
    const int64_t first = index % tiles_per_grid / per_strip * kStripTiles;
    const int64_t in_strip = index % tiles_per_grid % per_strip;
    const int64_t width = std::min(kStripTiles, tiles_per_plane - first);
    return {index / tiles_per_grid, partition_range(shape[0], slabs, in_strip / width, kTilePlanes),
            partition_range(plane_size, tiles_per_plane, first + in_strip % width, kLanes<T>)};
  }

  // The indices among all the grids' voxels of the run at `offset` in a tile.
  Range get_run_voxels(const Tile& tile, int32_t offset) const {
    const auto [plane, voxel] = std::div(offset, int32_t(plane_pitch));
    const int64_t first = (tile.slot * shape[0] + tile.planes.begin + plane) * plane_size;
    const int64_t begin = tile.voxels.begin + voxel;
    return {first + begin, first + std::min(begin + kLanes<T>, tile.voxels.end)};
  }

  // Calls `visit(voxels by channels, offset of the first in the tile)` for a tile's part of a
  // (P, C, X, Y, Z) volume.
  template <class Visit>
  void for_each_voxel_range(const Tensor& volume, const Tile& tile, Visit visit) const {
    const int64_t depth = shape[2];
    const bool rows_contiguous = volume.stride[3] == depth * volume.stride[4];
    const Matrix grid = make_matrix(volume, 4, 1).shifted(grids[tile.slot] * volume.stride[0]);
    for (int64_t i = 0; i < tile.planes.size(); ++i) {
      const Matrix plane = grid.shifted((tile.planes.begin + i) * volume.stride[2]);
      for (int64_t voxel = tile.voxels.begin; voxel < tile.voxels.end;) {
        const int64_t row = voxel / depth, k = voxel % depth, left = tile.voxels.end - voxel;
        const int64_t count = rows_contiguous ? left : std::min(left, depth - k);
        visit(plane.shifted(row * volume.stride[3]).with_rows({k, k + count}),
              i * plane_pitch + voxel - tile.voxels.begin);
        voxel += count;
      }
    }
  }

  // Copies a tile of the (P, X, Y, Z, 3) points to three arrays of `tile_size` coordinates.
  void read_points(const Tensor& points, const Tile& tile, T* coordinates) const {
    for_each_voxel_range(as_volume(points), tile, [&](const Matrix& voxels, int64_t first) {
      read_matrix(voxels.transposed(), coordinates + first, tile_size);
    });
  }

  // Points as a volume of three channels.
  static Tensor as_volume(Tensor points) {
    std::rotate(points.size + 1, points.size + 4, points.size + 5);
    std::rotate(points.stride + 1, points.stride + 4, points.stride + 5);
    return points;
  }

  const std::span<const int64_t> grids;
  const int64_t* const shape;
  const int64_t plane_size = shape[1] * shape[2];
  const int64_t slabs = ceil_div(shape[0], kTilePlanes);
  const int64_t tiles_per_plane = ceil_div(plane_size, kTileVoxels);
  const int64_t tiles_per_grid = tiles_per_plane * slabs;
  // The offsets of a tile's voxels. The pitch includes the padding of a range's last vector.
  const int64_t plane_pitch = pad_to_lanes<T>(ceil_div(plane_size, tiles_per_plane)) + kLanes<T>;
  const int64_t tile_size = std::min(shape[0], kTilePlanes) * plane_pitch;
};

// Prefetches memory in address order, a few cache lines at a time between other work.
class Prefetcher {
 public:
  // Replaces the queue with some channels of a tile, to be fetched in `step_count` steps.
  template <class T>
  void reset(const Tiling<T>& tiling, const Tensor& volume, const Tile& tile,
             std::initializer_list<Range> channels, int64_t step_count) {
    segments_.clear();
    next_ = line_count_ = 0;
    tiling.for_each_voxel_range(volume, tile, [&](const Matrix& voxels, int64_t) {
      for (const Range range : channels) add_matrix(voxels.with_columns(range));
    });
    lines_per_step_ = ceil_div(line_count_, step_count);
  }

  PK_INLINE void advance() {
    for (int64_t left = lines_per_step_ * kCacheLine; left > 0 && next_ < segments_.size();) {
      Range& segment = segments_[next_];
      const int64_t bytes = std::min(left, segment.size());
      for (int64_t offset = 0; offset < bytes; offset += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const char*>(segment.begin + offset), 0, 2);
      }
      left -= bytes, segment.begin += bytes;
      next_ += segment.size() == 0;
    }
  }

 private:
  void add_matrix(const Matrix& matrix) {
    Matrix m = matrix.row_stride == 1 ? matrix.transposed() : matrix;
    if (m.column_stride != 1 || m.columns == 0) return;
    const int64_t bytes = get_element_size(m.dtype);
    if (m.row_stride > 0 && (m.row_stride - m.columns) * bytes < kCacheLine) {
      m.columns = std::exchange(m.rows, 1) * m.row_stride;
    }
    for (int64_t row = 0; row < m.rows; ++row) {
      const int64_t begin = reinterpret_cast<intptr_t>(m.data) + row * m.row_stride * bytes;
      const Range lines = {begin & -kCacheLine, round_up(begin + m.columns * bytes, kCacheLine)};
      // Channels-last tail channels lie in the lines of the vector channels.
      if (!segments_.empty() && segments_.back().begin <= begin && begin < segments_.back().end &&
          lines.end <= segments_.back().end + kCacheLine) {
        continue;
      }
      segments_.push_back(lines);
      line_count_ += lines.size() / kCacheLine;
    }
  }

  std::vector<Range> segments_;  // addresses of whole cache lines
  size_t next_ = 0;
  int64_t line_count_ = 0, lines_per_step_ = 0;
};

}  // namespace pk::PK_ISA
