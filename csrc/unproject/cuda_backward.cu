// unproject's backward pass in CUDA. A thread computes its voxel's gradient for each view.
// cuda_chains.cuh adds those to the pixels, and cuda_geometry.cuh takes them through the cameras.
#include "unproject/cuda_chains.cuh"
#include "unproject/cuda_geometry.cuh"

namespace pk {
namespace {

// Nearly a cube, so that most taps share their pixel.
constexpr int kTileLength = 8;
// As many as fit in registers, with their reductions' state.
template <class T, bool kGeneral>
constexpr int kMaxPerChannelGroups = sizeof(T) == 8 ? 1
                                     : kGeneral     ? 2
                                                    : 3;

template <Reduce kReduce>
constexpr bool kHasWeightGradient = kReduce != Reduce::max && kReduce != Reduce::softmax;

template <class T, bool kGeneral>
struct UnprojectBackward {
  using Real = RealOf<T>;
  using ThreadVoxel = Voxel<Real, kGeneral>;

  UnprojectInputsOf<kGeneral> in;
  PackedLayout layout;
  VoxelTiling tiling;
  Prepared<T> prepared;
  Tensor grad, weight_parts;
  GeometryParts geometry_parts;  // only with kGeneral

  template <int kGroups>
  PK_DEVICE void read_gradient(Real (&values)[kGroups][kPack], const ThreadVoxel& at) const {
    const int first = at.chunk * layout.groups.value * kPack;
    const int count =
        at.inside ? min_value<int>(layout.groups.value * kPack, grad.size[1] - first) : 0;
    const T* source = at.template get_address<T>(grad, first);
    PK_UNROLL
    for (int i = 0; i < kGroups * kPack; ++i, source += grad.stride[1]) {
      values[i / kPack][i % kPack] = i < count ? Real(*source) : 0;
    }
  }

  PK_DEVICE const PreparedView<Real>* views_of(const ThreadVoxel& at) const {
    return prepared.views + at.grid * in.heatmaps.size[1];
  }
  PK_DEVICE int64_t start(const ThreadVoxel& at, int64_t frame, int view) const {
    return layout.start(frame * in.heatmaps.size[1] + view, at.chunk);
  }

  // `weight` times chains.gradients is the gradient of this view's samples.
  template <int kGroups>
  PK_DEVICE void add_geometry_gradient(GeometryGradient<T, kGeneral>& geometry,
                                       const ThreadVoxel& at, int64_t frame, int view,
                                       const Projection<Real>& projection, Real weight,
                                       const Chains<Real, kGroups, kGeneral>& chains) const {
    if (kGeneral && geometry_parts) {
      geometry.add_view(views_of(at)[view], prepared.packed + start(at, frame, view), projection,
                        chains.gradients[thread_index()], weight);
    }
  }
};

// For is_linear_reduction: a voxel's gradient is the same in every view, but for the view's weight.
template <class T, bool kGeneral>
struct UnprojectBackwardLinear : UnprojectBackward<T, kGeneral> {
  using Real = RealOf<T>;
  static constexpr int kThreads = VoxelTiling::kVoxels, kGroups = kMaxGroups<T>;
  static constexpr int kMinBlocks = kGeneral ? (sizeof(T) == 8 ? 1 : 3) : (sizeof(T) == 8 ? 2 : 4);
  struct Shared {
    Chains<Real, kGroups, kGeneral> chains;
    [[no_unique_address]] typename GeometryGradient<T, kGeneral>::Shared geometry;
  };

  PK_DEVICE void operator()(Shared& shared) const {
    const Voxel<Real, kGeneral> at(this->in, this->layout, this->tiling);
    const int64_t frame = this->in.get_frame(at.grid);
    if (frame < 0) return;
    const int end_view = at.get_end_view(this->in.heatmaps.size[1]);
    const PreparedView<Real>* views = this->views_of(at);

    Real grads[kGroups][kPack], weight_sum = 0;
    // Reading first hides the latency, but the general projection leaves no registers for it.
    if constexpr (!kGeneral) this->read_gradient(grads, at);
    for (int view = 0; this->in.reduce == Reduce::mean && view < end_view; ++view) {
      if (at.project(views[view].camera).takes_part) weight_sum += views[view].weight;
    }
    if constexpr (kGeneral) this->read_gradient(grads, at);
    const Real scale = weight_sum != 0 ? 1 / weight_sum : 1;
    PK_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      Pack<Real, kPack> scaled;
      PK_UNROLL
      for (int i = 0; i < kPack; ++i) scaled.lane[i] = grads[group][i] * scale;
      shared.chains.gradients[thread_index()][group] = scaled;
    }

