// A vector's lanes are the channels of one voxel in a cell, and the voxels of a run in a tail
// channel.
#include "unproject/cpu_sampling.h"

namespace pk::PK_ISA {
namespace {

// Within each 16 bytes: the even or odd lanes of `a`, then those of `b`. It is one instruction.
template <class V, int kParity>
constexpr int unzip_in_blocks(int i) {
  constexpr int kBlock = 16 / sizeof(Element<V>);
  const int lane = i % kBlock;
  return i - lane + 2 * lane % kBlock + kParity + (2 * lane >= kBlock) * kSize<V>;
}
template <class V>
PK_INLINE V add_neighbors(V a, V b) {
  return shuffle<unzip_in_blocks<V, 0>>(a, b) + shuffle<unzip_in_blocks<V, 1>>(a, b);
}

// Completes sum_rows, for rows that were combined in pairs by add_neighbors.
template <class V>
PK_INLINE V sum_pairs(const V* pairs) {
  constexpr int kBlock = 16 / sizeof(Element<V>);
  V rows[kSize<V>];
  PK_UNROLL_HOST
  for (int i = 0; i < kSize<V>; i += kBlock) {
    rows[i] = kBlock == 2 ? pairs[i / 2] : add_neighbors(pairs[i / 2], pairs[i / 2 + (kBlock > 2)]);
  }
  return sum_rows<V, kBlock>(rows);
}

// A cell has kVectors vectors. kTaps is 4, or 1 for the nearest pixel.
template <class T, int kVectors, int kTaps>
class AtlasSampler final : public Sampler<T> {
  using V = Vec<T>;
  static constexpr int n = kLanes<T>, kCell = kVectors * n;
  static constexpr bool kHasTails = ChannelGroup<T>::kMaxTailChannels > 0;
  // As many voxels at once as hide the latency of their sums.
  static constexpr int kVoxels = std::min(n, kVectors > 2 ? 2 : 8 / std::max(kVectors, 1));

 public:
  AtlasSampler(const Atlas<T>* heatmaps, const Atlas<T>* gradient)
      : heatmaps_(heatmaps),
        gradient_(gradient),
        row_size_((heatmaps ? heatmaps : gradient)->layout.pitch * kCell),
        tail_count_((heatmaps ? heatmaps : gradient)->group.tail_channels.size()) {}

  std::array<const Atlas<T>*, 2> get_atlases() const override { return {heatmaps_, gradient_}; }

  void sum(const Batch<T>& batch, VoxelValues<T> tile) const override {
    for (int run = 0; run < batch.run_count; ++run) {
      const auto views = batch.get_taps(run);
      const int64_t offset = batch.offsets[run];
      if constexpr (kVectors > 0) sum_cells<true>(views, batch.scales + run, tile.get_cell(offset));
      if constexpr (kHasTails) {
        for (int64_t s = 0; s < tail_count_; ++s) {
          const T* cells = heatmaps_->get_tail_cell(s);
          V total{};
          for (const Taps<T>& taps : views) total += sample_tail(cells, taps);
          store(tile.get_tail(s, offset), total * batch.scales[run]);
        }
      }
    }
  }

  void sample(const Batch<T>& batch, VoxelValues<T> samples) const override {
    for (size_t index = 0; index < batch.views.size();
         ++index, samples.data += samples.view_stride) {
      for (int run = 0; run < batch.run_count; ++run) {
        const auto view = batch.get_taps(run).subspan(index, 1);
        if constexpr (kVectors > 0) sum_cells<false>(view, nullptr, samples.get_cell(run * n));
        if constexpr (kHasTails) {
          for (int64_t s = 0; s < tail_count_; ++s) {
            store(samples.get_tail(s, run * n), sample_tail(heatmaps_->get_tail_cell(s), view[0]));
          }
        }
      }
    }
  }

  void scatter(const Batch<T>& batch, Range indices, VoxelValues<T> grads) const override {
    grads.data += indices.begin * grads.view_stride;
    for (int run = 0; run < batch.run_count; ++run) {
      const auto views = batch.get_taps(run).subspan(indices.begin, indices.size());
      if constexpr (kVectors > 0) scatter_cells(views, grads.get_cell(run * n), grads.view_stride);
      if constexpr (kHasTails) {
        for (int64_t s = 0; s < tail_count_; ++s) {
          T* cells = gradient_->get_tail_cell(s);
          const T* grad = grads.get_tail(s, run * n);
          for (const Taps<T>& taps : views) {
            scatter_tail(cells, taps, load(grad));
            grad += grads.view_stride;
          }
        }
      }
    }
  }

