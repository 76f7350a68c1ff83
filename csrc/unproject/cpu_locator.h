// From a tile's voxels to cells of an atlas, a block of runs at a time.
#pragma once

#include "unproject/cpu_interior.h"
#include "unproject/cpu_task.h"

namespace pk::PK_ISA {

// Runs that are projected together. Short loops over independent runs keep the processor busy,
// where one run's projection is a long chain of dependent instructions.
constexpr int kBlockRuns = 8;

// Where one view reads the voxels of a run. Those that it does not read point to its dummy cell.
template <class T>
struct Taps {
  Vec<T> weight[4];  // upper left, upper right, lower left, lower right
  Vec<int32_t, kLanes<T>> cell;
  Mask<Vec<T>> takes_part;  // in the reduction: with a padding mode, even if nothing is read
};

// Consecutive runs of a block. A view's `index` is its position in `views`.
template <class T>
struct Batch {
  const Tile& tile;
  int run_count;
  const int32_t* offsets;          // of each run in the tile
  const Vec<T>* scales;            // if linear: what each voxel's sum is multiplied by
  std::span<const int32_t> views;  // those that take part in any voxel of the block
  bool is_complete;                // whether they all take part in every voxel
  const Taps<T>* taps;
  int64_t taps_pitch;

  std::span<const Taps<T>> get_taps(int run) const {
    return {taps + run * taps_pitch, views.size()};
  }

  // The indices of the views in `range`.
  Range find_views(Range range) const {
    const auto find = [&](int64_t view) {
      return std::ranges::lower_bound(views, view) - views.begin();
    };
    return {find(range.begin), find(range.end)};
  }
};

// One thread's traversal of tiles.
template <class T>
class Locator {
  using V = Vec<T>;

 public:
  struct Options {
    Range views;
    bool folds_weights;                           // whether the taps include the views' weights
    bool keeps_positions = false;                 // for get_position
    std::array<const Atlas<T>*, 2> prefetched{};  // those that will be accessed, or null
  };

  Locator(const UnprojectTask<T>& task, const AtlasLayout& layout, Options options);

  // Returns the tile's number of blocks.
  int64_t start_tile(const Tile& tile);
  // Returns false if a sample fell outside its box, and was left out.
  bool locate_block(int64_t block_index);

  // These describe the last block.
  int count_runs() const { return run_count_; }
  Batch<T> get_batch(int first_run = 0, int max_run_count = kBlockRuns) const {
    return {tile_,
            std::min(max_run_count, run_count_ - first_run),
            offsets_ + first_run,
            scales_ + first_run,
            {views_.data(), view_count_},
            is_complete_,
            &taps_[first_run * options_.views.size()],
            options_.views.size()};
  }
  Point<V> get_point(int run) const { return {points_[0][run], points_[1][run], points_[2][run]}; }
  const Projection<V>& get_position(int64_t index, int run) const {
    return positions_[index * kBlockRuns + run];
  }

 private:
  struct Start {
    int32_t plane, voxel;
  };

  void plan_runs(const Tile& tile);
  void load_points(const Start* starts);
  const GridView<T>& get_camera(int64_t view) const {
    return task_.scene.cameras[tile_.slot * task_.views + view];
  }
  void project_block(int64_t view);
  void prefetch_cells(const Atlas<T>& atlas) const;
  bool add_interior_taps(int64_t view, Projection<V>* positions);
  bool add_edge_taps(int64_t view, const Start* starts, Projection<V>* positions);

  const UnprojectTask<T>& task_;
  const AtlasLayout& layout_;
  Options options_;
  std::vector<Interior<T>> interiors_;
  Buffer<T> coordinates_;  // i, j and k of the tile's voxels
  Buffer<Taps<T>> taps_;   // by run, then index of the view
  Buffer<Projection<V>> positions_;
  std::vector<int32_t> views_;

  Tile tile_{};
  Start order_[kTilePlanes * kTileVoxels / kLanes<T> + kBlockRuns];
  int64_t tile_run_count_ = 0;

  V points_[3][kBlockRuns], scales_[kBlockRuns];
  Projection<V> rays_[kBlockRuns];  // in the current view
  int32_t offsets_[kBlockRuns];
  int run_count_ = 0;
  size_t view_count_ = 0;
  bool is_complete_ = true, fits_ = true;
};

}  // namespace pk::PK_ISA
