// The data layouts of unproject's CUDA kernels: packed heatmaps and tiles of voxels.
#pragma once

#include <algorithm>
#include <bit>

#include "common/simt.h"
#include "unproject/inputs.h"

namespace pk {

// Channels are loaded in packs of 4. A pixel has a few groups of them, and a block takes one chunk
// of groups: 17 channels are one chunk of 5 groups, 32 are two chunks of 4.
constexpr int kPack = 4;
template <class T>
constexpr int kMaxGroups = sizeof(T) == 8 ? 2 : 5;

// Heatmaps, and sums for their gradient, in packs, with a border of zeros that makes bounds checks
// unnecessary. Either way a chunk of one view is `chunk_packs` long.
//
// Heatmaps are [frame][view][group][pixel]. A warp's load costs a cycle for each cache line that it
// touches, and a warp's voxels lie along the grid's z. So pixels run down the columns in a view
// where z is vertical, and else along the rows.
//
// Sums are [frame][view][chunk][row][column][group], so that a pixel's atomics are side by side.
struct PackedLayout {
  Divisor groups, chunks;
  uint32_t columns, rows, pixels, chunk_packs;
  int64_t maps;

  PackedLayout(const Tensor& heatmaps, int max_groups) {
    const int64_t all_groups = ceil_div<int64_t>(heatmaps.size[2], kPack);
    chunks = Divisor(ceil_div<int64_t>(all_groups, max_groups));
    groups = Divisor(ceil_div<int64_t>(all_groups, chunks.value));
    rows = to_checked_int32(heatmaps.size[3] + 2);
    columns = to_checked_int32(heatmaps.size[4] + 2);
    pixels = to_checked_int32(int64_t{rows} * columns);
    chunk_packs = to_checked_int32(int64_t{pixels} * groups.value);
    maps = heatmaps.size[0] * heatmaps.size[1] * chunks.value;
  }

  int64_t packs() const { return maps * chunk_packs; }
  PK_INLINE int64_t start(int64_t frame_view, int chunk) const {
    return (frame_view * chunks.value + chunk) * chunk_packs;
  }
  // Among the sums, where the border is at -1.
  PK_INLINE uint32_t get_sum_offset(int column, int row) const {
    return ((row + 1) * columns + column + 1) * groups.value;
  }

  // Calls body.template operator()<groups>(), for kernels whose inner loops need it fixed.
  template <int kGroups, class Body>
  void dispatch_groups(Body&& body) const {
    if (groups.value == kGroups) return body.template operator()<kGroups>();
    if constexpr (kGroups > 1) dispatch_groups<kGroups - 1>(body);
  }
};

// A grid's camera for one view.
template <class Real>
struct PreparedView {
  GridView<Real> camera;
  Real weight;       // of channel 0
  int column_major;  // how its heatmaps are packed
};

// A block takes a tile of voxels, a thread each, with z fastest. Being compact, it covers few
// pixels. It computes one slice of them: a chunk of channels, and for Reduce::none a single view.
struct VoxelTiling {
  static constexpr int kVoxels = 256;
  int size[3], side_log2[3];
  Divisor along_y, along_z, per_grid, slices;
  int64_t blocks;

  // Tiles are `length` voxels long in z, or fewer where that would leave many threads idle.
  VoxelTiling(const UnprojectFields& in, int length, int chunk_count)
      : slices(chunk_count * (in.reduce == Reduce::none ? in.heatmaps.size[1] : 1)) {
    for (int axis = 0; axis < 3; ++axis) size[axis] = to_checked_int32(in.shape[axis]);
    while (length > 1 && 4 * ceil_div<int64_t>(size[2], length) * length > 5 * in.shape[2])
      length /= 2;
    side_log2[2] = std::countr_zero<unsigned>(length);
    side_log2[0] = (8 - side_log2[2]) / 2;
    side_log2[1] = 8 - side_log2[2] - side_log2[0];
    const auto along = [&](int axis) {
      return ceil_div<int64_t>(size[axis], 1 << side_log2[axis]);
    };
    // Where the grid is thinner than the tile, as a list of points is, the tile grows along the
    // grid's longest axis instead.
    const int longest = std::ranges::max_element(size) - size;
    for (int axis = 0; axis < 3; ++axis) {
      const int excess = side_log2[axis] - std::bit_width<unsigned>(size[axis] - 1);
      if (excess > 0) side_log2[axis] -= excess, side_log2[longest] += excess;
    }
    along_y = Divisor(along(1));
    along_z = Divisor(along(2));
    per_grid = Divisor(along(0) * along(1) * along(2));
    blocks = in.center.size[0] * slices.value * per_grid.value;
  }

  struct ThreadPosition {
    uint32_t grid, slice, tile;
    int index[3];
    bool inside;
  };

  // Of this thread's voxel.
  PK_DEVICE ThreadPosition locate_thread() const {
    ThreadPosition at;
    at.grid = block_index();
    uint32_t rest = at.tile = per_grid.split_index(at.grid), thread = thread_index();
    at.slice = slices.split_index(at.grid);
    at.inside = true;
    PK_UNROLL
    for (int axis = 2; axis >= 0; --axis) {
      const uint32_t tile = axis == 2   ? along_z.split_index(rest)
                            : axis == 1 ? along_y.split_index(rest)
                                        : rest;
      at.index[axis] = (tile << side_log2[axis]) + (thread & ((1 << side_log2[axis]) - 1));
      at.inside &= at.index[axis] < size[axis];
      thread >>= side_log2[axis];
    }
    return at;
  }
};

// The mean, the sum and `none` are linear in the heatmaps. With one weight for all channels of a
// view, they need no state per channel but the running sum, and take a faster kernel.
inline bool is_linear_reduction(const UnprojectFields& in) {
  const Tensor& weights = in.view_weights;
  return (in.reduce == Reduce::mean || in.reduce == Reduce::sum || in.reduce == Reduce::none) &&
         (!weights || weights.size[2] == 1 || weights.stride[2] == 0);
}

// The kernels index a volume as (P, C, X, Y, Z, V). Only Reduce::none has the last dimension.
inline Tensor move_views_last(Tensor volume) {
  if (volume.ndim == 6) {
    std::rotate(volume.size + 1, volume.size + 2, volume.size + 6);
    std::rotate(volume.stride + 1, volume.stride + 2, volume.stride + 6);
  }
  return volume;
}

}  // namespace pk
