# pose_kernels._cpu: the same kernel sources, compiled once per instruction set.
find_package(OpenMP REQUIRED COMPONENTS CXX)

pybind11_add_module(_cpu NO_EXTRAS
  csrc/cpu_module.cpp csrc/common/cpu_memory.cpp csrc/graph_conv/cpu_amx_mode.cpp
)
install(TARGETS _cpu DESTINATION pose_kernels)

set(unproject_sources
  csrc/unproject/cpu_backward.cpp
  csrc/unproject/cpu_forward.cpp
  csrc/unproject/cpu_geometry.cpp
  csrc/unproject/cpu_locator.cpp
  csrc/unproject/cpu_reduction.cpp
  csrc/unproject/cpu_sampling.cpp
  csrc/unproject/cpu_scene.cpp
  csrc/unproject/cpu_sparse.cpp
)
# As one translation unit, their headers are parsed once, which saves 40% of their build time.
set_source_files_properties(${unproject_sources} PROPERTIES UNITY_GROUP unproject)

function(add_instruction_set name)
  add_library(cpu_${name} OBJECT
    csrc/common/cpu_kernels.cpp
    csrc/common/cpu_matrix.cpp
    csrc/graph_conv/cpu_amx.cpp
    csrc/graph_conv/cpu_mixing_backward.cpp
    csrc/graph_conv/cpu_mixing_forward.cpp
    csrc/graph_conv/cpu_parameter_gradients.cpp
    csrc/graph_conv/cpu_product.cpp
    csrc/graph_conv/cpu_propagate.cpp
    csrc/graph_conv/cpu_thin.cpp
    csrc/render_heatmaps/cpu_backward.cpp
    csrc/render_heatmaps/cpu_forward.cpp
    csrc/soft_argmax/cpu_backward.cpp
    csrc/soft_argmax/cpu_forward.cpp
    ${unproject_sources}
  )
  set_target_properties(cpu_${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_compile_definitions(cpu_${name} PRIVATE PK_ISA=${name})
  # The loops that matter are vectorised by hand: -O3 would only add to the build time.
  target_compile_options(cpu_${name} PRIVATE -O2 -ffp-contract=fast -fno-math-errno ${ARGN})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # Unroll short fixed loops, and keep an UnrolledVec's instructions interleaved as they are written.
    target_compile_options(cpu_${name} PRIVATE -fpeel-loops -fno-tree-ter)
  endif()
  target_link_libraries(cpu_${name} PRIVATE OpenMP::OpenMP_CXX)
  target_link_libraries(_cpu PRIVATE cpu_${name} OpenMP::OpenMP_CXX)
endfunction()

# Oldest first: of the copies of a standard library template, the linker keeps the first.
add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mtune=skylake)
  # Or GCC moves some loops' pointers into vector registers, and then spills them at every step.
  list(APPEND avx2 $<$<CXX_COMPILER_ID:GNU>:-mno-stv>)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  target_compile_definitions(_cpu PRIVATE PK_X86_KERNELS)
endif()
