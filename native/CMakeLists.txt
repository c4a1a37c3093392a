cmake_minimum_required(VERSION 3.18)
project(truestep LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Threads REQUIRED)

set(TRUESTEP_BUILD_ISAS all CACHE STRING "all, or best: only the portable kernels and the fastest for this CPU")
option(TRUESTEP_KERNEL_CHECK "Build the kernel check, which needs no Python, in place of the module" OFF)
option(TRUESTEP_EMULATE "For the kernel check: run the x86 instructions that this CPU lacks through SIMDe" OFF)
if(NOT TRUESTEP_BUILD_ISAS MATCHES "^(all|best)$")
  message(FATAL_ERROR "TRUESTEP_BUILD_ISAS must be all or best, not '${TRUESTEP_BUILD_ISAS}'")
endif()

# Only explicit FMAs may fuse, or results would depend on the compiler's choices.
add_compile_options(-ffp-contract=off -fno-math-errno -Wno-psabi)
include_directories(.)

add_library(core STATIC attention.cpp recurrence.cpp experts.cpp isa.cpp linear.cpp plan.cpp pool.cpp
  readout.cpp rounding.cpp rowwise.cpp sampling.cpp)
target_compile_options(core PRIVATE -Wall -Wextra)
target_link_libraries(core PUBLIC Threads::Threads)
# As one unit, since reading the standard headers is half the work of compiling each file.
set_target_properties(core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

# The same kernel sources, for each tier, each in a namespace of that name. A tier that adds only integer
# instructions borrows the float kernels of the one below, which are most of the work to compile.
function(add_kernels tier part)
  add_library(${tier}-${part} OBJECT EXCLUDE_FROM_ALL kernels/${part}.cpp)
  target_compile_definitions(${tier}-${part} PRIVATE TRUESTEP_ISA=${tier} TRUESTEP_SIMD="simd/${tier}.h")
  # The loops that matter are unrolled and vectorised by hand, so -O3 would only cost time.
  target_compile_options(${tier}-${part} PRIVATE $<$<CONFIG:Release>:-O2> -Wall -Wextra ${${tier}_flags})
  # GCC would move all of a loop's multiplications before its additions, and run out of registers.
  target_compile_options(${tier}-${part} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter -fno-tree-reassoc>)
  target_sources(core PRIVATE $<TARGET_OBJECTS:${tier}-${part}>)
endfunction()

# Narrows `tiers` to the fastest that this CPU runs. It keeps them all if the compiler cannot tell.
function(keep_best_x86_tier)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -march=native -dM -E -x c++ /dev/null
    OUTPUT_VARIABLE macros RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    return()
  elseif(macros MATCHES "__AVX512BW__" AND macros MATCHES "__AVX512VNNI__")
    set(tiers avx512 PARENT_SCOPE)
  elseif(macros MATCHES "__AVX512BW__")
    set(tiers avx512bw PARENT_SCOPE)
  elseif(macros MATCHES "__AVXVNNI__")
    set(tiers avxvnni PARENT_SCOPE)
  elseif(macros MATCHES "__AVX2__")
    set(tiers avx2 PARENT_SCOPE)
  endif()
endfunction()

set(tiers "")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(tiers avx512 avx512bw avxvnni avx2)
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avxvnni_flags ${avx2_flags} -mavxvnni)
  set(avx512bw_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512_flags ${avx512bw_flags} -mavx512vnni)
  set(avx512bf16_flags ${avx512bw_flags} -mavx512bf16)
  if(TRUESTEP_EMULATE)
    foreach(tier avxvnni avx512bw avx512 avx512bf16)
      set(${tier}_flags -march=native -I${CMAKE_CURRENT_SOURCE_DIR}/../tests/native/simde)
    endforeach()
    target_compile_definitions(core PRIVATE TRUESTEP_EMULATE)
  endif()
  if(TRUESTEP_BUILD_ISAS STREQUAL "best" AND NOT CMAKE_CROSSCOMPILING)
    keep_best_x86_tier()
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(tiers i8mm neon)  # they share their float kernels, so the second costs little
  set(neon_flags -march=armv8.2-a+dotprod)
  set(i8mm_flags -march=armv8.2-a+dotprod+i8mm)
endif()
list(APPEND tiers portable)
list(JOIN tiers " " built)
message(STATUS "Kernels for: ${built}")
set_source_files_properties(isa.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON COMPILE_DEFINITIONS "TRUESTEP_BUILT=\" ${built} \"")

foreach(tier ${tiers})
  add_kernels(${tier} integers)
endforeach()
if("avx512" IN_LIST tiers OR "avx512bw" IN_LIST tiers)
  add_kernels(avx512bw floats)
endif()
if("avxvnni" IN_LIST tiers OR "avx2" IN_LIST tiers)
  add_kernels(avx2 floats)
endif()
if("neon" IN_LIST tiers)
  add_kernels(neon floats)
endif()
if("avx512" IN_LIST tiers)
  add_kernels(avx512bf16 rounded)
endif()
add_kernels(portable floats)
add_kernels(portable rounded)

if(TRUESTEP_KERNEL_CHECK)
  add_executable(kernel_check ../tests/native/kernel_check.cpp)
  target_link_libraries(kernel_check PRIVATE core)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
# nanobind's own code comes compiled, as the package nanobind-backend. That also lets one binary serve every
# Python from 3.11 on.
nanobind_add_module(_core NOSTRIP BACKEND_MODULE nanobind_backend STABLE_ABI_VERSION 3.11 module.cpp)
target_link_libraries(_core PRIVATE core)
install(TARGETS _core LIBRARY DESTINATION truestep/backends/native)

# pip installs nanobind in a new folder for each build. A copy of its headers keeps its path and its dates.
file(GLOB_RECURSE headers RELATIVE ${NB_DIR} ${NB_DIR}/include/*.h)
foreach(header ${headers})
  configure_file(${NB_DIR}/${header} ${header} COPYONLY)
endforeach()
get_target_property(folders _core INCLUDE_DIRECTORIES)
list(REMOVE_ITEM folders ${NB_DIR}/include)
set_target_properties(_core PROPERTIES INCLUDE_DIRECTORIES "${folders};${CMAKE_CURRENT_BINARY_DIR}/include")
