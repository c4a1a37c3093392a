cmake_minimum_required(VERSION 3.18)
project(truestep LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Threads REQUIRED)

# Only explicit FMAs may fuse, or results would depend on the compiler's choices.
add_library(core STATIC attention.cpp recurrence.cpp experts.cpp isa.cpp linear.cpp plan.cpp pool.cpp
  readout.cpp rounding.cpp rowwise.cpp sampling.cpp)
target_compile_options(core PUBLIC -ffp-contract=off -fno-math-errno PRIVATE -Wall -Wextra -Wno-psabi)
target_include_directories(core PUBLIC .)
target_link_libraries(core PUBLIC Threads::Threads)

# The same kernel sources, for each tier, each in a namespace of that name. A tier that adds only integer
# instructions borrows the float kernels of the one below, which are most of the work to compile.
function(add_tier name sources)
  list(TRANSFORM sources PREPEND kernels/)
  add_library(${name} OBJECT ${sources})
  target_include_directories(${name} PRIVATE .)
  target_compile_definitions(${name} PRIVATE TRUESTEP_ISA=${name} TRUESTEP_SIMD="simd/${name}.h")
  # The loops that matter are unrolled and vectorised by hand, so -O3 would only cost time.
  target_compile_options(${name} PRIVATE $<$<CONFIG:Release>:-O2> -ffp-contract=off -fno-math-errno
    -Wall -Wextra -Wno-psabi ${ARGN})
  # GCC would move all of a loop's multiplications before its additions, and run out of registers.
  target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter -fno-tree-reassoc>)
  target_sources(core PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

option(TRUESTEP_EMULATE "For the kernel check: run the x86 instructions that this CPU lacks through SIMDe" OFF)
set(both floats.cpp integers.cpp)
add_tier(portable "${both};rounded.cpp")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avxvnni ${avx2} -mavxvnni)
  set(avx512bw ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512 ${avx512bw} -mavx512vnni)
  set(avx512bf16 ${avx512bw} -mavx512bf16)
  if(TRUESTEP_EMULATE)
    foreach(tier avxvnni avx512bw avx512 avx512bf16)
      set(${tier} -march=native -I${CMAKE_CURRENT_SOURCE_DIR}/../tests/native/simde)
    endforeach()
    target_compile_definitions(core PRIVATE TRUESTEP_EMULATE)
  endif()
  add_tier(avx2 "${both}" ${avx2})
  add_tier(avxvnni integers.cpp ${avxvnni})
  add_tier(avx512bw "${both}" ${avx512bw})
  add_tier(avx512 integers.cpp ${avx512})
  add_tier(avx512bf16 rounded.cpp ${avx512bf16})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_tier(neon "${both}" -march=armv8.2-a+dotprod)
  add_tier(i8mm integers.cpp -march=armv8.2-a+dotprod+i8mm)
endif()

option(TRUESTEP_KERNEL_CHECK "Build the kernel check, which needs no Python, in place of the module" OFF)
if(TRUESTEP_KERNEL_CHECK)
  add_executable(kernel_check ../tests/native/kernel_check.cpp)
  target_link_libraries(kernel_check PRIVATE core)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_core NOSTRIP module.cpp)
target_link_libraries(_core PRIVATE core)
install(TARGETS _core LIBRARY DESTINATION truestep/backends/native)
