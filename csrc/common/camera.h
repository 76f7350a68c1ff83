// OpenCV's camera models, from a voxel of a grid to heatmap coordinates.
#pragma once

#include "common/polynomial_roots.h"
#include "common/tensor.h"

namespace pk {

// As in grid_sample. Without padding, a view that does not see a voxel is left out.
enum class Mode : int { bilinear, nearest };
enum class Padding : int { none, zeros, border };

// The r^2 at which the radial distortion g turns back or meets a pole. k is in OpenCV's order.
PK_INLINE float compute_fold_radius_squared(const double (&k)[8]) {
  const double numerator[4] = {1, k[0], k[1], k[4]}, denominator[4] = {1, k[5], k[6], k[7]};
  if (k[5] == 0 && k[6] == 0 && k[7] == 0) {
    return find_first_positive_root<3>({1, 3 * k[0], 5 * k[1], 7 * k[4]});
  }
  double slope[7] = {};  // has the sign of d(r g)/dr
  PK_UNROLL
  for (int i = 0; i < 4; ++i) {
    PK_UNROLL
    for (int j = 0; j < 4; ++j) slope[i + j] += (1 + 2 * i - 2 * j) * numerator[i] * denominator[j];
  }
  return min_value(find_first_positive_root<6>(slope), find_first_positive_root<3>(denominator));
}

// The same for a fisheye lens, whose polynomial k[0..3] applies to the angle atan(r).
PK_INLINE double compute_fisheye_fold_radius_squared(const double (&k)[8]) {
  const double angle_squared =
      find_first_positive_root<4>({1, 3 * k[0], 5 * k[1], 7 * k[2], 9 * k[3]});
  // Lambert's continued fraction for angle / tan(angle). CUDA's tan would need local memory.
  double ratio = 23;
  PK_UNROLL
  for (int odd = 21; odd > 0; odd -= 2) ratio = odd - angle_squared / ratio;
  return angle_squared < M_PI * M_PI / 4 ? angle_squared / (ratio * ratio) : INFINITY;
}

// What the formulas need besides arithmetic. Vector code passes its own.
struct ScalarMath {
  PK_INLINE static float sqrt(float x) { return sqrtf(x); }
  PK_INLINE static double sqrt(double x) { return ::sqrt(x); }
  template <class V>
  PK_INLINE static V where(bool mask, V a, V b) {
    return mask ? a : b;
  }
};

// atan(r) / r for s = r^2, which is smooth on the optical axis. Halving the angle twice leaves at
// most pi / 8, where the Taylor series converges quickly.
template <class Real, class Math, class V>
PK_INLINE V compute_angle_ratio(V s) {
  V scale = V{} + Real(4);
  PK_UNROLL
  for (int i = 0; i < 2; ++i) {
    const V shrink = Real(1) / (Real(1) + Math::sqrt(Real(1) + s));
    scale = scale * shrink;
    s = s * shrink * shrink;
  }
  constexpr int kTermCount = sizeof(Real) == 4 ? 9 : 20;
  V series{};
  PK_UNROLL
  for (int i = kTermCount - 1; i >= 0; --i) series = Real(1) / (2 * i + 1) - s * series;
  return scale * series;
}

// V is Real or a vector of it, and seen is what comparing two V gives.
template <class V>
struct Projection {
  V x, y;
  decltype(V{} < V{}) seen;
};

// The gradient of a GridView's three maps, in the order of the backward op's output.
template <class V>
struct ProjectionGradient {
  static constexpr int kCount = 26;
  V to_camera[3][4], distortion[8], to_heatmap[2][3];
};

template <class V>
struct Point {
  V i, j, k;
};

// The projection of one grid into one view. unproject/inputs.h builds it.
template <class Real>
struct alignas(16) GridView {
  Real to_camera[3][4];  // from (i, j, k, 1), counted from the grid's centre
  Real to_pixel[2][3];   // K's first two rows
  Real image_size[2];
  Real to_heatmap[2][3];  // from distorted coordinates as well: one rounding fewer than via pixels
  Real heatmap_size[2];   // W, H
  Real distortion[8];
  Real fold_radius_squared;
  enum Lens : int { pinhole, polynomial, rational, fisheye } lens;

  // i, j, k are voxel indices less (shape - 1) / 2. Unless seen, x and y may be anything, NaN too.
  template <class V>
  PK_INLINE Projection<V> project(V i, V j, V k) const {
    return crop(distort(i, j, k));
  }

  // The first half: to distorted coordinates, seen if the lens can project the point at all.
  // Only with a Math does it support fisheye lenses: other kernels carry no code for them.
  template <class Math = void, class V>
  PK_INLINE Projection<V> distort(V i, V j, V k) const {
    return apply_lens<Math>(normalize(i, j, k));
  }

