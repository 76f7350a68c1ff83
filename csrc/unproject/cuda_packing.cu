// The kernels before and after unproject's main ones: into the packed layout, and back.
#include "unproject/cuda_packing.cuh"

namespace pk {
namespace {

// Everything that must precede the main kernel, in one launch. The first blocks set up a view each,
// which is a long chain of steps; meanwhile the others pack the heatmaps and clear the sums.
template <class T, bool kGeneral>
struct UnprojectPrepare {
  using Real = RealOf<T>;
  using Zeros = Pack<int, 4>;
  static constexpr int kThreads = 128, kMinBlocks = 4, kPerThread = 8;
  static constexpr int kPerBlock = kThreads * kPerThread, kTile = 32;  // pixels to a side
  using Shared = CameraGridParams;

  UnprojectInputsOf<kGeneral> in;
  PackedLayout layout;
  Prepared<T> out;
  int64_t zeros;
  uint32_t view_blocks, pack_blocks;
  Divisor view_count, tiles_across, tiles_down, all_groups;

  // Whether the grids' z is closer to vertical than to horizontal in the image, for the first grid.
  // Only the speed depends on the answer.
  PK_DEVICE bool is_z_vertical(int64_t frame, int64_t view) const {
    const int row = lane_index() / 4 % 2, axis = lane_index() % 4;
    const int in_range = min_value(axis, 2);
    const float z = in.rotation ? in.rotation.load_double(0, in_range, 2) : axis == 2;
    // Summed as integers, since every lane of every block must get the same result.
    const float term = axis < 3 ? z * float(in.R.load_double(frame, view, row, in_range)) : 0;
    int along = fminf(fmaxf(term, -1), 1) * 1024;
    along += shuffle_xor(along, 1);
    along += shuffle_xor(along, 2);
    const int other = shuffle_xor(along, 4);
    return abs(row ? along : other) > abs(row ? other : along);
  }

  PK_DEVICE void set_up_view(uint32_t index, CameraGridParams& params) const {
    uint32_t grid = index;
    const uint32_t view = view_count.split_index(grid);
    const int64_t frame = in.get_frame(grid);
    if (frame < 0) return;
    PreparedView<Real>& prepared = out.views[index];
    const int thread = thread_index();
    if (thread < params.kCount) params.set(thread, in.load_param(thread, grid, frame, view));
    if (warp_index() == 2) {
      const bool column_major = is_z_vertical(frame, view);
      if (lane_index() == 0) prepared.column_major = column_major;
    }
    if (warp_index() == 3) {
      for (int channel = lane_index(); channel < (out.weights ? out.channels : 1);
           channel += kWarp) {
        const int source = kGeneral ? min_value<int>(channel, in.heatmaps.size[2] - 1) : channel;
        const Real weight = in.template get_scaled_weight<Real>(frame, view, source);
        if (channel == 0) prepared.weight = weight;
        if (out.weights) out.weights[int64_t{index} * out.channels + channel] = weight;
      }
    }
    sync_block();
    if (thread == 0)
      prepared.camera = in.template make_grid_view<Real>(params, in.is_fisheye(frame, view));
  }

  // One tile of one group. A warp's 8 x 4 pixels are whole sectors to read, and to write either
  // way.
  PK_DEVICE void pack(uint32_t block) const {
    const Tensor& heatmaps = in.heatmaps;
    const int64_t* stride = heatmaps.stride;
    const int column =
        tiles_across.split_index(block) * kTile + warp_index() * 8 + lane_index() % 8;
    const int first_row = tiles_down.split_index(block) * kTile + lane_index() / 8;
    Pack<T, kPack>* target = out.packed + int64_t{block} * layout.pixels;
    const int channel = all_groups.split_index(block) * kPack, view = view_count.split_index(block);
    const int lanes = column > 0 && column <= heatmaps.size[4] ? heatmaps.size[2] - channel : 0;
    const T* source = &heatmaps.at<T>(block, view, channel, first_row - 1, column - 1);
    const uint32_t height = heatmaps.size[3];
    Pack<T, kPack> packs[kPerThread] = {};
    PK_UNROLL
    for (int step = 0; step < kPerThread; ++step, source += 4 * stride[3]) {
      const bool inside = static_cast<uint32_t>(first_row + 4 * step - 1) < height;
      PK_UNROLL
      for (int i = 0; i < kPack; ++i) {
        if (inside && i < lanes) packs[step].lane[i] = source[i * stride[2]];
      }
    }
    const bool column_major = is_z_vertical(block, view);
    const uint32_t row_step = column_major ? 1 : layout.columns;
    target += column * (column_major ? layout.rows : 1);
    PK_UNROLL
    for (int step = 0; step < kPerThread; ++step) {
      const uint32_t row = first_row + 4 * step;
      if (row < layout.rows && uint32_t(column) < layout.columns)
        target[row * row_step] = packs[step];
    }
  }

  PK_DEVICE void clear(uint32_t block) const {
    PK_UNROLL
    for (int step = 0; step < kPerThread; ++step) {
      const int64_t index = int64_t{block} * kPerBlock + step * kThreads + thread_index();
      if (index < zeros) reinterpret_cast<Zeros*>(out.sums.real)[index] = {};
    }
  }