  void differentiate(const Batch<T>& batch, Range indices, VoxelValues<T> grads,
                     PositionGradient<V>* out) const override {
    if constexpr (kTaps == 4) {
      for (int64_t index = indices.begin; index < indices.end; ++index) {
        const int64_t view_offset = index * grads.view_stride;
        for (int run = 0; run < batch.run_count; ++run) {
          const Taps<T>& taps = batch.get_taps(run)[index];
          V dots[4] = {};
          if constexpr (kVectors > 0) {
            const T* cell_grads = grads.get_cell(run * n) + view_offset;
            dot_cells<false>(taps, cell_grads, dots);
            const V total = dots[0] + dots[1] + dots[2] + dots[3];
            if (is_any_set(total != total)) dot_cells_without_zeros(taps, cell_grads, dots);
          }
          if constexpr (kHasTails) {
            for (int64_t s = 0; s < tail_count_; ++s) {
              const V grad = load(grads.get_tail(s, run * n) + view_offset);
              const auto pixels = read_tail(heatmaps_->get_tail_cell(s), taps);
              PK_UNROLL_HOST
              for (int tap = 0; tap < 4; ++tap) dots[tap] += multiply_gradient(grad, pixels[tap]);
            }
          }
          out[index * kBlockRuns + run] = compute_position_gradient(taps.weight, dots);
        }
      }
    }
  }

 private:
  // The addresses of a voxel's taps.
  struct Pixels {
    T *upper, *lower;

    PK_INLINE Pixels(T* cells, int64_t row_size, int64_t cell) : upper(cells + cell * kCell) {
      // Or GCC computes each address from `cell` again.
      asm("" : "+r"(upper));
      lower = upper + row_size;
    }
    PK_INLINE T* operator[](int tap) const { return (tap < 2 ? upper : lower) + tap % 2 * kCell; }
  };

  // The weight of voxel `first + i`. Loads limit the sums, so four voxels share one where they can.
  PK_INLINE static V get_weight(const Taps<T>& taps, int tap, int first, int i) {
    const T* weights = reinterpret_cast<const T*>(&taps.weight[tap]) + first;
    return kVoxels < 4 ? splat(weights[i]) : splat_element(weights, i);
  }

  // Without kSum there is one view, and no scale.
  template <bool kSum>
  PK_INLINE void sum_cells(std::span<const Taps<T>> views, const V* scale, T* out) const {
    T* const cells = heatmaps_->get_cell();
    const int64_t row_size = row_size_;
    for (int first = 0; first < n; first += kVoxels) {
      V sums[kVoxels][kVectors] = {};
      for (const Taps<T>& taps : views.first(kSum ? views.size() : 1)) {
        PK_UNROLL_HOST
        for (int i = 0; i < kVoxels; ++i) {
          const Pixels pixels(cells, row_size,
                              (reinterpret_cast<const int32_t*>(&taps.cell) + first)[i]);
          PK_UNROLL_HOST
          for (int tap = 0; tap < kTaps; ++tap) {
            const V weight = get_weight(taps, tap, first, i);
            const T* pixel = pixels[tap];
            PK_UNROLL_HOST
            for (int v = 0; v < kVectors; ++v) sums[i][v] += weight * load(pixel + v * n);
          }
        }
      }
      PK_UNROLL_HOST
      for (int i = 0; i < kVoxels; ++i) {
        const T factor = kSum ? (*scale)[first + i] : 1;
        PK_UNROLL_HOST
        for (int v = 0; v < kVectors; ++v)
          store(out + (first + i) * kCell + v * n, sums[i][v] * factor);
      }
    }
  }

  // Neighbouring voxels often share a cell, so the other views' updates come between theirs.
  PK_INLINE void scatter_cells(std::span<const Taps<T>> views, const T* grads,
                               int64_t view_stride) const {
    T* const cells = gradient_->get_cell();
    const int64_t row_size = row_size_;
    for (int voxel = 0; voxel < n; ++voxel, grads += kCell) {
      const T* source = grads;
      for (const Taps<T>& taps : views) {
        const Pixels pixels(cells, row_size, taps.cell[voxel]);
        V grad[kVectors];
        PK_UNROLL_HOST
        for (int v = 0; v < kVectors; ++v) grad[v] = load(source + v * n);
        PK_UNROLL_HOST
        for (int tap = 0; tap < kTaps; ++tap) {
          const V weight = splat<T>(taps.weight[tap][voxel]);
          T* pixel = pixels[tap];
          PK_UNROLL_HOST
          for (int v = 0; v < kVectors; ++v)
            store(pixel + v * n, load(pixel + v * n) + weight * grad[v]);
        }
        source += view_stride;
      }
    }
  }