  // Its two steps. The first gives the camera's x / z and y / z, seen in front of it.
  template <class V>
  PK_INLINE Projection<V> normalize(V i, V j, V k) const {
    const auto row = [&](const Real(&m)[4]) { return m[2] * k + (m[1] * j + (m[0] * i + m[3])); };
    const V depth = row(to_camera[2]), inverse = Real(1) / depth;
    return {row(to_camera[0]) * inverse, row(to_camera[1]) * inverse, depth > Real(0)};
  }

  template <class Math, class V>
  PK_INLINE Projection<V> apply_lens(const Projection<V>& ray) const {
    V a = ray.x, b = ray.y;
    auto seen = ray.seen;
    if constexpr (!std::is_void_v<Math>) {
      if (lens == fisheye) {
        const Real(&d)[8] = distortion;
        const V s = a * a + b * b, ratio = compute_angle_ratio<Real, Math>(s);
        const V q = s * ratio * ratio;
        const V gain = ratio * (Real(1) + q * (d[0] + q * (d[1] + q * (d[2] + q * d[3]))));
        seen &= s < fold_radius_squared;
        return {a * gain, b * gain, seen};
      }
    }
    if (lens != pinhole) {
      const Real(&d)[8] = distortion;
      const V s = a * a + b * b;
      seen &= s < fold_radius_squared;
      V gain = Real(1) + s * (d[0] + s * (d[1] + s * d[4]));
      if (lens == rational) gain /= Real(1) + s * (d[5] + s * (d[6] + s * d[7]));
      gain += Real(2) * (d[2] * b + d[3] * a);
      a = a * gain + d[3] * s;
      b = b * gain + d[2] * s;
    }
    return {a, b, seen};
  }

  // The second half: to the heatmap, seen if also inside it and the image.
  template <class V>
  PK_INLINE Projection<V> crop(const Projection<V>& ray) const {
    const V u = map(to_pixel[0], ray), v = map(to_pixel[1], ray);
    const V x = map(to_heatmap[0], ray), y = map(to_heatmap[1], ray);
    auto seen = ray.seen;
    seen &= (u >= Real(0)) & (u < image_size[0]) & (v >= Real(0)) & (v < image_size[1]);
    seen &= (x > Real(-1)) & (x < heatmap_size[0]) & (y > Real(-1)) & (y < heatmap_size[1]);
    return {x, y, seen};
  }

  // The second half with every option: where to read the heatmap, and whether to. With a padding
  // mode, a view that is not read still takes part, with a sample of 0. Nearest coordinates are
  // whole numbers inside the heatmap.
  template <class Math, class V>
  PK_INLINE Projection<V> locate(const Projection<V>& ray, Mode mode, Padding padding) const {
    if (padding == Padding::none && mode == Mode::bilinear) return crop(ray);
    auto seen = padding == Padding::none ? crop(ray).seen : ray.seen;
    V position[2];
    PK_UNROLL
    for (int axis = 0; axis < 2; ++axis) {
      V x = map(to_heatmap[axis], ray);
      if (padding == Padding::border) {
        const V last = V{} + (heatmap_size[axis] - 1);
        x = Math::where(x < Real(0), V{}, Math::where(x > last, last, x));
      }
      // Adding this rounds to a whole number, ties to even.
      constexpr Real kRound = sizeof(Real) == 4 ? 0x3p22 : 0x3p51;
      if (mode == Mode::nearest) x = (x + kRound) - kRound;
      seen &= (x > Real(-1)) & (x < heatmap_size[axis]);
      position[axis] = x;
    }
    return {position[0], position[1], seen};
  }

