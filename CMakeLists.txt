# The extensions take pointers, strides and a stream, and link no part of torch: one binary serves
# every torch version.
cmake_minimum_required(VERSION 3.26)
project(pose_kernels LANGUAGES CXX)

set(POSE_KERNELS_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO (if nvcc is found), ON, OFF")
option(POSE_KERNELS_CUDA_ON_HOST "For tests: also build the CUDA kernels to run on the CPU" OFF)
option(POSE_KERNELS_RUNTIME_ONLY "For tests: build only what the Triton back end uses" OFF)
option(POSE_KERNELS_SANITIZE "For tests: build the host code with AddressSanitizer" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimisation could move code between instruction sets.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
include_directories(csrc)
# Aggregates leave their trailing fields to be zeroed.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

if(POSE_KERNELS_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=address;-fno-omit-frame-pointer;-g1>")
  add_link_options(-fsanitize=address)
endif()

pybind11_add_module(_runtime NO_EXTRAS csrc/runtime_module.cpp)
target_link_libraries(_runtime PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _runtime DESTINATION pose_kernels)

if(NOT POSE_KERNELS_RUNTIME_ONLY)
  include(cmake/cpu.cmake)
  include(cmake/cuda.cmake)
endif()
