// unproject's arguments, as pose_kernels/ops/unproject/op_inputs.py checks them.
#pragma once

#include <cfloat>

#include "common/camera.h"
#include "common/tensor.h"
#include "unproject/reduction.h"

namespace pk {

// The parameters of one camera and one grid, with defaults for what is absent.
struct CameraGridParams {
  double R[3][3], rotation[3][3], K[2][3], image_to_heatmap[2][3];
  double t[3], center[3], spacing[3], image_size[2], distortion[8];

  static constexpr int kCount = 49;
  PK_INLINE void set(int index, double value) {
    *reinterpret_cast<double*>(reinterpret_cast<char*>(this) + index * sizeof(double)) = value;
  }
};
static_assert(sizeof(CameraGridParams) == CameraGridParams::kCount * sizeof(double));

struct UnprojectFields {
  Tensor heatmaps, view_weights, frame_index;
  Tensor K, R, t, image_size, distortion, image_to_heatmap;
  Tensor center, spacing, rotation;
  int64_t shape[3];
  Reduce reduce;
};

struct UnprojectOptions {
  Tensor fisheye;  // bool
  Tensor points;   // (P, X, Y, Z, 3) of Real, in place of the centred voxel indices
  Mode mode;
  Padding padding;
};
struct NoUnprojectOptions {};

// Without kGeneral it holds a call that is_basic, and the kernels carry no code for the rest.
template <bool kGeneral>
struct UnprojectInputsOf : UnprojectFields,
                           std::conditional_t<kGeneral, UnprojectOptions, NoUnprojectOptions> {
  static constexpr int64_t kPadding = -1, kOutOfRange = -2;

  bool is_basic() const
    requires kGeneral
  {
    return !this->fisheye && !this->points && this->mode == Mode::bilinear &&
           this->padding == Padding::none && spacing.ndim == 1 && reduce < Reduce::variance;
  }

  // Whether the result is divided by the sum of the weights.
  PK_INLINE bool is_normalized() const {
    return reduce == Reduce::mean || (kGeneral && reduce == Reduce::variance);
  }

  // The frame that a grid reads, kPadding or kOutOfRange.
  PK_INLINE int64_t get_frame(int64_t grid) const {
    if (!frame_index) return heatmaps.size[0] == 1 ? 0 : grid;
    const int64_t frame = frame_index.at<int64_t>(grid);
    return frame < kPadding || frame >= heatmaps.size[0] ? kOutOfRange : frame;
  }

  // The mean does not depend on the scale of its weights, but their sum's reciprocal and their
  // products with samples can leave the range of Real. This factor centers the exponents of one
  // frame's and channel's non-zero weights on 0. It also multiplies their gradient.
  template <class Real>
  PK_INLINE Real get_weight_scale(int64_t frame, int64_t channel) const {
    if (!is_normalized()) return 1;
    constexpr bool kFloat = std::is_same_v<Real, float>;
    constexpr Real kMin = kFloat ? FLT_MIN : DBL_MIN, kMax = kFloat ? FLT_MAX : DBL_MAX;
    Real min_weight = kMax, max_weight = kMin;
    for (int64_t view = 0; view < view_weights.size[1]; ++view) {
      const Real weight = view_weights.at<Real>(frame, view, channel);
      if (weight > 0 && weight <= kMax) {
        min_weight = min_value(min_weight, max_value(weight, kMin));
        max_weight = max_value(max_weight, weight);
      }
    }
    return 1 / (sqrt(min_weight) * sqrt(max_weight));
  }

  // The weight that the kernels compute with. The bounds take effect only where one frame's
  // weights span more than 60 decimal orders.
  template <class Real>
  PK_INLINE Real get_scaled_weight(int64_t frame, int64_t view, int64_t channel) const {
    if (!view_weights) return 1;
    const Real weight = view_weights.at<Real>(frame, view, channel);
    const Real scaled = weight * get_weight_scale<Real>(frame, channel);
    if (std::is_same_v<Real, double> || !is_normalized() || !(weight > 0)) return scaled;
    return weight == INFINITY ? weight
                              : max_value(min_value(scaled, Real(0x1p100)), Real(0x1p-100));
  }

  // One of the CameraGridParams. There is a single load, so a GPU's threads can fetch them all at
  // once.
  PK_INLINE double load_param(int index, int64_t grid, int64_t frame, int64_t view) const {
    const Tensor* source = nullptr;
    int64_t at[4] = {};
    double absent = 0;
    const auto matrix = [&](const Tensor& tensor, int count, int64_t outer, int64_t inner) {
      if (index >= 0 && index < count) {
        source = &tensor, at[0] = outer, at[1] = inner, at[2] = index / 3, at[3] = index % 3;
        absent = at[2] == at[3];
      }
      index -= count;
    };
    const auto vector = [&](const Tensor& tensor, int count, int64_t outer, int64_t inner) {
      if (index >= 0 && index < count)
        source = &tensor, at[1] = outer, at[2] = inner, at[3] = index;
      index -= count;
    };
    matrix(R, 9, frame, view);
    matrix(rotation, 9, 0, grid);
    matrix(K, 6, frame, view);
    matrix(image_to_heatmap, 6, frame, view);
    vector(t, 3, frame, view);
    vector(center, 3, 0, grid);
    vector(spacing, 3, 0, kGeneral ? grid : 0);
    vector(image_size, 2, frame, view);
    vector(distortion, 8, frame, view);
    if (!*source || at[3] >= source->size[source->ndim - 1]) return absent;
    return source->load_double(at[0], at[1], at[2], at[3]);
  }

  PK_INLINE bool is_fisheye(int64_t frame, int64_t view) const {
    if constexpr (kGeneral) {
      const Tensor& mask = this->fisheye;
      if (mask.ndim == 1) return mask.at<bool>(view);
      if (mask.ndim == 2) return mask.at<bool>(mask.size[0] == 1 ? 0 : frame, view);
    }
    return false;
  }

  template <class Real>
  PK_INLINE GridView<Real> make_grid_view(int64_t grid, int64_t frame, int64_t view) const {
    CameraGridParams params;
    for (int i = 0; i < params.kCount; ++i) params.set(i, load_param(i, grid, frame, view));
    return make_grid_view<Real>(params, is_fisheye(frame, view));
  }

  // Composed in double, so that a grid far from the world's origin loses no precision.
  template <class Real>
  PK_INLINE GridView<Real> make_grid_view(const CameraGridParams& params,
                                          bool is_fisheye = false) const {
    GridView<Real> out;
    out.fold_radius_squared = is_fisheye ? compute_fisheye_fold_radius_squared(params.distortion)
                                         : compute_fold_radius_squared(params.distortion);
    PK_UNROLL
    for (int row = 0; row < 3; ++row) {
      const double (&r)[3] = params.R[row];
      PK_UNROLL
      for (int axis = 0; axis < 3; ++axis) {
        const auto& rotation = params.rotation;
        const double step =
            r[0] * rotation[0][axis] + r[1] * rotation[1][axis] + r[2] * rotation[2][axis];
        out.to_camera[row][axis] = step * params.spacing[axis];
      }
      const double (&c)[3] = params.center;
      out.to_camera[row][3] = params.t[row] + r[0] * c[0] + r[1] * c[1] + r[2] * c[2];
    }

    PK_UNROLL
    for (int row = 0; row < 2; ++row) {
      const double pixels = params.image_size[row], cells = heatmaps.size[4 - row];
      const double scale = image_to_heatmap ? 1 : cells / pixels;
      const double (&m)[3] = params.image_to_heatmap[row];
      out.image_size[row] = pixels;
      out.heatmap_size[row] = cells;
      PK_UNROLL
      for (int column = 0; column < 3; ++column) {
        out.to_pixel[row][column] = params.K[row][column];
        out.to_heatmap[row][column] =
            scale *
            (m[0] * params.K[0][column] + m[1] * params.K[1][column] + (column == 2 ? m[2] : 0));
      }
    }

    const double (&k)[8] = params.distortion;
    out.lens = GridView<Real>::pinhole;
    PK_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (k[i] != 0) out.lens = i < 5 ? GridView<Real>::polynomial : GridView<Real>::rational;
      out.distortion[i] = k[i];
    }
    if (is_fisheye) out.lens = GridView<Real>::fisheye;
    return out;
  }
};

using GeneralUnprojectInputs = UnprojectInputsOf<true>;
using UnprojectInputs = UnprojectInputsOf<false>;

}  // namespace pk
