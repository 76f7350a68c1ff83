// A thread takes a few pixels of one column, so that they share each person's profile in x.
#include "common/simt.h"
#include "render_heatmaps/gaussian.h"

namespace pk {
namespace {

constexpr int kBlockThreads = 128, kRows = 8;

template <class Real>
PK_DEVICE Real compute_offset(uint32_t pixel, Real center, Real sigma) {
  return (Real(pixel) - center) / sigma;
}

template <class Real>
PK_DEVICE Real evaluate_profile(uint32_t pixel, Real center, Real sigma) {
  const Real offset = compute_offset(pixel, center, sigma), squared = offset * offset;
  return squared < kTailSigmas * kTailSigmas ? ScalarExp::exp_product(Real(-0.5), squared) : 0;
}

// Sigmas of (B, V, N) suit either kJointSigmas: the absent dimension has a stride of 0.
template <class T, bool kJointSigmas, class Real>
PK_DEVICE GaussianKeypoint<Real> load_keypoint(const Tensor& keypoints, const Tensor& sigmas,
                                               const Real& sigma, uint32_t frame, uint32_t view,
                                               int64_t person, uint32_t joint) {
  const auto load_value = [&](int i) {
    return Real(keypoints.at<T>(frame, view, person, joint, i));
  };
  return {load_value(0), load_value(1), load_value(2),
          sigmas ? sigmas.at<Real>(frame, view, person, kJointSigmas ? joint : 0) : sigma};
}

template <class T, bool kJointSigmas>
struct RenderHeatmapsKernel {
  using Real = RealOf<T>;
  static constexpr int kThreads = kBlockThreads, kMinBlocks = 4;
  struct Shared {};

  Tensor keypoints, sigmas;
  Real sigma;
  T* heatmaps;
  Divisor blocks_per_map, width, joints, views;
  uint32_t height;

  PK_DEVICE void operator()(Shared&) const {
    uint32_t map = block_index();
    uint32_t band = blocks_per_map.split_index(map) * kThreads + thread_index(), frame = map;
    const uint32_t x = width.split_index(band), top = band * kRows;
    const uint32_t joint = joints.split_index(frame), view = views.split_index(frame);
    if (top >= height) return;

    Real values[kRows] = {};
    for (int64_t person = 0; person < keypoints.size[2]; ++person) {
      const auto keypoint =
          load_keypoint<T, kJointSigmas>(keypoints, sigmas, sigma, frame, view, person, joint);
      const Real profile_x =
          keypoint.is_valid() ? evaluate_profile(x, keypoint.x, keypoint.sigma) : 0;
      if (profile_x == 0) continue;
      PK_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Real profile_y =
            keypoint.confidence * evaluate_profile(top + row, keypoint.y, keypoint.sigma);
        values[row] = max_value(values[row], profile_y * profile_x);
      }
    }
    T* pixel = heatmaps + (int64_t{map} * height + top) * width.value + x;
    PK_UNROLL
    for (int row = 0; row < kRows; ++row, pixel += width.value) {
      if (top + row < height) *pixel = T(values[row]);
    }
  }
};

// One block per keypoint, which reads the gradient only inside that keypoint's box, and evaluates
// the other people there again. Its sums have a fixed order, so they repeat exactly.
template <class T>
struct RenderHeatmapsBackward {
  using Real = RealOf<T>;
  static constexpr int kThreads = kBlockThreads, kMinBlocks = sizeof(T) == 8 ? 2 : 4;
  // The last reduction takes one warp, with this many lanes for each GradientSum.
  static constexpr int kLanesPerSum = kWarp / kGradientSumCount;
  struct Shared {
    Real sums[kGradientSumCount][kThreads + kLanesPerSum];  // padded against bank conflicts
  };
  struct PixelRange {
    uint32_t begin, end;
  };

  Tensor keypoints, sigmas, grad;
  Real sigma;
  T* grad_keypoints;
  Real* grad_sigmas;
  Divisor joints, people, views;

