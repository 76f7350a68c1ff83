// pose_kernels._cuda, and from the same source its variants for tests (see cmake/cuda.cmake).
#include <pybind11/stl.h>

#include <map>
#include <vector>

#include "common/binding.h"
#include "common/gpu_call.h"

namespace pk {
namespace {

// Tile sizes by launcher, in place of its own choice while not 0. For `make gpu-tune`.
std::map<std::string, int> tile_overrides;

// In Python the launcher's arguments follow a device index, a function that returns the current
// stream, and one from a byte count and a device index to a tensor.
template <class... Arguments>
void bind_launcher(py::module_& module, const char* name,
                   void (*launcher)(const GpuCall&, const Arguments&...)) {
  const int* tile = &tile_overrides[name];
  module.def(name, [launcher, tile](int device, py::handle get_stream, py::handle allocate_scratch,
                                    const Arguments&... arguments) {
    std::vector<py::object> scratch;
    const auto allocate = [&](int64_t bytes) {
      return to_tensor_view(scratch.emplace_back(allocate_scratch(bytes, device))).pointer;
    };
    launcher({device, PyLong_AsVoidPtr(get_stream().ptr()), std::cref(allocate), *tile},
             arguments...);
  });
}

}  // namespace
}  // namespace pk

PYBIND11_MODULE(PK_MODULE, module) {
  using namespace pk;
  module.attr("on_host") = bool(PK_ON_HOST);
  module.attr("toolkit") = PK_CUDA_TOOLKIT;
  module.def("get_unusable_reason", get_unusable_reason);
  module.def("set_tile", [](const std::string& name, int tile) { tile_overrides.at(name) = tile; });
  bind_launcher(module, "render_heatmaps", render_heatmaps);
  bind_launcher(module, "render_heatmaps_backward", render_heatmaps_backward);
  bind_launcher(module, "soft_argmax_forward", soft_argmax_forward);
  bind_launcher(module, "soft_argmax_backward", soft_argmax_backward);
  bind_launcher(module, "unproject_forward", unproject_forward);
  bind_launcher(module, "unproject_backward", unproject_backward);
  module.def("count_unproject_parts", count_unproject_parts);
}
