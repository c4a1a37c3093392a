cmake_minimum_required(VERSION 3.18)
project(truestep LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Threads REQUIRED)

# Only explicit FMAs may fuse, or results would depend on the compiler's choices.
add_library(core STATIC attention.cpp delta_net.cpp experts.cpp isa.cpp linear.cpp plan.cpp pool.cpp
  readout.cpp rowwise.cpp sampling.cpp)
target_compile_options(core PUBLIC -ffp-contract=off -fno-math-errno PRIVATE -Wall -Wextra -Wno-psabi)
target_include_directories(core PUBLIC .)
target_link_libraries(core PUBLIC Threads::Threads)

# Builds from the same sources give the same bits, so a hash of the sources names the arithmetic.
file(GLOB sources CONFIGURE_DEPENDS CMakeLists.txt *.cpp *.h kernels/*.cpp kernels/*.h simd/*.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
set(hash "")
foreach(source ${sources})
  file(SHA256 ${source} own)
  string(SHA256 hash "${hash}${own}")
endforeach()
set_source_files_properties(isa.cpp PROPERTIES COMPILE_DEFINITIONS TRUESTEP_SOURCE_HASH="${hash}")

# The same kernel source, once for each instruction set, each in a namespace of that name.
function(add_isa name)
  add_library(${name} OBJECT kernels/kernels.cpp)
  target_include_directories(${name} PRIVATE .)
  target_compile_definitions(${name} PRIVATE TRUESTEP_ISA=${name} TRUESTEP_SIMD="simd/${name}.h")
  target_compile_options(${name} PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

option(TRUESTEP_EMULATE_AVX512 "For the kernel check: run the AVX-512 kernels through SIMDe" OFF)
add_isa(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2 -mavx2 -mfma -mf16c)
  if(TRUESTEP_EMULATE_AVX512)
    add_isa(avx512 -mavx2 -mfma -mf16c -I${CMAKE_CURRENT_SOURCE_DIR}/../tests/native/simde)
    target_compile_definitions(core PRIVATE TRUESTEP_EMULATE_AVX512)
  else()
    add_isa(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon -march=armv8.2-a+dotprod)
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
install(TARGETS _core LIBRARY DESTINATION truestep/ops/native)
