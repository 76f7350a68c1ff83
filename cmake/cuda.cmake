# pose_kernels._cuda where nvcc is, and for tests the same kernels built to run on the CPU.
set(cuda_kernels
    csrc/common/device_probe.cu
    csrc/render_heatmaps/cuda.cu
    csrc/soft_argmax/cuda.cu
    csrc/unproject/cuda_backward.cu
    csrc/unproject/cuda_forward.cu
    csrc/unproject/cuda_packing.cu)

function(add_cuda_module name on_host toolkit)
  pybind11_add_module(${name} NO_EXTRAS csrc/cuda_module.cpp ${ARGN})
  target_compile_definitions(
    ${name} PRIVATE PK_MODULE=${name} PK_ON_HOST=${on_host} PK_CUDA_TOOLKIT="${toolkit}")
  install(TARGETS ${name} DESTINATION pose_kernels)
endfunction()

set(build_cuda OFF)
if(POSE_KERNELS_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_output)
    string(REGEX MATCH "release ([0-9.]+)" nvcc_output "${nvcc_output}")
    set(nvcc_version ${CMAKE_MATCH_1})
  endif()
  # Vector atomics came with 12.1.
  if(nvcc_version VERSION_GREATER_EQUAL 12.1)
    set(build_cuda ON)
  elseif(NOT POSE_KERNELS_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "POSE_KERNELS_CUDA is ON, but nvcc 12.1 or newer was not found")
  endif()
endif()

if(build_cuda)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # sm_80 code also serves sm_86 and sm_89. The driver compiles the PTX of 90 for sm_100 and for
    # any later card without machine code here.
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
    if(nvcc_version VERSION_GREATER_EQUAL 12.8)
      list(APPEND CMAKE_CUDA_ARCHITECTURES 120-real)
    endif()
  endif()
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  add_library(cuda_objects OBJECT ${cuda_kernels})
  target_compile_definitions(cuda_objects PRIVATE PK_CUDA_TOOLKIT="${CMAKE_CUDA_COMPILER_VERSION}")
  # Division good to 2 ulp, without the call to a slow path that costs every kernel registers.
  target_compile_options(cuda_objects PRIVATE -prec-div=false --threads=2)
  add_cuda_module(_cuda 0 ${CMAKE_CUDA_COMPILER_VERSION})
  target_link_libraries(_cuda PRIVATE cuda_objects ${CMAKE_DL_LIBS})
  if(POSE_KERNELS_CUDA_ON_HOST)
    # The same objects on a runtime that launches nothing, for `make bench-host` and its tests.
    add_cuda_module(_cuda_stub 1 ${CMAKE_CUDA_COMPILER_VERSION} csrc/stubs/cuda_runtime.cpp)
    target_include_directories(_cuda_stub PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
    target_link_libraries(_cuda_stub PRIVATE cuda_objects ${CMAKE_DL_LIBS})
    target_link_options(_cuda_stub PRIVATE -Wl,-Bsymbolic)
    set_target_properties(_cuda_stub PROPERTIES CUDA_RUNTIME_LIBRARY None)
  endif()
else()
  message(STATUS "Not building the CUDA kernels (they need nvcc 12.1 or newer): Triton will serve")
endif()

if(POSE_KERNELS_CUDA_ON_HOST)
  # A source file has one language, so each kernel gets a C++ file that includes it.
  foreach(kernel ${cuda_kernels})
    set(wrapper ${CMAKE_CURRENT_BINARY_DIR}/on_host/${kernel}.cpp)
    file(CONFIGURE OUTPUT ${wrapper} CONTENT "#include \"${PROJECT_SOURCE_DIR}/${kernel}\"\n")
    list(APPEND host_kernels ${wrapper})
  endforeach()
  add_cuda_module(_cuda_on_host 1 none ${host_kernels})
  # A misaligned vector access faults on a GPU, so it must here too.
  target_compile_options(
    _cuda_on_host PRIVATE -O1 -fno-strict-aliasing -fsanitize=alignment
                          -fsanitize-undefined-trap-on-error)
endif()
