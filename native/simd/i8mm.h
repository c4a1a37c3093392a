// Arm's smmla multiplies two rows by two outputs, eight inputs deep: twice the work of sdot.
#pragma once

#include "simd/neon.h"

#define TRUESTEP_DOTS_TWO_ROWS

namespace truestep::TRUESTEP_ISA {

// As `dot` over all the quads, for two rows. The compiler interleaves the codes once, outside the rows' loop.
template <int Quads>
inline void dot_two_rows(Ints& upper, Ints& lower, const Bits (&codes)[Quads], const int8_t* upper_inputs,
                         const int8_t* lower_inputs) {
  // Each holds two outputs of the upper row, then the same two of the lower.
  int32x4_t left = (int32x4_t)vzip1q_s64((int64x2_t)upper, (int64x2_t)lower);
  int32x4_t right = (int32x4_t)vzip2q_s64((int64x2_t)upper, (int64x2_t)lower);
  _Pragma("GCC unroll 4") for (int quad = 0; quad < Quads; quad += 2) {
    const int8x16_t inputs = vcombine_s8(vld1_s8(upper_inputs + 4 * quad), vld1_s8(lower_inputs + 4 * quad));
    const uint32x4_t first = (uint32x4_t)codes[quad], second = (uint32x4_t)codes[quad + 1];
    left = vmmlaq_s32(left, inputs, (int8x16_t)vzip1q_u32(first, second));
    right = vmmlaq_s32(right, inputs, (int8x16_t)vzip2q_u32(first, second));
  }
  upper = (Ints)vzip1q_s64((int64x2_t)left, (int64x2_t)right);
  lower = (Ints)vzip2q_s64((int64x2_t)left, (int64x2_t)right);
}

}  // namespace truestep::TRUESTEP_ISA
