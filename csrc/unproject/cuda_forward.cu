// unproject's forward pass in CUDA. A thread keeps one voxel's chunk of channels in registers.
// The limit is the L1 cache, which cuda_layout.cuh is arranged for.
#include "unproject/cuda_packing.cuh"
#include "unproject/cuda_sampling.cuh"

namespace pk {
namespace {

// Long in z, so that a warp's pixels share cache lines.
constexpr int kTileLength = 16;

// With kLinear (see is_linear_reduction) it serves every linear reduction. A chunk has at most
// kGroups groups, and with kLinear but not kGeneral exactly that many.
template <class T, Reduce kReduce, bool kLinear, int kGroups, bool kGeneral>
struct UnprojectForward {
  using Real = RealOf<T>;
  static constexpr int kThreads = VoxelTiling::kVoxels, kChannels = kGroups * kPack;
  // As many as fit without spilling. With 4 groups the compiler issues all 16 loads at once.
  // On Blackwell, 5 groups need those registers too.
  static constexpr bool kNeedsRegisters = kGroups == 4 || (kGroups == 5 && kArchitecture >= 100);
  static constexpr int kMinBlocks = sizeof(T) == 8 ? 1 : !kLinear ? 2 : kNeedsRegisters ? 3 : 4;
  // Only for a channels-last volume. The odd pitch distributes the voxels over the banks.
  struct Shared {
    Real results[kThreads][kChannels + 1];
    T* targets[kThreads];
  };

  UnprojectInputsOf<kGeneral> in;
  PackedLayout layout;
  VoxelTiling tiling;
  Prepared<T> prepared;
  Tensor volume;

  PK_DEVICE int groups() const { return kLinear && !kGeneral ? kGroups : layout.groups.value; }

  PK_DEVICE void operator()(Shared& shared) const {
    const Voxel<Real, kGeneral> at(in, layout, tiling);
    const int64_t frame = in.get_frame(at.grid);
    const int view_count = frame < 0 ? 0 : in.heatmaps.size[1];
    const int first_channel = at.chunk * groups() * kPack, end_view = at.get_end_view(view_count);
    const PreparedView<Real>* views = prepared.views + int64_t{at.grid} * view_count;
    const Pack<T, kPack>* chunk =
        prepared.packed + layout.start(frame * view_count + at.first_view, at.chunk);

    Real sums[kGroups][kPack] = {}, weight_sum = 0;
    GroupReduction<kReduce, Real> reductions[kGroups];
    for (int view = at.first_view; view < end_view; ++view, chunk += layout.start(1, 0)) {
      const Real view_weight = kLinear ? views[view].weight : 1;
      const bool column_major = views[view].column_major;
      const VoxelProjection<Real> projection = at.project(views[view].camera);
      if (!projection.takes_part || view_weight == 0) continue;
      weight_sum += view_weight;
      if (kGeneral && kLinear && !projection.seen) continue;
      const Taps<Real, kGeneral> taps(projection.x, projection.y, view_weight, at.is_nearest());
      PK_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        if constexpr (kLinear) {
          if (!kGeneral || group < groups())
            taps.add_to(sums[group], chunk, group, column_major, layout);
        } else if (group < groups()) {
          Real values[kPack] = {};
          if (!kGeneral || projection.seen) taps.add_to(values, chunk, group, column_major, layout);
          if constexpr (kGeneral) {
            const Pack<Real, kPack> weights = prepared.get_weights(
                int64_t{at.grid} * view_count + view, first_channel + group * kPack);
            reductions[group].for_each_lane(in.reduce, [&](int i, auto& reduction) {
              reduction.add(values[i], weights.lane[i], view);
            });
          } else {
            PK_UNROLL
            for (int i = 0; i < kPack; ++i) {
              const Real weight = prepared.get_weight(int64_t{at.grid} * view_count + view,
                                                      first_channel + group * kPack + i);
              reductions[group].lanes[i].add(values[i], weight, view);
            }
          }
        }
      }
    }

    Real results[kChannels],
        scale = kLinear && in.reduce == Reduce::mean && weight_sum != 0 ? 1 / weight_sum : 1;
    if (frame == in.kOutOfRange) scale = NAN;
    PK_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      reductions[group].for_each_lane(in.reduce, [&](int i, auto& reduction) {
        results[group * kPack + i] = scale * (kLinear ? sums[group][i] : reduction.result());
      });
    }
    const int channels = min_value<int>(groups() * kPack, volume.size[1] - first_channel);
    T* target = at.template get_address<T>(volume, first_channel);
    if (volume.stride[1] == 1)
      return write_interleaved(shared, results, channels, at.inside ? target : nullptr);
    PK_UNROLL
    for (int i = 0; i < kChannels; ++i, target += volume.stride[1]) {
      if (at.inside && i < channels) *target = T(results[i]);
    }
  }

  // Through shared memory, so that neighbouring lanes write neighbouring elements.
  PK_DEVICE void write_interleaved(Shared& shared, const Real (&results)[kChannels], int channels,
                                   T* target) const {
    shared.targets[thread_index()] = target;
    PK_UNROLL
    for (int i = 0; i < kChannels; ++i) shared.results[thread_index()][i] = results[i];
    sync_warp();
    const float per_channel = 1.0f / channels;
    for (int index = lane_index(); index < kWarp * channels; index += kWarp) {
      const int lane = (index + 0.5f) * per_channel, channel = index - lane * channels;
      const int voxel = warp_index() * kWarp + lane;
      if (shared.targets[voxel]) shared.targets[voxel][channel] = T(shared.results[voxel][channel]);
    }
  }
};

}  // namespace

void unproject_forward(const GpuCall& call, const GeneralUnprojectInputs& in,
                       const Tensor& output) {
  const Tensor volume = move_views_last(output);
  dispatch_float(in.heatmaps.dtype, [&]<class T>() {
    const PackedLayout layout(in.heatmaps, kMaxGroups<T>);
    const VoxelTiling tiling(in, call.tile ? call.tile : kTileLength, layout.chunks.value);
    const Prepared<T> prepared = Packing<T>::prepare(call, in, !in.is_basic(), layout, true);
    const auto gather = [&]<Reduce kReduce, bool kLinear, int kGroups, bool kGeneral>(
                            const UnprojectInputsOf<kGeneral>& inputs) {
      const UnprojectForward<T, kReduce, kLinear, kGroups, kGeneral> kernel{inputs, layout, tiling,
                                                                            prepared, volume};
      launch(call, tiling.blocks, kernel, volume.stride[1] == 1);
    };
    if (!in.is_basic() && is_linear_reduction(in)) {
      gather.template operator()<Reduce::sum, true, kMaxGroups<T>>(in);
    } else if (!in.is_basic()) {
      gather.template operator()<kRunTimeReduce, false, kMaxGroups<T>>(in);
    } else if (is_linear_reduction(in)) {
      layout.dispatch_groups<kMaxGroups<T>>([&]<int kGroups>() {
        gather.template operator()<Reduce::sum, true, kGroups>(UnprojectInputs{in});
      });
    } else {
      dispatch_reduce(in.reduce, [&]<Reduce kReduce>() {
        gather.template operator()<kReduce, false, kMaxGroups<T>>(UnprojectInputs{in});
      });
    }
  });
}

}  // namespace pk
