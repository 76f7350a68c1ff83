// The gradient is read only inside the boxes. Boxes that overlap are drawn again, to find which of
// them is the maximum at each pixel.
#include "render_heatmaps/cpu.h"

namespace pk::PK_ISA {
namespace {

// Each strip of a box pays for a reduction in each band, so wide heatmaps exceed kBandBytes.
constexpr int64_t kMinBandRows = 16;

// One thread's scratch.
template <class T>
class HeatmapDifferentiator {
 public:
  HeatmapDifferentiator(const Tensor& keypoints, const Tensor& sigmas, T sigma, const Tensor& grad)
      : grad_(grad),
        builder_(keypoints, sigmas, sigma, grad.size[3], grad.size[4]),
        people_(keypoints.size[2]),
        pitch_(pad_to_lanes<T>(grad.size[4])),
        band_rows_(std::min(std::max<int64_t>(kBandBytes / (pitch_ * sizeof(T)), kMinBandRows),
                            grad.size[3])),
        maxima_(band_rows_ * pitch_),
        converted_(band_rows_ * pitch_),
        row_offsets_(band_rows_ + n),
        gradients_(kGradientSumCount * people_ + n),
        states_(people_) {
    std::fill_n(maxima_.data(), band_rows_ * pitch_, 0);
  }

  void differentiate(HeatmapIndex map, const Tensor& grad_keypoints, const Tensor& grad_sigmas) {
    const auto boxes = builder_.build(map);
    initialize_states(boxes);
    const Matrix grad = make_matrix(grad_, 3, 4).shifted(map.get_offset(grad_, 2));
    for (int64_t top = 0; top < grad.rows; top += band_rows_) {
      const Range rows{top, std::min(grad.rows, top + band_rows_)};
      for (const GaussianBox<T>& box : boxes) {
        if (states_[box.person].overlaps && intersect_ranges(box.y, rows).size() > 0) {
          draw_box(box, rows, maxima_.data(), pitch_);
        }
      }
      for (const GaussianBox<T>& box : boxes) {
        BoxState& state = states_[box.person];
        state.overlaps ? accumulate_band<true>(box, rows, grad, state)
                       : accumulate_band<false>(box, rows, grad, state);
      }
    }

    std::fill_n(gradients_.data(), kGradientSumCount * people_, 0);
    for (const GaussianBox<T>& box : boxes) {
      for (int i = 0; i < kGradientSumCount; ++i) {
        gradients_[kGradientSumCount * box.person + i] =
            box.keypoint.to_gradient(i, sum_lanes(states_[box.person].sums[i]));
      }
    }
    write_matrix(gradients_.data(), kGradientSumCount,
                 make_matrix(grad_keypoints, 2, 4).shifted(map.get_offset(grad_keypoints, 3)));
    for (int64_t person = 0; person < people_; ++person) {
      grad_sigmas.at<T>(map.frame, map.view, person, map.joint) =
          gradients_[kGradientSumCount * person + kSumSigma];
    }
  }

 private:
  using V = Vec<T>;
  static constexpr int n = kLanes<T>;

  struct BoxState {
    V sums[kGradientSumCount];
    bool overlaps;  // another box
  };

  void initialize_states(std::span<const GaussianBox<T>> boxes) {
    for (const GaussianBox<T>& box : boxes) {
      const auto overlaps_box = [&](const GaussianBox<T>& other) {
        return &other != &box && intersect_ranges(box.x, other.x).size() > 0 &&
               intersect_ranges(box.y, other.y).size() > 0;
      };
      states_[box.person] = {{}, std::ranges::any_of(boxes, overlaps_box)};
    }
  }

  template <bool kOverlaps>
  void accumulate_band(const GaussianBox<T>& box, Range rows, const Matrix& grad, BoxState& state) {
    Range y = intersect_ranges(box.y, rows);
    // Rows at exactly kTailSigmas are 0, which must not multiply a gradient that is NaN.
    while (y.size() > 0 && box.profile_y[y.begin] == 0) ++y.begin;
    while (y.size() > 0 && box.profile_y[y.end - 1] == 0) --y.end;
    if (y.size() == 0) return;

    const Matrix source = grad.with_rows(y).with_columns(box.x);
    const bool in_place = source.dtype == kDType<T> && source.column_stride == 1;
    const int64_t grad_pitch = in_place ? source.row_stride : pad_to_lanes<T>(source.columns);
    if (!in_place) read_matrix(source, converted_.data(), grad_pitch);
    const T* grad_box = in_place ? reinterpret_cast<const T*>(source.data) : converted_.data();

    const GaussianKeypoint<T>& keypoint = box.keypoint;
    T* const row_offsets = row_offsets_.data();
    for (int64_t row = 0; row < y.size(); row += n) {
      store(row_offsets + row, compute_offsets(y.begin + row, keypoint.y, keypoint.sigma));
    }
    box.for_each_strip([&](int64_t x, auto count) PK_INLINE_LAMBDA {
      accumulate_strip<kOverlaps, count>(box, x, y, grad_box + (x - box.x.begin), grad_pitch,
                                         &maxima_[(y.begin - rows.begin) * pitch_ + x], state);
    });
  }