    GeometryGradient<T, kGeneral> geometry{at, this->layout, this->geometry_parts, shared.geometry};
    for (int view = at.first_view; view < end_view; ++view) {
      const Projection<Real> projection = at.project(views[view].camera);
      const Real weight = views[view].weight;
      if (!block_any(projection.seen && weight != 0)) continue;
      this->add_geometry_gradient(geometry, at, frame, view, projection, weight, shared.chains);
      if (!kGeneral || this->prepared.sums.real) {
        shared.chains.scatter(projection, weight, at.is_nearest(), this->layout,
                              this->prepared.sums, this->start(at, frame, view));
      } else {
        sync_block();
      }
      geometry.store_view(view);
    }
    geometry.store_point();
  }
};

// Any reduction and weights. It repeats the forward pass, and then takes each view's gradient.
template <class T, Reduce kReduce, bool kGeneral>
struct UnprojectBackwardPerChannel : UnprojectBackward<T, kGeneral> {
  using Real = RealOf<T>;
  static constexpr int kThreads = VoxelTiling::kVoxels, kWarps = kThreads / kWarp;
  static constexpr int kGroups = kMaxPerChannelGroups<T, kGeneral>;
  static constexpr int kMinBlocks = sizeof(T) == 8 ? 1 : 2;
  struct Shared {
    Chains<Real, kGroups, kGeneral> chains;
    Real weight_grads[kWarps][kGroups * kPack];
    [[no_unique_address]] typename GeometryGradient<T, kGeneral>::Shared geometry;
  };

  // Calls visit(group, i, reduction, sample, weight) for each channel of the chunk.
  template <class Visit>
  PK_DEVICE void read_view(const Voxel<Real, kGeneral>& at, int64_t frame, int view,
                           const VoxelProjection<Real>& projection,
                           GroupReduction<kReduce, Real> (&reductions)[kGroups],
                           Visit visit) const {
    const PackedLayout& layout = this->layout;
    const Pack<T, kPack>* packed = this->prepared.packed;
    const Taps<Real, kGeneral> taps(projection.seen ? projection.x : 0,
                                    projection.seen ? projection.y : 0, 1, at.is_nearest());
    const bool column_major = this->views_of(at)[view].column_major;
    const int groups = layout.groups.value;
    const int64_t grid_view = at.grid * this->in.heatmaps.size[1] + view;
    PK_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      if (group >= groups) break;
      Real samples[kPack] = {};
      if (packed && (!kGeneral || projection.seen))
        taps.add_to(samples, packed + this->start(at, frame, view), group, column_major, layout);
      if constexpr (kGeneral) {
        Pack<Real, kPack> weights = {};
        if (projection.takes_part)
          weights = this->prepared.get_weights(grid_view, (at.chunk * groups + group) * kPack);
        reductions[group].for_each_lane(this->in.reduce, [&](int i, auto& reduction) {
          visit(group, i, reduction, samples[i], weights.lane[i]);
        });
      } else {
        PK_UNROLL
        for (int i = 0; i < kPack; ++i) {
          const int channel = (at.chunk * groups + group) * kPack + i;
          visit(group, i, reductions[group].lanes[i], samples[i],
                projection.seen ? this->prepared.get_weight(grid_view, channel) : 0);
        }
      }
    }
  }