  PK_DEVICE void operator()(Shared& shared) const {
    const uint32_t block = block_index();
    if (block < view_blocks) return set_up_view(block, shared);
    if (block < view_blocks + pack_blocks) return pack(block - view_blocks);
    clear(block - view_blocks - pack_blocks);
  }
};

// From the packed sums to the gradient's own dtype and strides. A thread takes one pixel's chunk.
template <class T>
struct UnprojectUnpack {
  using Real = RealOf<T>;
  static constexpr int kThreads = 256, kMinBlocks = 4, kGroups = kMaxGroups<T>;
  struct Shared {};

  PackedLayout layout;
  Sums<Real> sums;
  Tensor target;
  Divisor blocks_per_map, view_count, width;

  PK_DEVICE void operator()(Shared&) const {
    uint32_t block = block_index(),
             row = blocks_per_map.split_index(block) * kThreads + thread_index();
    const uint32_t column = width.split_index(row);
    if (row >= target.size[3]) return;
    const int64_t source = int64_t{block} * layout.chunk_packs + layout.get_sum_offset(column, row);
    const int groups = layout.groups.value,
              first = layout.chunks.split_index(block) * groups * kPack;
    const int count = min_value<int>(groups * kPack, target.size[2] - first);
    const uint32_t view = view_count.split_index(block);
    Pack<Real, kPack> totals[kGroups];
    PK_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      if (group < groups) totals[group] = sums.real[source + group];
    }
    T* element = &target.at<T>(block, view, first, row, column);
    PK_UNROLL
    for (int i = 0; i < kGroups * kPack; ++i, element += target.stride[2]) {
      if (i >= count) break;
      Real total = totals[i / kPack].lane[i % kPack];
      if (sums.fixed) total += sums.fixed[source + i / kPack].lane[i % kPack] * sums.scale[1];
      *element = T(total);
    }
  }
};

}  // namespace

template <class T>
Prepared<T> Packing<T>::prepare(const GpuCall& call, const GeneralUnprojectInputs& in,
                                bool is_general, const PackedLayout& layout, bool with_heatmaps,
                                bool with_sums, const Tensor& fixed_scale) {
  using Kernel = UnprojectPrepare<T, false>;
  using Real = RealOf<T>;
  const int64_t views = in.center.size[0] * in.heatmaps.size[1], elements = layout.packs() * kPack;
  const auto align = [](int64_t bytes) { return ceil_div<int64_t>(bytes, 128) * 128; };
  const int64_t view_bytes = align(views * sizeof(PreparedView<Real>));
  const int channels =
      to_checked_int32(is_general ? int64_t{layout.chunks.value} * layout.groups.value * kPack
                                  : in.heatmaps.size[2]);
  const int64_t weight_bytes = in.view_weights ? align(views * channels * sizeof(Real)) : 0;
  const int64_t real_bytes = with_sums ? elements * sizeof(Real) : 0;
  const int64_t fixed_bytes = with_sums && fixed_scale ? elements * sizeof(int64_t) : 0;
  const int64_t packed_bytes = with_heatmaps ? elements * sizeof(T) : 0;
  char* next = static_cast<char*>(
      call.allocate(view_bytes + weight_bytes + real_bytes + fixed_bytes + packed_bytes));
  const auto take = [&]<class Part>(Part*& part, int64_t bytes) {
    part = bytes ? reinterpret_cast<Part*>(next) : nullptr;
    next += bytes;
  };
  Prepared<T> out;
  take(out.views, view_bytes);
  take(out.weights, weight_bytes);
  out.channels = channels;
  take(out.sums.real, real_bytes);
  take(out.sums.fixed, fixed_bytes);
  take(out.packed, packed_bytes);
  out.sums.scale = fixed_scale.data<double>();

  const Divisor across(ceil_div<int64_t>(layout.columns, Kernel::kTile));
  const Divisor down(ceil_div<int64_t>(layout.rows, Kernel::kTile));
  const int64_t tiles = layout.maps * layout.groups.value * across.value * down.value;
  const uint32_t view_blocks = to_checked_int32(views),
                 pack_blocks = to_checked_int32(with_heatmaps ? tiles : 0);
  const int64_t zeros = (real_bytes + fixed_bytes) / sizeof(typename Kernel::Zeros);
  const auto launch_with = [&]<bool kGeneral>(const UnprojectInputsOf<kGeneral>& inputs) {
    launch(call, ceil_div<int64_t>(zeros, Kernel::kPerBlock) + view_blocks + pack_blocks,
           UnprojectPrepare<T, kGeneral>{inputs, layout, out, zeros, view_blocks, pack_blocks,
                                         Divisor(in.heatmaps.size[1]), across, down,
                                         Divisor(layout.chunks.value * layout.groups.value)});
  };
  is_general ? launch_with(in) : launch_with(UnprojectInputs{in});
  return out;
}

template <class T>
void Packing<T>::unpack(const GpuCall& call, const PackedLayout& layout,
                        const Sums<RealOf<T>>& sums, const Tensor& target) {
  const int64_t* size = target.size;
  const Divisor blocks_per_map(ceil_div<int64_t>(size[3] * size[4], UnprojectUnpack<T>::kThreads));
  launch(
      call, layout.maps * blocks_per_map.value,
      UnprojectUnpack<T>{layout, sums, target, blocks_per_map, Divisor(size[1]), Divisor(size[4])});
}

template struct Packing<float>;
template struct Packing<double>;
template struct Packing<Half>;
template struct Packing<BFloat16>;

}  // namespace pk