  // A box that equals the maximum resets it to 0. So of equal boxes only the first takes the
  // pixel, and after the last box `maxima_` is all zeros again. Inlined, its sums would spill.
  template <bool kOverlaps, int kCount>
  __attribute__((noinline)) void accumulate_strip(const GaussianBox<T>& box, int64_t x, Range y,
                                                  const T* grad_pixels, int64_t grad_pitch,
                                                  T* __restrict maxima, BoxState& state) const {
    // Each profile is applied once per row or column where that suffices, not once per pixel.
    V profile_x[kCount], column_sums[kCount] = {}, sum_v{}, sum_v_squared{};
    Mask<V> is_inside[kCount];
    PK_UNROLL_HOST
    for (int i = 0; i < kCount; ++i) {
      profile_x[i] = load(box.profile_x + x + i * n);
      is_inside[i] = (profile_x[i] > 0) & (lane_indices<T>() < T(box.x.end - x - i * n));
    }
    const T* row_offsets = row_offsets_.data();
    const int64_t pitch = pitch_, width = grad_.size[4] - x;
    for (int64_t row = y.begin; row < y.end; ++row, grad_pixels += grad_pitch, maxima += pitch) {
      const T profile_y = box.profile_y[row], v = row_offsets[row - y.begin];
      const V row_value = box.evaluate_row(row);
      V row_sum;
      PK_UNROLL_HOST
      for (int i = 0; i < kCount; ++i) {
        auto term = Mask<V>(load_first(grad_pixels + i * n, i < kCount - 1 ? n : width - i * n));
        // Only the outer vectors of a box can have lanes outside it, whose gradient may be NaN.
        if (i == 0 || i == kCount - 1) term &= is_inside[i];
        if constexpr (kOverlaps) {
          const V maximum = load(maxima + i * n);
          const auto is_maximum = row_value * profile_x[i] == maximum;
          store(maxima + i * n, V(Mask<V>(maximum) & ~is_maximum));
          term &= is_maximum;
        }
        column_sums[i] += V(term) * profile_y;
        row_sum = i == 0 ? V(term) * profile_x[i] : row_sum + V(term) * profile_x[i];
      }
      row_sum = row_sum * profile_y * v;
      sum_v += row_sum, sum_v_squared += row_sum * v;
    }

    state.sums[kSumY] += sum_v, state.sums[kSumSigma] += sum_v_squared;
    PK_UNROLL_HOST
    for (int i = 0; i < kCount; ++i) {
      // Offsets outside the box may be infinite.
      const V u = is_inside[i] ? compute_offsets(x + i * n, box.keypoint.x, box.keypoint.sigma) : 0;
      const V sum = column_sums[i] * profile_x[i];
      state.sums[kSumConfidence] += sum;
      state.sums[kSumX] += sum * u;
      state.sums[kSumSigma] += sum * u * u;
    }
  }

  const Tensor& grad_;
  GaussianBoxBuilder<T> builder_;
  const int64_t people_, pitch_, band_rows_;
  Buffer<T> maxima_, converted_, row_offsets_, gradients_;
  Buffer<BoxState> states_;  // by person
};

}  // namespace

void render_heatmaps_backward(int threads, const Tensor& keypoints, const Tensor& sigmas,
                              double sigma, const Tensor& grad, const Tensor& grad_keypoints,
                              const Tensor& grad_sigmas) {
  dispatch_real(grad.dtype, [&]<class T>() {
    for_each_heatmap(
        threads, grad, keypoints.size[2],
        [&] { return HeatmapDifferentiator<T>(keypoints, sigmas, sigma, grad); },
        [&](HeatmapIndex map, HeatmapDifferentiator<T>& differentiator) {
          [[maybe_unused]] const FlushToZero flush;
          differentiator.differentiate(map, grad_keypoints, grad_sigmas);
        });
  });
}

}  // namespace pk::PK_ISA
