// Threads never add to the same cell: each has its own atlas or its own views of a shared one, and
// a fixed range of the tiles, so the sums are the same on every run.
#include <atomic>
#include <optional>

#include "common/cpu_kernels.h"
#include "unproject/cpu_geometry.h"
#include "unproject/cpu_reduction.h"
#include "unproject/cpu_sparse.h"

namespace pk::PK_ISA {
namespace {

// How much each thread may add to the memory that the gradient's atlases take.
constexpr int64_t kBytesPerThread = 2 << 20;

// The result's gradient, and the outputs. Those that are not needed are None.
struct Gradients {
  const Tensor &volume, &heatmaps, &weights, &points, &projection;

  bool needs_geometry() const { return points || projection; }
};

// What one traversal of the tiles does.
struct Stages {
  bool reads_gradient, scatters, differentiates;
};

template <class T>
struct Scratch {
  Buffer<T> samples;  // an atlas of heatmaps, or a sparse task's table
  std::vector<Buffer<T>> gradients;
};

// One attempt at a task. Nothing reaches the outputs unless the layout's boxes suffice.
template <class T>
class BackwardTask {
 public:
  BackwardTask(int threads, const UnprojectTask<T>& task, const AtlasLayout& layout,
               const Gradients& gradients)
      : threads_(threads), task_(task), layout_(layout), gradients_(gradients) {}

  // Returns false if the layout's boxes were too small.
  bool run(Scratch<T>& scratch) {
    if (!(task_.is_sparse ? run_sparse(scratch) : run_with_atlases(scratch))) return false;
    if (gradients_.weights) write_weight_gradient();
    if (geometry_) geometry_->add_to(threads_, gradients_.points, gradients_.projection);
    return true;
  }

 private:
  bool run_with_atlases(Scratch<T>& scratch) {
    std::optional<Atlas<T>> heatmaps;
    if (!linear_ || gradients_.needs_geometry()) {
      heatmaps.emplace(layout_, task_.group, scratch.samples)
          .pack(threads_, task_.scene.select_maps(task_.in.heatmaps));
    }

    // Partitioning by tile repeats no work, but needs an atlas per part. Where that is too much
    // memory, the views are partitioned too. A task without a heatmap atlas affords one more.
    const int64_t bytes =
        gradients_.heatmaps ? Atlas<T>::size(layout_, task_.group) * sizeof(T) : 1;
    const int team = choose_thread_count(task_.estimate_cycles() - bytes / 16.0, threads_);
    const int64_t max_atlases = (heatmaps ? 1 : 2) + team * kBytesPerThread / bytes;
    const int64_t view_parts = std::min(task_.views, ceil_div(team, max_atlases));
    set_partition(std::min(max_atlases, team / view_parts), view_parts);

    std::vector<Atlas<T>> atlases;
    scratch.gradients.resize(std::max<size_t>(parts_, scratch.gradients.size()));
    for (int64_t part = 0; gradients_.heatmaps && part < parts_; ++part) {
      atlases.emplace_back(layout_, task_.group, scratch.gradients[part]);
    }

    std::atomic<bool> fits = true;
    parallel_for(team, parts_ * view_parts_, [&](int64_t work_item) {
      const auto [part, view_part] = std::div(work_item, view_parts_);
      const Atlas<T>* gradient = gradients_.heatmaps ? &atlases[part] : nullptr;
      if (gradient) gradient->zero(get_views(view_part));
      const auto sampler =
          make_atlas_sampler(task_.in.mode, heatmaps ? &*heatmaps : nullptr, gradient);
      const Stages stages{true, gradient != nullptr, gradients_.needs_geometry()};
      if (!run_tiles(*sampler, stages, part, view_part)) fits = false;
    });
    if (fits && gradients_.heatmaps) {
      Atlas<T>::unpack_sum(threads_, atlases, task_.scene.select_maps(gradients_.heatmaps));
    }
    return fits;
  }

  bool run_sparse(Scratch<T>& scratch) {
    SparseSampler<T> sampler(threads_, task_, layout_, linear_, scratch.samples);
    if (!sampler.sort_samples()) return false;
    linear_ ? sampler.allocate_tables() : sampler.read_heatmaps();
    set_partition(choose_thread_count(task_.estimate_cycles(), threads_), 1);
    const auto run_all_tiles = [&](Stages stages) {
      parallel_for(parts_, parts_, [&](int64_t part) { run_tiles(sampler, stages, part, 0); });
    };
    run_all_tiles({.reads_gradient = true, .scatters = true, .differentiates = false});
    if (gradients_.heatmaps) sampler.write_gradient(gradients_.heatmaps);
    if (geometry_) {
      sampler.compute_position_gradients();
      run_all_tiles({.reads_gradient = false, .scatters = false, .differentiates = true});
    }
    return true;
  }

  void set_partition(int64_t parts, int64_t view_parts) {
    parts_ = parts, view_parts_ = view_parts;
    if (gradients_.weights) weight_parts_.resize(parts * task_.channel_weights.size());
    if (gradients_.needs_geometry()) {
      geometry_.emplace(task_, parts, view_parts, bool(gradients_.points));
    }
  }
  Range get_views(int64_t view_part) const {
    return partition_range(task_.views, view_parts_, view_part);
  }

