// The few CUDA driver functions that the extensions call. They are loaded at run time and their
// types are restated, so that the build needs no toolkit and the import needs no driver.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <stdexcept>
#include <string>

namespace pk::driver {

// torch's device indices are int8.
constexpr int kMaxDevices = 128;

// CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
  static constexpr int kProgrammaticStreamSerialization = 6;
  int id;
  alignas(8) int value[16];
};
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

template <class... Arguments>
auto load_function(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* const function = library ? dlsym(library, name) : nullptr;
  if (!function) throw std::runtime_error(std::string("no CUDA driver provides ") + name);
  return reinterpret_cast<int (*)(Arguments...)>(function);
}

inline void check_status(int status) {
  if (status == 0) return;
  const char* message = "unknown error";
  load_function<int, const char**>("cuGetErrorString")(status, &message);
  throw std::runtime_error(std::string("CUDA driver error: ") + (message ? message : "unknown"));
}

inline void* get_primary_context(int device) {
  static std::atomic<void*> contexts[kMaxDevices];
  void* context = contexts[device];
  if (!context) {
    int handle;
    check_status(load_function<unsigned>("cuInit")(0));
    check_status(load_function<int*, int>("cuDeviceGet")(&handle, device));
    check_status(load_function<void**, int>("cuDevicePrimaryCtxRetain")(&context, handle));
    contexts[device] = context;
  }
  return context;
}

// Makes `device` current for its lifetime. Restoring with cudaSetDevice would create a context on
// the previous device, which is GPU 0 on a thread that never chose one; popping creates none.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) {
    static const auto get_device = load_function<int*>("cuCtxGetDevice");
    static const auto push_context = load_function<void*>("cuCtxPushCurrent_v2");
    int current;
    pushed_ = get_device(&current) != 0 || current != device;
    if (pushed_) check_status(push_context(get_primary_context(device)));
  }
  ~DeviceGuard() {
    static const auto pop_context = load_function<void**>("cuCtxPopCurrent_v2");
    void* context;
    if (pushed_) pop_context(&context);
  }
  DeviceGuard(const DeviceGuard&) = delete;

 private:
  bool pushed_;
};

}  // namespace pk::driver