  PK_DEVICE void operator()(Shared& shared) const {
    uint32_t frame = block_index();
    const uint32_t joint = joints.split_index(frame), person = people.split_index(frame);
    const uint32_t view = views.split_index(frame);
    const auto load_person = [&](uint32_t index) {
      return load_keypoint<T, true>(keypoints, sigmas, sigma, frame, view, index, joint);
    };
    const GaussianKeypoint<Real> keypoint = load_person(person);
    const bool is_valid = keypoint.is_valid();
    PixelRange columns = {}, rows = {};
    if (is_valid) {
      columns = keypoint.template get_support<PixelRange, uint32_t>(keypoint.x, grad.size[4]);
      rows = keypoint.template get_support<PixelRange, uint32_t>(keypoint.y, grad.size[3]);
    }
    const uint32_t box_width = columns.end - columns.begin;
    const uint32_t item_count = box_width * ceil_div<uint32_t>(rows.end - rows.begin, kRows);

    Real sums[kGradientSumCount] = {};
    for (uint32_t item = thread_index(); item < item_count; item += kThreads) {
      const uint32_t x = columns.begin + item % box_width;
      const uint32_t top = rows.begin + item / box_width * kRows;
      const Real profile_x = evaluate_profile(x, keypoint.x, keypoint.sigma);
      if (profile_x == 0) continue;
      // A value becomes 0 where another person has the maximum.
      Real terms[kRows], values[kRows];
      const T* pixel = &grad.at<T>(frame, view, joint, top, x);
      PK_UNROLL
      for (int row = 0; row < kRows; ++row, pixel += grad.stride[3]) {
        const bool is_inside = top + row < rows.end;
        const Real profile_y =
            is_inside ? evaluate_profile(top + row, keypoint.y, keypoint.sigma) : 0;
        terms[row] = is_inside ? Real(*pixel) * (profile_y * profile_x) : 0;
        values[row] = keypoint.confidence * profile_y * profile_x;
      }
      for (uint32_t index = 0; index < people.value; ++index) {
        if (index == person) continue;
        const GaussianKeypoint<Real> other = load_person(index);
        const Real other_x = other.is_valid() ? evaluate_profile(x, other.x, other.sigma) : 0;
        if (other_x == 0) continue;
        PK_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Real value =
              other.confidence * evaluate_profile(top + row, other.y, other.sigma) * other_x;
          if (value > values[row] || (value == values[row] && index < person)) values[row] = 0;
        }
      }
      const Real u = compute_offset(x, keypoint.x, keypoint.sigma);
      PK_UNROLL
      for (int row = 0; row < kRows; ++row) {
        if (values[row] == 0) continue;
        const Real v = compute_offset(top + row, keypoint.y, keypoint.sigma);
        sums[kSumX] += terms[row] * u;
        sums[kSumY] += terms[row] * v;
        sums[kSumConfidence] += terms[row];
        sums[kSumSigma] += terms[row] * (u * u + v * v);
      }
    }

    PK_UNROLL
    for (int i = 0; i < kGradientSumCount; ++i) shared.sums[i][thread_index()] = sums[i];
    sync_block();
    if (warp_index() > 0) return;
    const int index = lane_index() / kLanesPerSum, first = lane_index() % kLanesPerSum;
    Real sum = 0;
    PK_UNROLL
    for (int i = 0; i < kThreads; i += kLanesPerSum) sum += shared.sums[index][first + i];
    PK_UNROLL
    for (int mask = 1; mask < kLanesPerSum; mask *= 2) sum += shuffle_xor(sum, mask);
    if (first > 0) return;
    const Real gradient = is_valid ? keypoint.to_gradient(index, sum) : 0;
    if (index == kSumSigma) {
      grad_sigmas[block_index()] = gradient;
    } else {
      grad_keypoints[int64_t{block_index()} * 3 + index] = T(gradient);
    }
  }
};

// The threads that cover one heatmap.
uint32_t count_heatmap_threads(const Tensor& heatmaps) {
  return to_checked_int32(ceil_div<int64_t>(to_checked_int32(heatmaps.size[3]), kRows) *
                          heatmaps.size[4]);
}

}  // namespace

void render_heatmaps(const GpuCall& call, const Tensor& keypoints, const Tensor& sigmas,
                     const double& sigma, const Tensor& heatmaps) {
  const int64_t* size = heatmaps.size;
  const int64_t blocks = ceil_div<int64_t>(count_heatmap_threads(heatmaps), kBlockThreads);
  dispatch_float(heatmaps.dtype, [&]<class T>() {
    const auto render = [&]<bool kJointSigmas>() {
      launch(call, size[0] * size[1] * size[2] * blocks,
             RenderHeatmapsKernel<T, kJointSigmas>{
                 keypoints, sigmas, RealOf<T>(sigma), heatmaps.data<T>(), Divisor(blocks),
                 Divisor(size[4]), Divisor(size[2]), Divisor(size[1]), uint32_t(size[3])},
             false);
    };
    sigmas.ndim == 4 ? render.template operator()<true>() : render.template operator()<false>();
  });
}

void render_heatmaps_backward(const GpuCall& call, const Tensor& keypoints, const Tensor& sigmas,
                              const double& sigma, const Tensor& grad, const Tensor& grad_keypoints,
                              const Tensor& grad_sigmas) {
  count_heatmap_threads(grad);  // raises if a box's threads could overflow 32 bits
  const int64_t* size = keypoints.size;
  dispatch_float(grad.dtype, [&]<class T>() {
    using Real = RealOf<T>;
    launch(call, size[0] * size[1] * size[2] * size[3],
           RenderHeatmapsBackward<T>{keypoints, sigmas, grad, Real(sigma), grad_keypoints.data<T>(),
                                     grad_sigmas.data<Real>(), Divisor(size[3]), Divisor(size[2]),
                                     Divisor(size[1])});
  });
}

}  // namespace pk
