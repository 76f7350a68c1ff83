// Combines a block's contributions to each pixel before they go to global memory.
//
// Many voxels add to each pixel, and global atomics are slow; floating-point atomics on shared
// memory are loops. So for each view a block chains the taps that fall on one pixel, through a hash
// table. Threads then walk the chains, sum in registers, and issue one atomic per chain.
#pragma once

#include "unproject/cuda_packing.cuh"
#include "unproject/cuda_sampling.cuh"

namespace pk {
namespace {

// Lives in shared memory. Link t * kVoxels + v is tap t of voxel v.
template <class Real, int kGroups, bool kGeneral>
struct Chains {
  static constexpr int kVoxels = VoxelTiling::kVoxels, kLinks = 4 * kVoxels, kSide = 32, kNone = -1;
  struct alignas(8) Link {
    Real tap_weight;
    int next;
  };

  // Of each voxel's sample. An odd pitch spreads the voxels over the banks.
  Pack<Real, kPack> gradients[kVoxels][kGroups | 1];
  Link links[kLinks];
  uint32_t pixels[kLinks];
  int latest[kSide * kSide];  // the last link made at each pixel, modulo kSide both ways
  uint16_t heads[kLinks];
  int head_count;

  // All threads call this, once they have written `gradients`, and synchronise before the next
  // call.
  PK_DEVICE void scatter(const Projection<Real>& at, Real weight, bool is_nearest,
                         const PackedLayout& layout, const Sums<Real>& sums, int64_t start) {
    link(at, weight, is_nearest, layout);
    const int items = head_count * layout.groups.value;
    for (int item = thread_index(); item < items; item += kVoxels) {
      uint32_t chain = item;
      const uint32_t group = layout.groups.split_index(chain), head = heads[chain];
      const uint32_t pack = pixels[head] + group;
      if (sums.fixed) {
        add_in_fixed_point(head, group, sums, start + pack);
        continue;
      }
      Pack<Real, kPack> total = {};
      walk_chain(head, group, [&](int i, Real tap_weight, Real gradient) {
        total.lane[i] += tap_weight * gradient;
      });
      atomic_add((sums.real + start)[pack], total);
    }
  }

 private:
  PK_DEVICE void link(const Projection<Real>& at, Real weight, bool is_nearest,
                      const PackedLayout& layout) {
    const bool counts = at.seen && weight != 0;
    const Taps<Real, kGeneral> taps(counts ? at.x : 0, counts ? at.y : 0, weight, is_nearest);
    const auto pixel = [&](int tap) {
      return layout.get_sum_offset(taps.column + tap % 2, taps.row + tap / 2);
    };
    const int voxel = thread_index();
    PK_UNROLL
    for (int slot = 0; slot < kSide * kSide; slot += kVoxels) latest[slot + voxel] = kNone;
    if (voxel == 0) head_count = 0;
    PK_UNROLL
    for (int tap = 0; tap < 4; ++tap) {
      links[tap * kVoxels + voxel] = {taps.tap_weight[tap], kNone};
      pixels[tap * kVoxels + voxel] = pixel(tap);
    }
    sync_block();
    if (counts) {
      int before[4] = {}, starts = 0;
      PK_UNROLL
      for (int tap = 0; tap < 4; ++tap) {
        if (kGeneral && is_nearest && tap > 0) break;
        const int row = taps.row + tap / 2, column = taps.column + tap % 2;
        // The skew puts the pixels of a column, like those of a row, in different banks.
        const int slot = (row & (kSide - 1)) * kSide + ((column + 5 * row) & (kSide - 1));
        before[tap] = atomic_exchange(latest[slot], tap * kVoxels + voxel);
      }
      PK_UNROLL
      for (int tap = 0; tap < 4; ++tap) {
        if (kGeneral && is_nearest && tap > 0) break;
        // Another pixel in the slot only ends a chain early, at the cost of one more atomic.
        const uint32_t previous_pixel = pixels[before[tap] & (kLinks - 1)];
        if (previous_pixel != pixel(tap)) before[tap] = kNone;
        if (before[tap] != kNone) links[before[tap]].next = tap * kVoxels + voxel;
        starts += before[tap] == kNone;
      }
      int head = starts ? atomic_add(head_count, starts) : 0;
      PK_UNROLL
      for (int tap = 0; tap < 4; ++tap) {
        if (before[tap] == kNone) heads[head++] = tap * kVoxels + voxel;
      }
    }
    sync_block();
  }

  template <class Add>
  PK_DEVICE void walk_chain(int index, uint32_t group, Add add) const {
    do {
      const Link link = links[index];
      const Pack<Real, kPack> gradient = gradients[index & (kVoxels - 1)][group];
      PK_UNROLL
      for (int i = 0; i < kPack; ++i) add(i, link.tap_weight, gradient.lane[i]);
      index = link.next;
    } while (index != kNone);
  }

  // Each term is rounded on its own, since the order of a chain differs from run to run.
  PK_DEVICE void add_in_fixed_point(int head, uint32_t group, const Sums<Real>& sums,
                                    int64_t target) const {
    const double scale = *sums.scale;
    int64_t whole[kPack] = {};
    Pack<Real, kPack> not_finite = {};
    bool finite = true;
    walk_chain(head, group, [&](int i, Real tap_weight, Real gradient) {
      const Real term = tap_weight * gradient;
      if (fabs(term) < INFINITY) {
        whole[i] += llrint(term * scale);
      } else {
        not_finite.lane[i] += term;
        finite = false;
      }
    });
    PK_UNROLL
    for (int i = 0; i < kPack; ++i) atomic_add(sums.fixed[target].lane[i], whole[i]);
    if (!finite) atomic_add(sums.real[target], not_finite);
  }
};

}  // namespace
}  // namespace pk
