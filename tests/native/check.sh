#!/usr/bin/env bash
# Builds kernel_check.cpp for this CPU under ASan and UBSan, and for the other architecture under emulation,
# and requires every instruction set to print the same hash. It needs cmake, qemu-user, a cross compiler, and
# SIMDe's headers, for the x86 instructions that this CPU lacks.
set -euo pipefail
cd "$(dirname "$0")/../.."

build() {
  local folder=build/kernel-check-$1
  shift
  cmake -S native -B "$folder" -DTRUESTEP_KERNEL_CHECK=ON "$@" >/dev/null
  cmake --build "$folder" --parallel "$(nproc)" >/dev/null
}

other=$([[ $(uname -m) == x86_64 ]] && echo aarch64 || echo x86_64)
build sanitized -DTRUESTEP_EMULATE=ON \
  -DCMAKE_CXX_FLAGS="-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
build "$other" -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR="$other" \
  -DCMAKE_CXX_COMPILER="$other-linux-gnu-g++" -DCMAKE_EXE_LINKER_FLAGS=-static

native=$(build/kernel-check-sanitized/kernel_check)
emulated=$("qemu-$other" -cpu max "build/kernel-check-$other/kernel_check")
printf 'Under sanitizers:\n%s\nEmulated %s:\n%s\n' "$native" "$other" "$emulated"
[[ $(wc -l <<<"$emulated") -gt 1 ]] || { echo "The emulator ran no SIMD kernels"; exit 1; }
[[ $(printf '%s\n' "$native" "$emulated" | cut -d' ' -f2 | sort -u | wc -l) == 1 ]] || { echo "The hashes differ"; exit 1; }
