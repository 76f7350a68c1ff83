// Turns torch tensors, and the ops' Inputs tuples, into plain structs.
// The Python side has checked shapes, dtypes and devices, and keeps the tensors alive.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "common/dlpack.h"
#include "common/tensor.h"
#include "soft_argmax/softmax_state.h"
#include "unproject/inputs.h"

namespace pk {

namespace py = pybind11;

inline DType get_dtype(const dlpack::DLTensor& tensor) {
  const auto is = [&](dlpack::TypeCode code, int bits) {
    return tensor.code == code && tensor.bits == bits;
  };
  if (is(dlpack::kFloat, 32)) return DType::float32;
  if (is(dlpack::kBFloat, 16)) return DType::bfloat16;
  if (is(dlpack::kFloat, 16)) return DType::float16;
  if (is(dlpack::kFloat, 64)) return DType::float64;
  if (is(dlpack::kInt, 32)) return DType::int32;
  if (is(dlpack::kInt, 64)) return DType::int64;
  if (is(dlpack::kUnsigned, 8) || is(dlpack::kBool, 8)) return DType::uint8;
  throw py::type_error("the kernels do not support DLPack dtype code " +
                       std::to_string(tensor.code) + " with " + std::to_string(tensor.bits) +
                       " bits");
}

inline Tensor to_tensor_view(py::handle source) {
  Tensor tensor;
  if (source.is_none()) return tensor;
  dlpack::DLTensor description;
  if (!dlpack::describe(source, description)) throw py::error_already_set();
  if (description.ndim > Tensor::kMaxDims) {
    throw py::type_error("tensor has " + std::to_string(description.ndim) +
                         " dimensions, but the kernels support at most " +
                         std::to_string(Tensor::kMaxDims));
  }
  tensor.pointer = description.data + description.byte_offset;
  tensor.dtype = get_dtype(description);
  tensor.ndim = description.ndim;
  std::copy_n(description.shape, description.ndim, tensor.size);
  std::copy_n(description.strides, description.ndim, tensor.stride);
  return tensor;
}

inline void read(py::handle source, Tensor& tensor) { tensor = to_tensor_view(source); }
inline void read(py::handle source, bool& flag) { flag = source.cast<bool>(); }
inline void read(py::handle source, double& number) { number = source.cast<double>(); }

inline void read(py::handle source, int64_t (&shape)[3]) {
  const auto sizes = py::reinterpret_borrow<py::sequence>(source);
  for (int axis = 0; axis < 3; ++axis) shape[axis] = sizes[axis].cast<int64_t>();
}

// The enumerator at the index of the string `source` in `names`. None is the first.
template <class Enum>
void read_enum(py::handle source, Enum& value, std::initializer_list<std::string_view> names) {
  const auto name = source.is_none() ? *names.begin() : source.cast<std::string_view>();
  value = static_cast<Enum>(std::ranges::find(names, name) - names.begin());
}

inline void read(py::handle source, Reduce& reduce) {
  read_enum(source, reduce, {"mean", "sum", "max", "softmax", "variance", "none"});
}
inline void read(py::handle source, Mode& mode) {
  read_enum(source, mode, {"bilinear", "nearest"});
}
inline void read(py::handle source, Padding& padding) {
  read_enum(source, padding, {"none", "zeros", "border"});
}

// Reads the leading items of a tuple into `fields`, in order.
template <class... Fields>
void read_fields(py::handle source, Fields&... fields) {
  const auto description = py::reinterpret_borrow<py::tuple>(source);
  size_t index = 0;
  (read(description[index++], fields), ...);
}

inline void read(py::handle source, GeneralUnprojectInputs& in) {
  read_fields(source, in.heatmaps, in.view_weights, in.frame_index, in.K, in.R, in.t, in.image_size,
              in.distortion, in.fisheye, in.image_to_heatmap, in.center, in.spacing, in.rotation,
              in.points, in.shape, in.reduce, in.mode, in.padding);
}

inline void read(py::handle source, SoftArgmaxInputs& in) {
  Tensor beta_tensor;
  read_fields(source, in.logits, in.center, in.spacing, in.rotation, beta_tensor, in.beta.value,
              in.stats);
  in.beta.pointer = beta_tensor.data<double>();
  in.space = in.spacing.ndim == 2 ? OutputSpace::per_grid_spacing : OutputSpace::shared_spacing;
  if (Tensor& logits = in.logits; logits.ndim == 4) {
    in.space = OutputSpace::pixels;
    logits.ndim = 5;
    logits.size[4] = std::exchange(logits.size[3], 1);
    logits.stride[4] = logits.stride[3];
  }
}

template <class T>
struct Caster {
  PYBIND11_TYPE_CASTER(T, py::detail::const_name("object"));
  bool load(py::handle source, bool) {
    read(source, value);
    return true;
  }
};

}  // namespace pk

namespace pybind11::detail {
template <>
struct type_caster<pk::Tensor> : pk::Caster<pk::Tensor> {};

template <>
struct type_caster<pk::GeneralUnprojectInputs> : pk::Caster<pk::GeneralUnprojectInputs> {};
template <>
struct type_caster<pk::SoftArgmaxInputs> : pk::Caster<pk::SoftArgmaxInputs> {};
}  // namespace pybind11::detail