  PK_DEVICE void operator()(Shared& shared) const {
    const Tensor& weight_parts = this->weight_parts;
    const Reduce reduce = kGeneral ? this->in.reduce : kReduce;
    const int thread = thread_index(), channels = this->layout.groups.value * kPack;
    const Voxel<Real, kGeneral> at(this->in, this->layout, this->tiling);
    const int64_t frame = this->in.get_frame(at.grid);
    if (frame < 0) return;
    const int end_view = at.get_end_view(this->in.heatmaps.size[1]);
    const PreparedView<Real>* views = this->views_of(at);

    Real grads[kGroups][kPack];
    this->read_gradient(grads, at);
    GroupReduction<kReduce, Real> reductions[kGroups];
    const bool needs_state = reduce != Reduce::sum && reduce != Reduce::none;
    for (int view = 0; needs_state && view < end_view; ++view) {
      read_view(at, frame, view, at.project(views[view].camera), reductions,
                [&](int, int, auto& reduction, Real sample, Real weight) {
                  reduction.add(sample, weight, view);
                });
    }

    GeometryGradient<T, kGeneral> geometry{at, this->layout, this->geometry_parts, shared.geometry};
    for (int view = at.first_view; view < end_view; ++view) {
      const VoxelProjection<Real> projection = at.project(views[view].camera);
      if (!block_any(projection.takes_part)) continue;
      Pack<Real, kPack> gradient;
      read_view(
          at, frame, view, projection, reductions,
          [&]<Reduce kSelected>(int group, int i, const ViewReduction<kSelected, Real>& reduction,
                                Real sample, Real weight) {
            gradient.lane[i] =
                reduction.compute_sample_gradient(grads[group][i], sample, weight, view);
            if (i == kPack - 1) shared.chains.gradients[thread][group] = gradient;
            if (kHasWeightGradient<kSelected> && weight_parts) {
              Real total = reduction.compute_weight_gradient(grads[group][i], sample, weight);
              PK_UNROLL
              for (int mask = 1; mask < kWarp; mask *= 2) total += shuffle_xor(total, mask);
              if (lane_index() == 0) shared.weight_grads[warp_index()][group * kPack + i] = total;
            }
          });
      this->add_geometry_gradient(geometry, at, frame, view, projection, 1, shared.chains);
      if (this->prepared.sums.real) {
        shared.chains.scatter(projection, 1, at.is_nearest(), this->layout, this->prepared.sums,
                              this->start(at, frame, view));
      } else {
        sync_block();
      }
      geometry.store_view(view);
      const int channel = at.chunk * channels + thread;
      if (kHasWeightGradient<kReduce> && weight_parts && thread < channels &&
          channel < weight_parts.size[3]) {
        Real total = 0;
        for (int warp = 0; warp < kWarps; ++warp) total += shared.weight_grads[warp][thread];
        weight_parts.at<Real>(at.grid, at.tile, view, channel) =
            total * this->in.template get_weight_scale<Real>(frame, channel);
      }
    }
    geometry.store_point();
  }
};

bool uses_linear_kernel(const UnprojectFields& in, bool needs_weights) {
  return is_linear_reduction(in) && !needs_weights;
}

PackedLayout make_layout(const UnprojectFields& in, bool is_general, bool needs_weights) {
  int max_groups = 0;
  dispatch_float(in.heatmaps.dtype, [&]<class T>() {
    max_groups = uses_linear_kernel(in, needs_weights) ? kMaxGroups<T>
                 : is_general                          ? kMaxPerChannelGroups<T, true>
                                                       : kMaxPerChannelGroups<T, false>;
  });
  return {in.heatmaps, max_groups};
}

}  // namespace

std::pair<int64_t, int64_t> count_unproject_parts(const GeneralUnprojectInputs& in,
                                                  bool needs_weights) {
  return {make_layout(in, true, needs_weights).chunks.value,
          VoxelTiling(in, kTileLength, 1).per_grid.value};
}

void unproject_backward(const GpuCall& call, const GeneralUnprojectInputs& in, const Tensor& grad,
                        const Tensor& fixed_scale, const Tensor& grad_heatmaps,
                        const Tensor& weight_parts, const Tensor& point_parts,
                        const Tensor& projection_parts) {
  const GeometryParts geometry_parts = {point_parts, projection_parts};
  const bool reads_heatmaps = weight_parts || geometry_parts || in.reduce == Reduce::max ||
                              in.reduce == Reduce::softmax || in.reduce == Reduce::variance;
  const bool is_general = !in.is_basic() || geometry_parts;
  const bool is_linear = uses_linear_kernel(in, bool(weight_parts));
  const bool is_tile_fixed = !call.tile || weight_parts || projection_parts;
  const PackedLayout layout = make_layout(in, is_general, bool(weight_parts));
  const VoxelTiling tiling(in, is_tile_fixed ? kTileLength : call.tile, layout.chunks.value);
  dispatch_float(in.heatmaps.dtype, [&]<class T>() {
    const Prepared<T> prepared = Packing<T>::prepare(call, in, is_general, layout, reads_heatmaps,
                                                     bool(grad_heatmaps), fixed_scale);
    const auto scatter = [&]<class Kernel>(const auto& inputs) {
      launch(call, tiling.blocks,
             Kernel{{inputs, layout, tiling, prepared, move_views_last(grad), weight_parts,
                     geometry_parts}});
    };
    if (is_general && is_linear) {
      scatter.template operator()<UnprojectBackwardLinear<T, true>>(in);
    } else if (is_general) {
      scatter.template operator()<UnprojectBackwardPerChannel<T, kRunTimeReduce, true>>(in);
    } else if (is_linear) {
      scatter.template operator()<UnprojectBackwardLinear<T, false>>(UnprojectInputs{in});
    } else {
      dispatch_reduce(in.reduce, [&]<Reduce kReduce>() {
        scatter.template operator()<UnprojectBackwardPerChannel<T, kReduce, false>>(
            UnprojectInputs{in});
      });
    }
    if (grad_heatmaps) Packing<T>::unpack(call, layout, prepared.sums, grad_heatmaps);
  });
}

}  // namespace pk
