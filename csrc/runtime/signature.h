// The key of the plan caches: everything about a call's arguments except the tensors' contents.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <span>
#include <string>

#include "common/dlpack.h"

namespace pk {

namespace py = pybind11;

// The items of a tuple or a list.
inline std::span<PyObject* const> get_items(PyObject* sequence) {
  return {PySequence_Fast_ITEMS(sequence), size_t(PySequence_Fast_GET_SIZE(sequence))};
}

// Subclasses other than Parameter can override what an op does, so they take the dispatcher.
inline bool is_plain_tensor(PyObject* object) {
  static PyObject* const kTypes[] = {
      py::object(py::module_::import("torch").attr("Tensor")).release().ptr(),
      py::object(py::module_::import("torch.nn").attr("Parameter")).release().ptr()};
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  return type == kTypes[0] || type == kTypes[1];
}

class Signature {
 public:
  Signature() { bytes_.reserve(1024); }

  // Returns false for a value that has no signature: a fake, batched, sparse or lazily negated
  // tensor, a symbolic number, or any other object.
  bool append(PyObject* value) {
    if (is_plain_tensor(value)) return append_tensor(value);
    if (value == Py_None || PyBool_Check(value)) return append_scalar('c', value);
    if (PyFloat_CheckExact(value)) return append_scalar('f', PyFloat_AS_DOUBLE(value));
    if (PyLong_CheckExact(value)) {
      int overflow;
      return append_scalar('i', PyLong_AsLongLongAndOverflow(value, &overflow)) && !overflow;
    }
    if (PyUnicode_CheckExact(value)) {
      Py_ssize_t length;
      const char* text = PyUnicode_AsUTF8AndSize(value, &length);
      if (!text) return PyErr_Clear(), false;
      return append_scalar('s', length) && append_array(text, length);
    }
    if (!PyTuple_Check(value) && !PyList_Check(value)) return false;
    const auto items = get_items(value);
    return append_scalar('l', items.size()) &&
           std::ranges::all_of(items, [&](PyObject* item) { return append(item); });
  }

  PyObject* to_bytes() const { return PyBytes_FromStringAndSize(bytes_.data(), bytes_.size()); }

 private:
  // Triton specialises kernels on whether a pointer is a multiple of this.
  static constexpr uintptr_t kAlignment = 16;

  bool append_tensor(PyObject* object) {
    static const auto get_member = [](const char* name) {
      return py::object(py::module_::import("torch").attr("Tensor").attr(name)).release().ptr();
    };
    static PyObject* const kIsNeg = get_member("is_neg");
    static PyObject* const kRequiresGrad = get_member("requires_grad");
    const auto is_true = [](PyObject* result) {
      if (!result) throw py::error_already_set();
      return py::reinterpret_steal<py::object>(result).ptr() == Py_True;
    };
    dlpack::DLTensor tensor;
    if (!dlpack::describe(object, tensor)) return PyErr_Clear(), false;
    // torch's lazy zero tensors have elements but no memory.
    if (!tensor.data && std::count(tensor.shape, tensor.shape + tensor.ndim, 0) == 0) return false;
    if (is_true(PyObject_CallOneArg(kIsNeg, object))) return false;
    const int16_t properties[] = {
        int16_t(tensor.device_type),
        int16_t(tensor.device_index),
        int16_t(tensor.code << 8 | tensor.bits),
        int16_t(tensor.ndim),
        int16_t(reinterpret_cast<uintptr_t>(tensor.data + tensor.byte_offset) % kAlignment),
        is_true(Py_TYPE(kRequiresGrad)->tp_descr_get(kRequiresGrad, object, nullptr))};
    return append_scalar('t', properties) && append_array(tensor.shape, tensor.ndim) &&
           append_array(tensor.strides, tensor.ndim);
  }

  template <class T>
  bool append_scalar(char tag, const T& value) {
    bytes_.push_back(tag);
    return append_array(&value, 1);
  }

  template <class T>
  bool append_array(const T* values, size_t count) {
    bytes_.append(reinterpret_cast<const char*>(values), count * sizeof(T));
    return true;
  }

  std::string bytes_;
};

}  // namespace pk
