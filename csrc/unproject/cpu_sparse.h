// Sampling without an atlas, for scenes with far fewer voxels than pixels.
//
// Each view's samples are sorted by row. The heatmaps are then traversed once, in memory order, and
// only the pixels in use are converted, a row at a time. The tiles read or write tables with one
// cell per voxel.
#pragma once

#include "unproject/cpu_sampling.h"

namespace pk::PK_ISA {

// Whether sorting a scene's samples takes less time than atlases, and its tables less memory than
// its boxes. A linear task has `linear_table_count` tables, or as many as views if that is fewer.
template <class T>
bool is_sparse_scene(const Scene<T>& scene, int64_t linear_table_count, bool is_backward) {
  const GeneralUnprojectInputs& in = scene.in;
  double pixels = 0;
  for (const Box& box : scene.boxes) pixels += box.x.size() * box.y.size();
  const double voxels = scene.tiling.count_voxels();
  const bool is_linear =
      (in.reduce == Reduce::mean || in.reduce == Reduce::sum || in.reduce == Reduce::none) &&
      (!in.view_weights || in.view_weights.stride[2] == 0);
  if (voxels * (is_linear ? std::min(linear_table_count, scene.views) : scene.views) > pixels)
    return false;

  // The measured number of samples per pixel at which both take the same time. It halves at
  // kHalfChannels, for the fixed cost of a sample. Tail channels are far cheaper in an atlas.
  constexpr double kWideDensity = 0.4, kHalfChannels = 8, kTailDensity = 0.005;
  // Gradient atlases are zeroed and summed too. Scattered points miss the cache in an atlas.
  constexpr double kBackwardFactor = 2.5, kScatteredFactorPerChannel = 0.1;
  const int64_t channels = in.heatmaps.size[2];
  double density = channels <= ChannelGroup<T>::kMaxTailChannels
                       ? kTailDensity * channels
                       : kWideDensity * channels / (channels + kHalfChannels);
  if (is_backward) density *= kBackwardFactor;
  // Each group's atlas would fetch a short piece of every channels-last pixel.
  constexpr double kSplitPixelFactor = 2.2;
  const bool splits_pixels =
      in.heatmaps.stride[2] == 1 && ChannelGroup<T>::partition(channels).size() > 2;
  if (splits_pixels) density *= kSplitPixelFactor;
  if (scene.is_scattered()) density *= std::max(1.0, kScatteredFactorPerChannel * channels);
  return voxels * scene.views < density * pixels;
}

template <class T>
class SparseSampler final : public Sampler<T> {
 public:
  SparseSampler(int threads, const UnprojectTask<T>& task, const AtlasLayout& layout, bool linear,
                Buffer<T>& table);

  // Call this first. Returns false if the layout's boxes are too small.
  bool sort_samples();
  // Then one of these. The first fills the tables, for `sum` and `sample`. The second only makes
  // room for `scatter`. A task that is not linear has one table per view, whatever `linear_count`.
  void read_heatmaps();
  void allocate_tables(int64_t linear_count = 1);
  // These two take the gradients that `scatter` has put in the table. The second precedes
  // `differentiate`.
  void write_gradient(const Tensor& grad_heatmaps) const;
  void compute_position_gradients();

  void sum(const Batch<T>& batch, VoxelValues<T> tile) const override;
  void sample(const Batch<T>& batch, VoxelValues<T> samples) const override;
  void scatter(const Batch<T>& batch, Range indices, VoxelValues<T> grads) const override;
  void differentiate(const Batch<T>& batch, Range indices, VoxelValues<T>,
                     PositionGradient<Vec<T>>* out) const override;

 private:
  struct Sample {
    T weight[4];
    int64_t voxel;
    int32_t row, column;  // of its upper left pixel, in the box
  };
  struct SortedSamples {
    Buffer<Sample> samples;
    std::vector<int64_t> row_starts;
  };
  struct RowScratch;

  T* get_cell(int64_t table, int64_t voxel) const {
    return tables_ + (table * voxel_count_ + voxel) * cell_size_;
  }
  T* fetch_cell(int64_t table, const Sample& sample, int64_t row) const;
  bool sort_view(int64_t view);
  std::span<const Sample> get_samples(int64_t view, Range rows) const;
  template <class Visit>
  void for_each_row_range(int64_t parts, Visit visit) const;
  template <class Visit>
  void for_each_row(const Tensor& maps, int64_t view, Range rows, Range sample_rows,
                    RowScratch& scratch, Visit visit) const;
  template <class Visit>
  void for_each_pixel_pair(int64_t parts, Visit visit) const;

  const UnprojectTask<T>& task_;
  const AtlasLayout& layout_;
  const bool linear_, is_nearest_;
  const int64_t voxel_count_, cell_size_;
  const int threads_;
  Buffer<T>& table_buffer_;
  T* tables_ = nullptr;
  int64_t table_count_ = 0;
  std::vector<SortedSamples> sorted_;
  Buffer<PositionGradient<T>> position_gradients_;  // by view, then voxel
};

}  // namespace pk::PK_ISA