  // For each tap and voxel, the dot product of its pixel and the voxel's gradient.
  template <bool kSkipsZeros>
  PK_INLINE void dot_cells(const Taps<T>& taps, const T* grads, V (&dots)[4]) const {
    T* const cells = heatmaps_->get_cell();
    const int64_t row_size = row_size_;
    V products[4][n / 2];
    for (int pair = 0; pair < n / 2; ++pair) {
      V sums[2][4] = {};
      PK_UNROLL_HOST
      for (int i = 0; i < 2; ++i, grads += kCell) {
        const Pixels pixels(cells, row_size, taps.cell[2 * pair + i]);
        PK_UNROLL_HOST
        for (int v = 0; v < kVectors; ++v) {
          PK_UNROLL_HOST
          for (int tap = 0; tap < 4; ++tap) {
            const V grad = load(grads + v * n), pixel = load(pixels[tap] + v * n);
            sums[i][tap] += kSkipsZeros ? multiply_gradient(grad, pixel) : grad * pixel;
          }
        }
      }
      PK_UNROLL_HOST
      for (int tap = 0; tap < 4; ++tap)
        products[tap][pair] = add_neighbors(sums[0][tap], sums[1][tap]);
    }
    PK_UNROLL_HOST
    for (int tap = 0; tap < 4; ++tap) dots[tap] = sum_pairs(products[tap]);
  }
  __attribute__((noinline, cold)) void dot_cells_without_zeros(const Taps<T>& taps, const T* grads,
                                                               V (&dots)[4]) const {
    dot_cells<true>(taps, grads, dots);
  }

  // The pixels of each tap. In the atlas they lie column by column.
  PK_INLINE static std::array<V, 4> read_tail(const T* cells, const Taps<T>& taps) {
    V pixels[4];
    PK_UNROLL_HOST
    for (int i = 0; i < 4; ++i) {
      pixels[i] =
          load_quads<T>([&](int quad) { return cells + 2 * int64_t{taps.cell[4 * quad + i]}; });
    }
    transpose_quads(pixels);
    return {pixels[0], pixels[2], pixels[1], pixels[3]};
  }

  PK_INLINE static V sample_tail(const T* cells, const Taps<T>& taps) {
    const auto pixels = read_tail(cells, taps);
    V sample = taps.weight[0] * pixels[0];
    PK_UNROLL_HOST
    for (int tap = 1; tap < kTaps; ++tap) sample += taps.weight[tap] * pixels[tap];
    return sample;
  }

  PK_INLINE static void scatter_tail(T* cells, const Taps<T>& taps, V grad) {
    const V* weight = taps.weight;
    V terms[4] = {weight[0] * grad};
    if constexpr (kTaps == 4) {
      terms[1] = weight[2] * grad, terms[2] = weight[1] * grad, terms[3] = weight[3] * grad;
    }
    transpose_quads(terms);
    // Neighbours often share a cell, so their updates are not consecutive.
    PK_UNROLL_HOST
    for (int i = 0; i < n; ++i) {
      const int row = i / (n / 4), quad = i % (n / 4);
      T* cell = cells + 2 * int64_t{taps.cell[4 * quad + row]};
      store(cell, load<T, 4>(cell) + load<T, 4>(reinterpret_cast<T*>(terms) + 4 * i));
    }
  }

  const Atlas<T>*const heatmaps_, *const gradient_;
  const int64_t row_size_, tail_count_;
};

}  // namespace

template <class T>
std::unique_ptr<Sampler<T>> make_atlas_sampler(Mode mode, const Atlas<T>* heatmaps,
                                               const Atlas<T>* gradient) {
  std::unique_ptr<Sampler<T>> sampler;
  const int64_t vectors = (heatmaps ? heatmaps : gradient)->group.count_vectors();
  dispatch_constant<ChannelGroup<T>::kMaxVectors + 1>(vectors + 1, [&](auto count) {
    if (mode == Mode::nearest) {
      sampler.reset(new AtlasSampler<T, count - 1, 1>(heatmaps, gradient));
    } else {
      sampler.reset(new AtlasSampler<T, count - 1, 4>(heatmaps, gradient));
    }
  });
  return sampler;
}

template std::unique_ptr<Sampler<float>> make_atlas_sampler(Mode, const Atlas<float>*,
                                                            const Atlas<float>*);
template std::unique_ptr<Sampler<double>> make_atlas_sampler(Mode, const Atlas<double>*,
                                                             const Atlas<double>*);

}  // namespace pk::PK_ISA
