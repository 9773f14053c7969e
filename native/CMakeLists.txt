cmake_minimum_required(VERSION 3.20)
project(numadeck LANGUAGES CXX)

option(NUMADECK_WERROR "Treat warnings as errors" OFF)
option(NUMADECK_PYTHON "Build the Python module; otherwise build the self-check" ON)
option(NUMADECK_SIMDE "Imitate every x86 instruction set with SIMDe" OFF)
option(NUMADECK_NO_NUMA "Build the fallback for systems without NUMA calls" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

set(warnings -Wall -Wextra -Wshadow $<$<BOOL:${NUMADECK_WERROR}>:-Werror>)

add_library(core STATIC
  decoder/attention.cpp
  decoder/attention_schedule.cpp
  decoder/choosing.cpp
  decoder/decoder.cpp
  decoder/experts.cpp
  decoder/feed_forward.cpp
  decoder/loader.cpp
  decoder/page_pool.cpp
  decoder/projection.cpp
  decoder/recurrence.cpp
  decoder/routing.cpp
  decoder/scratch.cpp
  decoder/shortcuts.cpp
  decoder/span.cpp
  decoder/sparse_attention.cpp
  decoder/state_pool.cpp
  decoder/step.cpp
  decoder/streams.cpp
  decoder/token_operations.cpp
  decoder/weights.cpp
  kernels/dispatch.cpp
  kernels/portable/kernels.cpp
  numa/arena.cpp
  numa/bandwidth.cpp
  numa/pool.cpp
  quant/interleave.cpp
  sampling/portable.cpp
  sampling/sampler.cpp
  sampling/scores.cpp
  sampling/shortlist.cpp)
target_include_directories(core PUBLIC .)
# A compiler that fused a multiply and an add in only some tile shapes would make results depend
# on the batch.
target_compile_options(core PRIVATE ${warnings} -ffp-contract=off -fno-math-errno)
find_package(Threads REQUIRED)
target_link_libraries(core PUBLIC Threads::Threads)

if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND NOT NUMADECK_NO_NUMA)
  target_sources(core PRIVATE numa/system_linux.cpp)
else()
  target_sources(core PRIVATE numa/system_fallback.cpp)
endif()

# Only these files may use more than the architecture's baseline; dispatch.cpp asks the CPU first.
function(add_kernels source)
  target_sources(core PRIVATE kernels/${source})
  if(NOT NUMADECK_SIMDE)
    set_source_files_properties(kernels/${source} PROPERTIES COMPILE_OPTIONS "${ARGN}")
  endif()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mtune=skylake)
  add_kernels(avx2/kernels.cpp ${avx2})
  add_kernels(../sampling/avx2.cpp ${avx2})
  add_kernels(avx_vnni/kernels.cpp ${avx2} -mavxvnni)
  add_kernels(avx512_vnni/kernels.cpp ${avx2}
    -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon/dotprod.cpp -march=armv8.2-a+dotprod)
  add_kernels(neon/i8mm.cpp -march=armv8.2-a+dotprod+i8mm)
endif()

if(NUMADECK_SIMDE)
  target_compile_definitions(core PRIVATE NUMADECK_SIMDE)
  target_compile_options(core PRIVATE -Wno-psabi)
endif()

if(NUMADECK_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NB_SUPPRESS_WARNINGS bindings/module.cpp bindings/program.cpp
    bindings/rounding.cpp bindings/sampling.cpp)
  target_compile_options(_native PRIVATE ${warnings})
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION numadeck)
else()
  add_executable(numadeck_checks checks/kernels.cpp checks/main.cpp checks/models.cpp checks/pool.cpp
                                 checks/sequence_layers.cpp)
  target_compile_options(numadeck_checks PRIVATE ${warnings})
  target_link_libraries(numadeck_checks PRIVATE core)
endif()
