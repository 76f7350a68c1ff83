// The partition of unproject's work among threads: a task is one scene and one group of channels.
#pragma once

#include <numeric>

#include "unproject/cpu_scene.h"

namespace pk::PK_ISA {

template <class T>
struct UnprojectTask {
  UnprojectTask(const Scene<T>& scene, const ChannelGroup<T>& group, bool is_sparse)
      : scene(scene), group(group), is_sparse(is_sparse) {
    for (int64_t view = 0; view < views; ++view) {
      // A camera of size 0 is padding, which sees nothing even with a padding mode.
      const T(&image_size)[2] = scene.cameras[view].image_size;
      const bool exists = image_size[0] > 0 && image_size[1] > 0;
      if (!exists) view_weights[view] = 0;
      if (!exists || !in.view_weights) continue;
      const auto get_weight = [&](int64_t channel) {
        return in.get_scaled_weight<T>(scene.frame, scene.first_view + view, channel);
      };
      view_weights[view] = get_weight(get_channel(0));
      bool is_shared = true;
      for_each_channel([&](int64_t channel, int64_t offset) {
        const T weight = channel_weights[view * group.count_values() + offset] =
            get_weight(channel);
        is_shared &= weight == view_weights[view];
      });
      if (!is_shared) has_shared_weights = false, view_weights[view] = 1;
    }
  }

  bool is_absent(int64_t view) const { return view_weights[view] == 0; }
  // Whether the result is a sum of pixels times weights that all channels share.
  bool is_linear() const {
    return has_shared_weights && (reduce == Reduce::mean || reduce == Reduce::sum);
  }
  double estimate_cycles() const {
    return 4.0 * tiling.count_voxels() * views * (group.count_vectors() + 1);
  }

  // Calls `visit(channel, its offset among a voxel's values)`.
  template <class Visit>
  void for_each_channel(Visit visit) const {
    for (int64_t i = 0; i < group.vector_channels.size(); ++i) visit(get_channel(i), i);
    for (int64_t i = group.cell_size(); i < group.count_values(); ++i) visit(get_channel(i), i);
  }

  // Calls `attempt(layout)` with boxes that should hold every sample. If it returns false because
  // distortion moved one out of its box, it is called again with whole heatmaps.
  template <class Attempt>
  void run_with_layout(Attempt attempt) const {
    for (const bool whole : {false, true}) {
      std::vector<Box> boxes(views);
      for (int64_t view = 0; view < views; ++view) {
        if (!is_absent(view)) boxes[view] = whole ? scene.get_full_box() : scene.boxes[view];
      }
      if (attempt(AtlasLayout(std::move(boxes)))) return;
    }
  }

  const Scene<T>& scene;
  const ChannelGroup<T> group;
  const bool is_sparse;  // whether it goes through cpu_sparse.h, without an atlas
  const GeneralUnprojectInputs& in = scene.in;
  const Tiling<T>& tiling = scene.tiling;
  const int64_t views = scene.views;
  const Reduce reduce = in.reduce == Reduce::none ? Reduce::sum : in.reduce;
  std::vector<T> view_weights = std::vector<T>(views, 1);  // 1 where the channels' differ
  std::vector<T> channel_weights = std::vector<T>(views * group.count_values(), 1);
  bool has_shared_weights = true;

 private:
  int64_t get_channel(int64_t offset) const {
    const int64_t tail_index = offset - group.cell_size();
    return tail_index < 0 ? group.vector_channels.begin + offset
                          : group.tail_channels.begin + tail_index;
  }
};

// Zeroes part of a tensor without gaps between its elements, in memory order.
inline void zero_elements(int threads, const Tensor& tensor, Range elements) {
  const int64_t element_size = get_element_size(tensor.dtype),
                bytes = elements.size() * element_size;
  threads = choose_thread_count(bytes / 16.0, threads);
  parallel_for(threads, threads, [&](int64_t part) {
    const Range range = partition_range(bytes, threads, part, kCacheLine);
    std::memset(tensor.data<char>() + elements.begin * element_size + range.begin, 0, range.size());
  });
}

inline int64_t count_elements(const Tensor& tensor) {
  return std::accumulate(tensor.size, tensor.size + tensor.ndim, int64_t{1}, std::multiplies{});
}

// Calls `run(task, its thread count, scratch)`. If there are enough tasks, each takes one thread.
// With `frames_in_order`, the tasks of one frame run one after another. A scene for which
// `is_sparse_scene(scene)` is true has one task with all channels.
template <class T, class Scratch, class IsSparse, class Run>
void for_each_task(int threads, const std::vector<Scene<T>>& scenes, bool frames_in_order,
                   IsSparse is_sparse_scene, Run run) {
  struct Entry {
    const Scene<T>* scene;
    ChannelGroup<T> group;
    bool is_sparse;
  };
  if (scenes.empty()) return;
  const int64_t channels = scenes[0].in.heatmaps.size[2];
  const auto groups = ChannelGroup<T>::partition(channels);
  std::vector<Entry> entries;
  std::vector<Range> sequences;  // of entries that one thread or team runs
  const auto add = [&](const Scene<T>& scene, const ChannelGroup<T>& group, bool is_sparse) {
    const int64_t index = entries.size();
    if (!frames_in_order || index == 0 || entries.back().scene->frame != scene.frame) {
      sequences.push_back({index, index});
    }
    entries.push_back({&scene, group, is_sparse});
    ++sequences.back().end;
  };
  for (const Scene<T>& scene : scenes) {
    if (is_sparse_scene(scene)) {
      add(scene, {{0, channels}, {}}, true);
    } else {
      for (const ChannelGroup<T>& group : groups) add(scene, group, false);
    }
  }

  size_t total = 0, largest = 0;
  for (const Range sequence : sequences) {
    const size_t grid_count = entries[sequence.begin].scene->tiling.grids.size();
    total += grid_count, largest = std::max(largest, grid_count);
  }
  const bool even = total == largest * sequences.size() && sequences.size() % threads == 0;
  const bool thread_per_task = even || total >= 4 * largest * threads;
  parallel_for(
      thread_per_task ? threads : 1, sequences.size(), [] { return Scratch{}; },
      [&](int64_t work_item, Scratch& scratch) {
        for (int64_t i = sequences[work_item].begin; i < sequences[work_item].end; ++i) {
          const UnprojectTask<T> task(*entries[i].scene, entries[i].group, entries[i].is_sparse);
          run(task, thread_per_task ? 1 : threads, scratch);
        }
      });
}

}  // namespace pk::PK_ISA
