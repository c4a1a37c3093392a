#!/usr/bin/env bash
# Builds the native module under ASan and UBSan, with the portable kernels and this CPU's best, and runs pytest
# on it with the given arguments. It needs Linux, GCC and cmake. PYTHON names an interpreter that has nanobind.
set -euo pipefail
cd "$(dirname "$0")/../.."

python=$(command -v "${PYTHON:-python}")
cmake -S native -B build/sanitized -DTRUESTEP_BUILD_ISAS=best -DPython_EXECUTABLE="$(realpath -s "$python")" \
  -Dnanobind_DIR="$("$python" -m nanobind --cmake_dir)" \
  -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all" >/dev/null
cmake --build build/sanitized --parallel "$(nproc)" >/dev/null

# Python is not built with ASan, so its runtime must come first, with the C++ library whose exceptions it follows.
LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
  "$python" -m tests.fuzz.sanitized build/sanitized/_core*.so "$@"
