// pose_kernels._runtime: the per-call host work that is too slow in Python.
#include <pybind11/stl.h>

#include "runtime/launch_plan.h"
#include "runtime/signature.h"

namespace pk {
namespace {

// get_signature(getters, *arguments). Bound without pybind11, whose overhead would be a third of
// it.
PyObject* get_signature(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count < 1 || !PyTuple_Check(arguments[0])) {
    return PyErr_Format(PyExc_TypeError, "the first argument must be a tuple of callables");
  }
  try {
    Signature signature;
    for (PyObject* getter : get_items(arguments[0])) {
      const auto state = py::reinterpret_steal<py::object>(PyObject_CallNoArgs(getter));
      if (!state) return nullptr;
      if (!signature.append(state.ptr())) Py_RETURN_NONE;
    }
    for (Py_ssize_t i = 1; i < count; ++i) {
      if (!signature.append(arguments[i])) Py_RETURN_NONE;
    }
    return signature.to_bytes();
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  }
}

PyMethodDef functions[] = {
    {"get_signature", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(get_signature)),
     METH_FASTCALL,
     "Bytes that identify what `getters` return and the arguments' metadata, or None."},
    {}};

}  // namespace
}  // namespace pk

PYBIND11_MODULE(_runtime, module) {
  using namespace pk;
  if (PyModule_AddFunctions(module.ptr(), functions) != 0) throw py::error_already_set();
  py::class_<Launch>(module, "Launch", py::module_local())
      .def(py::init<uintptr_t, unsigned, unsigned, unsigned, bool, std::vector<Parameter>>(),
           py::arg("function"), py::arg("programs"), py::arg("threads"), py::arg("shared_bytes"),
           py::arg("overlaps_previous"), py::arg("parameters"));
  py::class_<LaunchPlan>(module, "LaunchPlan", py::module_local())
      .def(py::init<int, std::vector<Launch>>())
      .def("replay", &LaunchPlan::replay);
}
