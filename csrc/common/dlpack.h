// Reads a torch tensor through DLPack's C exchange interface (version 1), which takes nanoseconds
// where the tensor's Python methods take a microsecond. These structs restate the part of its
// binary layout that is needed, so that the build needs no header of torch's.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

namespace pk::dlpack {

enum TypeCode : uint8_t { kInt = 0, kUnsigned = 1, kFloat = 2, kBFloat = 4, kBool = 6 };

// Valid while the tensor lives and keeps its shape.
struct DLTensor {
  char* data;
  int32_t device_type, device_index, ndim;
  TypeCode code;
  uint8_t bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct DLPackExchangeAPI {
  uint32_t major_version, minor_version;
  void *older, *allocate, *export_owned, *import_owned;
  int (*describe)(PyObject* tensor, DLTensor* out);
};

// Returns false, with a Python error set, for a tensor that DLPack cannot describe.
inline bool describe(pybind11::handle tensor, DLTensor& out) {
  static const DLPackExchangeAPI* const exchange = [] {
    const auto type = pybind11::module_::import("torch").attr("Tensor");
    const DLPackExchangeAPI* api = pybind11::capsule(type.attr("__dlpack_c_exchange_api__"));
    if (api->major_version != 1) throw pybind11::import_error("torch's DLPack is not version 1");
    return api;
  }();
  return exchange->describe(tensor.ptr(), &out) == 0;
}

}  // namespace pk::dlpack