  // The derivative of distort and locate. `at` is locate's result, and grad_x and grad_y are the
  // gradient there; unless at.seen, they and the point may be anything. Adds to `sums`, and returns
  // the point's gradient.
  template <class Math, class V>
  PK_INLINE Point<V> backpropagate(const Point<V>& point, const Projection<V>& at, V grad_x,
                                   V grad_y, Padding padding, ProjectionGradient<V>& sums) const {
    const auto keep = [&](V value) { return Math::where(at.seen, value, V{}); };
    V grad[2] = {keep(grad_x), keep(grad_y)};
    if (padding == Padding::border) {
      grad[0] = Math::where((at.x > Real(0)) & (at.x < heatmap_size[0] - 1), grad[0], V{});
      grad[1] = Math::where((at.y > Real(0)) & (at.y < heatmap_size[1] - 1), grad[1], V{});
    }
    const V i = keep(point.i), j = keep(point.j), k = keep(point.k);
    const auto row = [&](const Real(&m)[4]) { return m[2] * k + (m[1] * j + (m[0] * i + m[3])); };
    const V inverse = keep(Real(1) / row(to_camera[2]));
    const V a = keep(row(to_camera[0]) * inverse), b = keep(row(to_camera[1]) * inverse);

    V grad_a = keep(to_heatmap[0][0] * grad[0] + to_heatmap[1][0] * grad[1]);
    V grad_b = keep(to_heatmap[0][1] * grad[0] + to_heatmap[1][1] * grad[1]);
    const Point<V> distorted = backpropagate_lens<Math>(a, b, grad_a, grad_b, sums.distortion);
    PK_UNROLL
    for (int axis = 0; axis < 2; ++axis) {
      sums.to_heatmap[axis][0] += grad[axis] * keep(distorted.i);
      sums.to_heatmap[axis][1] += grad[axis] * keep(distorted.j);
      sums.to_heatmap[axis][2] += grad[axis];
    }

    grad_a = keep(grad_a * inverse), grad_b = keep(grad_b * inverse);
    const V in_camera[3] = {grad_a, grad_b, V{} - (grad_a * a + grad_b * b)};
    PK_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      sums.to_camera[axis][0] += in_camera[axis] * i;
      sums.to_camera[axis][1] += in_camera[axis] * j;
      sums.to_camera[axis][2] += in_camera[axis] * k;
      sums.to_camera[axis][3] += in_camera[axis];
    }
    const auto column = [&](int c) {
      return keep(to_camera[0][c] * in_camera[0] + to_camera[1][c] * in_camera[1] +
                  to_camera[2][c] * in_camera[2]);
    };
    return {column(0), column(1), column(2)};
  }

  // Turns the gradient of the distorted coordinates, which it returns, into that of (a, b). A
  // pinhole takes the polynomial's path, since coefficients of 0 have a gradient too.
  template <class Math, class V>
  PK_INLINE Point<V> backpropagate_lens(V a, V b, V& grad_a, V& grad_b, V (&sums)[8]) const {
    const Real(&d)[8] = distortion;
    const V s = a * a + b * b, grad_gain = grad_a * a + grad_b * b;
    if (lens == fisheye) {
      const V ratio = compute_angle_ratio<Real, Math>(s), q = s * ratio * ratio;
      const V gain = ratio * (Real(1) + q * (d[0] + q * (d[1] + q * (d[2] + q * d[3]))));
      const V slope = Real(1) + q * (3 * d[0] + q * (5 * d[1] + q * (7 * d[2] + q * (9 * d[3]))));
      V term = grad_gain * ratio;
      PK_UNROLL
      for (int n = 0; n < 4; ++n) sums[n] += term = term * q;
      // Along the radius the derivative is slope / (1 + s), and across it the gain.
      const V radial = grad_gain * (slope / (Real(1) + s) - gain) / (s + Real(1e-20));
      grad_a = grad_a * gain + radial * a, grad_b = grad_b * gain + radial * b;
      return {a * gain, b * gain, V{}};
    }
    V scale = V{} + Real(1);
    if (lens == rational) scale = Real(1) / (Real(1) + s * (d[5] + s * (d[6] + s * d[7])));
    const V radial = scale * (Real(1) + s * (d[0] + s * (d[1] + s * d[4])));
    const V gain = radial + Real(2) * (d[2] * b + d[3] * a);
    const V linear = grad_gain * scale * s, quadratic = linear * s, cubic = quadratic * s;
    sums[0] += linear, sums[1] += quadratic, sums[4] += cubic;
    sums[5] -= radial * linear, sums[6] -= radial * quadratic, sums[7] -= radial * cubic;
    sums[2] += Real(2) * grad_gain * b + grad_b * s;
    sums[3] += Real(2) * grad_gain * a + grad_a * s;
    const V slope = scale * (d[0] + s * (2 * d[1] + s * (3 * d[4])) -
                             radial * (d[5] + s * (2 * d[6] + s * (3 * d[7]))));
    const V grad_s = grad_gain * slope + grad_a * d[3] + grad_b * d[2];
    grad_a = grad_a * gain + Real(2) * (grad_gain * d[3] + grad_s * a);
    grad_b = grad_b * gain + Real(2) * (grad_gain * d[2] + grad_s * b);
    return {a * gain + d[3] * s, b * gain + d[2] * s, V{}};
  }

  template <class V>
  PK_INLINE static V map(const Real (&m)[3], const Projection<V>& ray) {
    return m[0] * ray.x + (m[1] * ray.y + m[2]);
  }
};

}  // namespace pk
