// The part of a view's box where samples need no further tests.
#pragma once

#include <array>

#include "common/camera.h"
#include "unproject/cpu_atlas.h"

namespace pk::PK_ISA {

// The cells whose samples lie in the image and have four pixels in the box, and which no padding
// mode moves. It excludes row and column 0, which truncation also gives for negative coordinates.
template <class T>
struct Interior {
  int32_t first[2] = {}, count[2] = {};  // of columns, then rows

  Interior(const GridView<T>& camera, const Box& box, Padding padding) {
    // Points this far inside the image, as a fraction of its size, cannot be rounded out of it.
    constexpr double kMargin = 1e-3;
    const auto on_heatmap = [&](double fraction) {
      const Pixel pixel = {fraction * camera.image_size[0], fraction * camera.image_size[1]};
      return convert(pixel, camera.to_pixel, camera.to_heatmap);
    };
    const Pixel start = on_heatmap(2 * kMargin), end = on_heatmap(1 - 2 * kMargin);
    const Range pixels[2] = {box.x, box.y};
    double low[2], high[2];
    for (const int axis : {0, 1}) {
      const double unclamped = camera.heatmap_size[axis] - (padding == Padding::border);
      low[axis] =
          std::ceil(std::max({pixels[axis].begin + 0.0, 1.0, std::min(start[axis], end[axis])}));
      high[axis] = std::floor(
          std::min({pixels[axis].end - 1.0, unclamped, std::max(start[axis], end[axis])}));
    }
    // If the heatmap is rotated relative to the image, those bounds may be wrong: verify them.
    bool inside = low[0] < high[0] && low[1] < high[1];
    for (const Pixel corner : {Pixel{low[0], low[1]}, Pixel{low[0], high[1]},
                               Pixel{high[0], low[1]}, Pixel{high[0], high[1]}}) {
      const Pixel pixel = convert(corner, camera.to_heatmap, camera.to_pixel);
      for (const int axis : {0, 1}) {
        const double size = camera.image_size[axis];
        inside &= pixel[axis] > kMargin * size && pixel[axis] < (1 - kMargin) * size;
      }
    }
    for (int axis = 0; inside && axis < 2; ++axis)
      first[axis] = low[axis], count[axis] = high[axis] - low[axis];
  }

 private:
  using Pixel = std::array<double, 2>;

  // Undoes one affine map, and applies another.
  static Pixel convert(Pixel point, const T (&from)[2][3], const T (&to)[2][3]) {
    const double x = point[0] - from[0][2], y = point[1] - from[1][2];
    const double determinant = double(from[0][0]) * from[1][1] - double(from[0][1]) * from[1][0];
    const double a = (from[1][1] * x - from[0][1] * y) / determinant;
    const double b = (from[0][0] * y - from[1][0] * x) / determinant;
    return {to[0][0] * a + to[0][1] * b + to[0][2], to[1][0] * a + to[1][1] * b + to[1][2]};
  }
};

}  // namespace pk::PK_ISA
