#include "graph_conv/cpu_amx_mode.h"

#include <atomic>
#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace pk {
namespace {

bool enable_amx() {
#if defined(__x86_64__)
  constexpr unsigned kFeatureLeaf = 7, kAmxBf16AndTile = 1 << 22 | 1 << 24;
  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA. The permission holds for all threads.
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(kFeatureLeaf, 0, &eax, &ebx, &ecx, &edx) &&
         (edx & kAmxBf16AndTile) == kAmxBf16AndTile &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

std::atomic<AmxMode>& get_setting() {
  static std::atomic<AmxMode> mode = enable_amx() ? AmxMode::native : AmxMode::off;
  return mode;
}

}  // namespace

AmxMode get_amx_mode() { return get_setting(); }

void set_amx_mode(AmxMode mode) {
  if (mode == AmxMode::native && !enable_amx()) {
    throw std::invalid_argument("AMX-BF16 is unavailable on this processor or system");
  }
  get_setting() = mode;
}

}  // namespace pk
