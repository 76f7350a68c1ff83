#include <atomic>
#include <optional>

#include "common/cpu_kernels.h"
#include "unproject/cpu_reduction.h"
#include "unproject/cpu_sparse.h"

namespace pk::PK_ISA {
namespace {

// Up to this size each thread packs its own atlas, unless that would dominate its work. It takes
// less time than fetching the other threads' parts from their caches.
constexpr int64_t kMaxPrivateAtlasBytes = 3 << 19;

// One thread's part of a task.
template <class T>
class TileFiller {
 public:
  TileFiller(const UnprojectTask<T>& task, const AtlasLayout& layout, const Sampler<T>& sampler,
             const Tensor& volume)
      : task_(task),
        sampler_(sampler),
        volume_(task.scene.select_volume(volume)),
        locator_(task, layout,
                 {.views = {0, task.views},
                  .folds_weights = task.is_linear(),
                  .prefetched = sampler.get_atlases()}),
        buffer_(task) {
    if (!task.is_linear()) reducer_.emplace(task, false);
  }

  // Returns false if the layout's boxes were too small.
  bool fill_tile(const Tile& tile) {
    const int batch_runs = choose_batch_runs(task_.group);
    const int64_t block_count = locator_.start_tile(tile);
    prefetcher_.reset(task_.tiling, volume_, tile,
                      {task_.group.vector_channels, task_.group.tail_channels},
                      block_count * kBlockRuns / batch_runs);
    for (int64_t block = 0; block < block_count; ++block) {
      if (!locator_.locate_block(block)) return false;
      for (int first = 0; first < locator_.count_runs(); first += batch_runs) {
        prefetcher_.advance();
        const Batch<T> batch = locator_.get_batch(first, batch_runs);
        if (reducer_) {
          sampler_.sample(batch, reducer_->get_samples());
          reducer_->reduce(batch, buffer_.get_values());
        } else {
          sampler_.sum(batch, buffer_.get_values());
        }
      }
    }
    buffer_.write(volume_, tile);
    return true;
  }

 private:
  const UnprojectTask<T>& task_;
  const Sampler<T>& sampler_;
  const Tensor volume_;
  Locator<T> locator_;
  TileBuffer<T> buffer_;
  std::optional<BatchReducer<T>> reducer_;
  Prefetcher prefetcher_;
};

// Calls `with_sampler(fill)` on each thread, which must call `fill(sampler)`. Returns false if the
// layout's boxes were too small.
template <class T, class WithSampler>
bool fill_grids(int threads, const UnprojectTask<T>& task, const AtlasLayout& layout,
                const Tensor& volume, WithSampler with_sampler) {
  const int64_t tile_count = task.tiling.count_tiles();
  const int64_t team = std::min<int64_t>(threads, tile_count);
  // Each thread has its own range of tiles, whose pixels are in its cache. Then it helps the
  // others.
  struct alignas(kCacheLine) Queue {
    std::atomic<int64_t> done = 0;
  };
  std::vector<Queue> queues(team);
  std::atomic<bool> fits = true;
  parallel_for(team, team, [&](int64_t thread) {
    with_sampler([&](const Sampler<T>& sampler) {
      TileFiller<T> filler(task, layout, sampler, volume);
      for (int64_t i = 0; i < team; ++i) {
        const int64_t part = (thread + i) % team;
        const Range tiles = partition_range(tile_count, team, part);
        for (int64_t index; fits && (index = tiles.begin + queues[part].done++) < tiles.end;) {
          if (!filler.fill_tile(task.tiling.get_tile(index))) fits = false;
        }
      }
    });
  });
  return fits;
}

template <class T>
bool run_forward_task(int threads, const UnprojectTask<T>& task, const AtlasLayout& layout,
                      Buffer<T>& scratch, const Tensor& volume) {
  const int team = choose_thread_count(task.estimate_cycles(), threads);
  if (task.is_sparse) {
    SparseSampler<T> sampler(threads, task, layout, task.is_linear(), scratch);
    if (!sampler.sort_samples()) return false;
    sampler.read_heatmaps();
    return fill_grids(team, task, layout, volume, [&](auto fill) { fill(sampler); });
  }
  const Tensor heatmaps = task.scene.select_maps(task.in.heatmaps);
  std::optional<Atlas<T>> shared;
  const int64_t size = Atlas<T>::size(layout, task.group);
  const bool is_private =
      size * sizeof(T) <= kMaxPrivateAtlasBytes && size / 2 < task.estimate_cycles() / team;
  if (!is_private) shared.emplace(layout, task.group, scratch).pack(threads, heatmaps);
  return fill_grids(team, task, layout, volume, [&](auto fill) {
    Buffer<T> buffer;
    const Atlas<T> atlas = shared ? *shared : Atlas<T>(layout, task.group, buffer);
    if (!shared) atlas.pack(1, heatmaps);
    fill(*make_atlas_sampler<T>(task.in.mode, &atlas, nullptr));
  });
}

}  // namespace

void unproject_forward(int threads, const GeneralUnprojectInputs& in, const Tensor& volume) {
  const auto grids = group_grids_by_frame(in);
  // In either memory format, a grid's values are one block.
  const int64_t grid_size = count_elements(volume) / volume.size[0];
  for (const int64_t padding : grids.back()) {
    zero_elements(threads, volume, {padding * grid_size, (padding + 1) * grid_size});
  }
  dispatch_real(volume.dtype, [&]<class T>() {
    const auto run = [&](const UnprojectTask<T>& task, int team, Buffer<T>& scratch) {
      task.run_with_layout([&](const AtlasLayout& layout) {
        return run_forward_task(team, task, layout, scratch, volume);
      });
    };
    const auto is_sparse = [&](const Scene<T>& scene) {
      return is_sparse_scene(scene, threads, false);
    };
    for_each_task<T, Buffer<T>>(threads, make_scenes<T>(threads, in, grids), false, is_sparse, run);
  });
}

}  // namespace pk::PK_ISA
