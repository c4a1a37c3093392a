// The 8-bit float of FP8 weights and of NVFP4's scales.
#pragma once

#include "kernels/vector.h"

namespace truestep::TRUESTEP_ISA {

// The number in one byte of each word, times a factor. The loader refuses NaN.
TRUESTEP_INLINE Vec scaled_e4m3(Bits words, int byte, Vec factor) {
  const Bits top = words << (24 - 8 * byte);
  // A subnormal number is read as if it had a leading one, which the second term takes away. For a normal
  // number that term is the larger. So no slow subnormal float32 arises.
  const Vec normal = (Vec)((top >> 4 & 0x07f00000u) + (120u << 23));
  return min(normal, fma(normal, splat(2), splat(-0x1p-6f))) * (Vec)((Bits)factor ^ (top & 0x80000000u));
}

}  // namespace truestep::TRUESTEP_ISA
