// pose_kernels._cpu: the CPU kernels, in the best instruction set that this machine runs.
#include <atomic>
#include <string>
#include <vector>

#include "common/binding.h"
#include "common/cpu_kernels.h"
#include "common/cpu_memory.h"
#include "graph_conv/cpu_amx_mode.h"

namespace pk {

namespace baseline {
extern const CpuKernels kKernels;
}
namespace avx2 {
extern const CpuKernels kKernels;
}
namespace avx512 {
extern const CpuKernels kKernels;
}

namespace {

struct InstructionSet {
  const char* name;
  const CpuKernels* kernels;
};

// Best first.
const std::vector<InstructionSet> kSupported = [] {
  std::vector<InstructionSet> sets;
#ifdef PK_X86_KERNELS
  __builtin_cpu_init();
  // Every processor with these two has F16C as well.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      sets.push_back({"avx512", &avx512::kKernels});
    }
    sets.push_back({"avx2", &avx2::kKernels});
  }
#endif
  sets.push_back({"baseline", &baseline::kKernels});
  return sets;
}();

std::atomic<const InstructionSet*> chosen = kSupported.data();

py::list instruction_sets() {
  py::list names;
  for (const InstructionSet& set : kSupported) names.append(set.name);
  return names;
}

void set_instruction_set(const std::string& name) {
  const auto found = std::ranges::find(kSupported, name, &InstructionSet::name);
  if (found == kSupported.end()) {
    throw py::value_error("this machine does not run the instruction set '" + name +
                          "': choose from " + std::string(py::str(instruction_sets())));
  }
  chosen = &*found;
}

template <class... Arguments>
void bind_kernel(py::module_& module, const char* name,
                 void (*CpuKernels::*kernel)(int, Arguments...)) {
  const auto call = [kernel](int threads, Arguments... arguments) {
    (chosen.load()->kernels->*kernel)(std::max(threads, 1), arguments...);
  };
  module.def(name, call, py::call_guard<py::gil_scoped_release>());
}

}  // namespace

void read(py::handle source, GraphConvInputs& in) {
  read_fields(source, in.x, in.weight, in.node_weight, in.bias, in.edge_weight, in.sender_weight,
              in.values, in.edges, in.offsets, in.relu);
}

void read(py::handle source, GraphConvGradients& out) {
  read_fields(source, out.x, out.weight, out.node_weight, out.bias, out.edge_weight,
              out.sender_weight);
}

}  // namespace pk

namespace pybind11::detail {
template <>
struct type_caster<pk::GraphConvInputs> : pk::Caster<pk::GraphConvInputs> {};
template <>
struct type_caster<pk::GraphConvGradients> : pk::Caster<pk::GraphConvGradients> {};
}  // namespace pybind11::detail

PYBIND11_MODULE(_cpu, module) {
  using pk::CpuKernels;
  module.def("instruction_sets", pk::instruction_sets, "Those that this machine runs, best first.");
  module.def("instruction_set", [] { return pk::chosen.load()->name; }, "The one in use.");
  module.def("set_instruction_set", pk::set_instruction_set, "For tests: use another one.");
  pybind11::enum_<pk::AmxMode>(module, "AmxMode", pybind11::module_local())
      .value("off", pk::AmxMode::off)
      .value("native", pk::AmxMode::native)
      .value("emulated", pk::AmxMode::emulated);
  module.def("get_amx_mode", pk::get_amx_mode, "How graph_conv's bfloat16 products use AMX.");
  module.def("set_amx_mode", pk::set_amx_mode, "For tests and benchmarks: use another mode.");
  module.def("release_memory", pk::release_memory, "Give back the memory kept for later calls.");
  pk::bind_kernel(module, "graph_conv_forward", &CpuKernels::graph_conv_forward);
  pk::bind_kernel(module, "graph_conv_backward", &CpuKernels::graph_conv_backward);
  pk::bind_kernel(module, "unproject_forward", &CpuKernels::unproject_forward);
  pk::bind_kernel(module, "unproject_backward", &CpuKernels::unproject_backward);
  pk::bind_kernel(module, "soft_argmax_forward", &CpuKernels::soft_argmax_forward);
  pk::bind_kernel(module, "soft_argmax_backward", &CpuKernels::soft_argmax_backward);
  pk::bind_kernel(module, "render_heatmaps", &CpuKernels::render_heatmaps);
  pk::bind_kernel(module, "render_heatmaps_backward", &CpuKernels::render_heatmaps_backward);
}