  // One thread's part. Returns false if the layout's boxes were too small.
  bool run_tiles(const Sampler<T>& sampler, Stages stages, int64_t part, int64_t view_part) {
    const Tiling<T>& tiling = task_.tiling;
    const Tensor volume = task_.scene.select_volume(gradients_.volume);
    const Range views = get_views(view_part);
    const Range tiles = partition_range(tiling.count_tiles(), parts_, part);
    const int batch_runs = choose_batch_runs(task_.group);
    const bool sums_weights = stages.reads_gradient && gradients_.weights;
    Locator<T> locator(task_, layout_,
                       {{0, task_.views}, linear_, stages.differentiates, sampler.get_atlases()});
    BatchReducer<T> reducer(task_, linear_);
    Prefetcher prefetcher;
    std::optional<typename GeometrySums<T>::Accumulator> geometry;
    if (stages.differentiates) geometry.emplace(*geometry_, part, view_part, views);
    // Lanes beyond a tile's end add to the dummy cells, and must not be subnormal, which is slow.
    const TileBuffer<T> buffer(task_);
    buffer.zero();

    const auto run_batch = [&](int first_run) {
      const Batch<T> batch = locator.get_batch(first_run, batch_runs);
      const Range indices = batch.find_views(views);
      if (indices.size() == 0) return;
      VoxelValues<T> grads{};
      if (stages.reads_gradient && linear_) {
        grads = reducer.scale_gradient(batch, buffer.get_values());
      } else if (stages.reads_gradient) {
        sampler.sample(batch, reducer.get_samples());
        grads = reducer.backpropagate(batch, buffer.get_values(), sums_weights);
      }
      if (stages.scatters) sampler.scatter(batch, indices, grads);
      if (geometry) {
        sampler.differentiate(batch, indices, grads, geometry->get_position_gradients(first_run));
      }
    };
    for (int64_t index = tiles.begin; index < tiles.end; ++index) {
      const Tile tile = tiling.get_tile(index);
      const int64_t block_count = locator.start_tile(tile);
      if (stages.reads_gradient) buffer.read(volume, tile);
      if (stages.reads_gradient && index + 1 < tiles.end) {
        prefetcher.reset(tiling, volume, tiling.get_tile(index + 1),
                         {task_.group.vector_channels, task_.group.tail_channels},
                         block_count * kBlockRuns / batch_runs);
      }
      for (int64_t block = 0; block < block_count; ++block) {
        if (!locator.locate_block(block)) return false;
        for (int first = 0; first < locator.count_runs(); first += batch_runs) {
          prefetcher.advance();
          run_batch(first);
        }
        if (geometry) geometry->add_block(locator);
      }
      if (geometry) geometry->finish_tile(tile);
      if (sums_weights) {
        reducer.flush_weight_gradient(views, &weight_parts_[part * task_.channel_weights.size()]);
      }
    }
    return true;
  }

  void write_weight_gradient() const {
    const Scene<T>& scene = task_.scene;
    for (int64_t view = 0; view < task_.views; ++view) {
      task_.for_each_channel([&](int64_t channel, int64_t offset) {
        double total = 0;
        for (size_t at = view * task_.group.count_values() + offset; at < weight_parts_.size();
             at += task_.channel_weights.size()) {
          total += weight_parts_[at];
        }
        gradients_.weights.template at<T>(scene.frame, scene.first_view + view, channel) =
            total * task_.in.template get_weight_scale<T>(scene.frame, channel);
      });
    }
  }

  const int threads_;
  const UnprojectTask<T>& task_;
  const AtlasLayout& layout_;
  const Gradients& gradients_;
  // Whether the samples' gradient is independent of the samples.
  const bool linear_ = task_.is_linear() && !gradients_.weights;
  int64_t parts_ = 1, view_parts_ = 1;
  std::vector<double> weight_parts_;  // each is laid out as the task's channel_weights
  std::optional<GeometrySums<T>> geometry_;
};

}  // namespace

void unproject_backward(int threads, const GeneralUnprojectInputs& in, const Tensor& grad,
                        const Tensor& grad_heatmaps, const Tensor& grad_weights,
                        const Tensor& grad_points, const Tensor& grad_projection) {
  const auto grids = group_grids_by_frame(in);
  for (const Tensor* output : {&grad_heatmaps, &grad_weights, &grad_points, &grad_projection}) {
    if (*output) zero_elements(threads, *output, {0, count_elements(*output)});
  }
  const Gradients gradients{grad, grad_heatmaps, grad_weights, grad_points, grad_projection};
  dispatch_real(grad.dtype, [&]<class T>() {
    const auto run = [&](const UnprojectTask<T>& task, int team, Scratch<T>& scratch) {
      task.run_with_layout([&](const AtlasLayout& layout) {
        return BackwardTask<T>(team, task, layout, gradients).run(scratch);
      });
    };
    const auto is_sparse = [&](const Scene<T>& scene) {
      return is_sparse_scene(scene, grad_weights ? scene.views : 1, true);
    };
    // The tasks of a frame add to the same elements of the geometry's gradient.
    for_each_task<T, Scratch<T>>(threads, make_scenes<T>(threads, in, grids),
                                 gradients.needs_geometry(), is_sparse, run);
  });
}

}  // namespace pk::PK_ISA
