// Whether bfloat16 products run on Intel's matrix unit, AMX. One setting serves every build.
#pragma once

namespace pk {

// `emulated` runs a software model of the instructions, for tests on other processors.
enum class AmxMode { off, native, emulated };

// By default `native` where the processor and the system allow it. The first call asks Linux for
// permission to use the tile registers.
AmxMode get_amx_mode();

// Throws std::invalid_argument for `native` where that is unavailable.
void set_amx_mode(AmxMode mode);

}  // namespace pk
