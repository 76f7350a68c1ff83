// A Gaussian is the outer product of two profiles, so a pixel costs no exponential, and is visited
// only inside the box where neither profile is 0.
#pragma once

#include <span>
#include <vector>

#include "common/cpu_kernels.h"
#include "common/cpu_matrix.h"
#include "common/cpu_unrolled.h"
#include "render_heatmaps/gaussian.h"

namespace pk::PK_ISA {

// Rows are processed in bands of about this size, which stay in the L1 cache.
constexpr int64_t kBandBytes = 16 << 10;

constexpr int kMaxStripVectors = 4;

struct HeatmapIndex {
  int64_t frame, view, joint;

  // Of the heatmap's part of a tensor that starts with (B, V), and has the joints at `joint_dim`.
  int64_t get_offset(const Tensor& tensor, int joint_dim) const {
    return frame * tensor.stride[0] + view * tensor.stride[1] + joint * tensor.stride[joint_dim];
  }
};

template <class T>
struct GaussianBox {
  GaussianKeypoint<T> keypoint;
  int64_t person;
  Range x, y;                      // x begins at a multiple of the vector length
  const T *profile_x, *profile_y;  // of peak 1, indexed by pixel

  // A pixel's value is this times `profile_x`. Backward relies on that one order of the products.
  PK_INLINE Vec<T> evaluate_row(int64_t row) const {
    return splat(profile_y[row]) * keypoint.confidence;
  }

  // Calls `visit(x, vector count)` for strips of columns that cover the box. The count is a
  // compile-time constant, so that a strip's profile and sums stay in registers down its rows.
  template <class Visit>
  PK_INLINE void for_each_strip(Visit visit) const {
    for (int64_t left = x.begin; left < x.end; left += kMaxStripVectors * kLanes<T>) {
      dispatch_constant<kMaxStripVectors>(ceil_div(x.end - left, kLanes<T>),
                                          [&](auto count) PK_INLINE_LAMBDA { visit(left, count); });
    }
  }
};

// Takes the maximum into `band`, which holds `rows` of the heatmap. `box` is a copy, so that stores
// to `band` cannot alias it.
template <class T>
void draw_box(const GaussianBox<T> box, Range rows, T* band, int64_t pitch) {
  constexpr int n = kLanes<T>;
  const Range y = intersect_ranges(box.y, rows);
  box.for_each_strip([&](int64_t x, auto count) PK_INLINE_LAMBDA {
    Vec<T> profile_x[count];
    PK_UNROLL_HOST
    for (int i = 0; i < count; ++i) profile_x[i] = load(box.profile_x + x + i * n);
    T* pixels = &band[(y.begin - rows.begin) * pitch + x];
    for (int64_t row = y.begin; row < y.end; ++row, pixels += pitch) {
      const Vec<T> row_value = box.evaluate_row(row);
      PK_UNROLL_HOST
      for (int i = 0; i < count; ++i) {
        const int64_t lanes = i < count - 1 ? n : pitch - x - i * n;
        store_first(pixels + i * n,
                    vector_max(load_first(pixels + i * n, lanes), row_value * profile_x[i]), lanes);
      }
    }
  });
}

// The offsets of a vector of pixels from `center`, in sigmas.
template <class T>
PK_INLINE Vec<T> compute_offsets(int64_t first_pixel, T center, T sigma) {
  return (lane_indices<T>() + T(first_pixel) - center) / sigma;
}

// One thread's scratch, which holds the boxes of one heatmap at a time.
template <class T>
class GaussianBoxBuilder {
 public:
  GaussianBoxBuilder(const Tensor& keypoints, const Tensor& sigmas, T sigma, int64_t height,
                     int64_t width)
      : keypoints_(keypoints),
        sigmas_(sigmas),
        sigma_(sigma),
        height_(height),
        width_(width),
        profile_size_(pad_to_lanes<T>(width) + pad_to_lanes<T>(height) + n),
        points_(3 * keypoints.size[2] + n),
        profiles_(keypoints.size[2] * profile_size_) {}

  // The boxes that are not empty, in order of person. They last until the next call.
  std::span<const GaussianBox<T>> build(HeatmapIndex map) {
    read_matrix(make_matrix(keypoints_, 2, 4).shifted(map.get_offset(keypoints_, 3)),
                points_.data(), 3);
    boxes_.clear();
    for (int64_t person = 0; person < keypoints_.size[2]; ++person) {
      const T* point = &points_[3 * person];
      // For sigmas of (B, V, N), the absent dimension has a stride of 0.
      const T sigma = sigmas_ ? sigmas_.at<T>(map.frame, map.view, person, map.joint) : sigma_;
      const GaussianKeypoint<T> keypoint{point[0], point[1], point[2], sigma};
      if (keypoint.is_valid()) add_box(keypoint, person);
    }
    return boxes_;
  }

 private:
  static constexpr int n = kLanes<T>;

  static void fill_profile(T* profile, Range pixels, T center, T sigma) {
    constexpr T kTail = kTailSigmas * kTailSigmas;
    for (int64_t first = pixels.begin; first < pixels.end; first += n) {
      const Vec<T> offsets = compute_offsets(first, center, sigma), squared = offsets * offsets;
      const Vec<T> power = (squared < kTail ? squared : 0) * (-std::numbers::log2e_v<T> / 2);
      store(profile + first, squared < kTail ? vector_exp2<T>(power) : 0);
    }
  }

  void add_box(const GaussianKeypoint<T>& keypoint, int64_t person) {
    Range x = keypoint.template get_support<Range>(keypoint.x, width_);
    const Range y = keypoint.template get_support<Range>(keypoint.y, height_);
    if (x.size() == 0 || y.size() == 0) return;
    x.begin = x.begin / n * n;
    T* profile_x = &profiles_[boxes_.size() * profile_size_];
    T* profile_y = profile_x + pad_to_lanes<T>(width_);
    fill_profile(profile_x, x, keypoint.x, keypoint.sigma);
    fill_profile(profile_y, y, keypoint.y, keypoint.sigma);
    boxes_.push_back({keypoint, person, x, y, profile_x, profile_y});
  }

  const Tensor &keypoints_, &sigmas_;
  const T sigma_;
  const int64_t height_, width_, profile_size_;
  Buffer<T> points_, profiles_;
  std::vector<GaussianBox<T>> boxes_;
};

// Calls `run(HeatmapIndex, state)` for each heatmap, with a `state` per thread from `prepare()`.
template <class Prepare, class Run>
void for_each_heatmap(int threads, const Tensor& heatmaps, int64_t people, Prepare prepare,
                      Run run) {
  const int64_t* size = heatmaps.size;
  const int64_t views = size[1], joints = size[2], maps = size[0] * views * joints;
  threads = choose_thread_count(maps * (size[3] * size[4] / 4.0 + 200 * people), threads);
  const int64_t tasks = std::min<int64_t>(maps, 4 * threads);
  parallel_for(threads, tasks, prepare, [&](int64_t task, auto& state) {
    const Range range = partition_range(maps, tasks, task);
    for (int64_t map = range.begin; map < range.end; ++map) {
      run(HeatmapIndex{map / joints / views, map / joints % views, map % joints}, state);
    }
  });
}

}  // namespace pk::PK_ISA
