// A recorded sequence of Triton launches, replayed on other tensors of the same signature.
#pragma once

#include <vector>

#include "common/cuda_driver.h"
#include "runtime/signature.h"

namespace pk {

// One 8-byte kernel parameter as (source, value): `value`, plus the address of tensor `source`
// unless that is -1. The driver copies as many low bytes as the kernel declares.
using Parameter = std::pair<int, uint64_t>;

struct Launch {
  uintptr_t function;
  unsigned programs, threads, shared_bytes;
  bool overlaps_previous;  // programmatic dependent launch
  std::vector<Parameter> parameters;
};

// Immutable, and without a stream or an address of its own: threads, streams and graph captures
// can share one.
class LaunchPlan {
 public:
  static constexpr size_t kMaxParameters = 128;

  LaunchPlan(int device, std::vector<Launch> launches)
      : device_(device), launches_(std::move(launches)) {
    for (const Launch& launch : launches_) {
      if (launch.parameters.size() > kMaxParameters)
        throw std::length_error("a kernel has more than kMaxParameters parameters");
    }
  }

  // Sources count the tensors in the nested tuples of `arguments`, depth first.
  void replay(uintptr_t stream, py::handle arguments) const {
    static const auto launch_kernel =
        driver::load_function<const driver::LaunchConfig*, uintptr_t, void**, void**>(
            "cuLaunchKernelEx");
    std::vector<uint64_t> addresses;
    addresses.reserve(32);
    collect_addresses(arguments.ptr(), addresses);
    // A launch blocks while the device's queue is full.
    const py::gil_scoped_release release;
    const driver::DeviceGuard guard(device_);
    for (const Launch& launch : launches_) {
      uint64_t values[kMaxParameters];
      void* pointers[kMaxParameters];
      for (size_t i = 0; const auto [source, value] : launch.parameters) {
        values[i] = value + (source < 0 ? 0 : addresses.at(source));
        pointers[i] = &values[i];
        ++i;
      }
      driver::LaunchAttribute overlap = {overlap.kProgrammaticStreamSerialization, {1}};
      const driver::LaunchConfig config = {.grid = {launch.programs, 1, 1},
                                           .block = {launch.threads, 1, 1},
                                           .shared_bytes = launch.shared_bytes,
                                           .stream = reinterpret_cast<void*>(stream),
                                           .attributes = &overlap,
                                           .attribute_count = launch.overlaps_previous};
      driver::check_status(launch_kernel(&config, launch.function, pointers, nullptr));
    }
  }

 private:
  static void collect_addresses(PyObject* value, std::vector<uint64_t>& addresses) {
    if (is_plain_tensor(value)) {
      dlpack::DLTensor tensor;
      if (!dlpack::describe(value, tensor)) throw py::error_already_set();
      addresses.push_back(reinterpret_cast<uint64_t>(tensor.data) + tensor.byte_offset);
    } else if (PyTuple_Check(value) || PyList_Check(value)) {
      for (PyObject* item : get_items(value)) collect_addresses(item, addresses);
    }
  }

  int device_;
  std::vector<Launch> launches_;
};

}  // namespace pk
