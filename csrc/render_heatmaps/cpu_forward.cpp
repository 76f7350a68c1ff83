#include "render_heatmaps/cpu.h"

namespace pk::PK_ISA {
namespace {

// One thread's scratch.
template <class T>
class HeatmapRenderer {
 public:
  HeatmapRenderer(const Tensor& keypoints, const Tensor& sigmas, T sigma, const Tensor& heatmaps)
      : heatmaps_(heatmaps),
        builder_(keypoints, sigmas, sigma, heatmaps.size[3], heatmaps.size[4]),
        pitch_(pad_to_lanes<T>(heatmaps.size[4])),
        band_rows_(std::clamp<int64_t>(kBandBytes / (pitch_ * sizeof(T)), 1, heatmaps.size[3])),
        band_(band_rows_ * pitch_) {}

  void render(HeatmapIndex map) {
    const auto boxes = builder_.build(map);
    const Matrix heatmap = make_matrix(heatmaps_, 3, 4).shifted(map.get_offset(heatmaps_, 2));
    const bool in_place = heatmap.dtype == kDType<T>;
    const int64_t pitch = in_place ? heatmap.columns : pitch_;
    for (int64_t top = 0; top < heatmap.rows; top += band_rows_) {
      const Range rows{top, std::min(heatmap.rows, top + band_rows_)};
      const Matrix target = heatmap.with_rows(rows);
      T* band = in_place ? reinterpret_cast<T*>(target.data) : band_.data();
      if (!draw_band(boxes, rows, band, pitch)) {
        zero_matrix(target);
      } else if (!in_place) {
        write_matrix(band, pitch, target);
      }
    }
  }

 private:
  // Returns false, and leaves the band as it was, if no box intersects `rows`.
  static bool draw_band(std::span<const GaussianBox<T>> boxes, Range rows, T* band, int64_t pitch) {
    bool cleared = false;
    for (const GaussianBox<T>& box : boxes) {
      if (intersect_ranges(box.y, rows).size() == 0) continue;
      if (!std::exchange(cleared, true)) std::fill_n(band, rows.size() * pitch, 0);
      draw_box(box, rows, band, pitch);
    }
    return cleared;
  }

  const Tensor& heatmaps_;
  GaussianBoxBuilder<T> builder_;
  const int64_t pitch_, band_rows_;
  Buffer<T> band_;
};

}  // namespace

void render_heatmaps(int threads, const Tensor& keypoints, const Tensor& sigmas, double sigma,
                     const Tensor& heatmaps) {
  dispatch_real(heatmaps.dtype, [&]<class T>() {
    for_each_heatmap(
        threads, heatmaps, keypoints.size[2],
        [&] { return HeatmapRenderer<T>(keypoints, sigmas, sigma, heatmaps); },
        [](HeatmapIndex map, HeatmapRenderer<T>& renderer) { renderer.render(map); });
  });
}

}  // namespace pk::PK_ISA
