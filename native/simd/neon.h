// Armv8.2 with sdot.
#pragma once

#include <arm_neon.h>

#include <cstdint>

namespace truestep::TRUESTEP_ISA {

constexpr int kWidth = 4;
// Of 32 registers, a tile of 6 rows x 4 vectors leaves 8 for weights and broadcast inputs.
constexpr int kAccumulators = 24;
constexpr int kTileRows = 6;
constexpr int kHeldColumns = 2;
constexpr int kRowsAtOnce = 2;
constexpr int kByteBias = 0;
constexpr bool kWideSums = true;

using Vec = float __attribute__((vector_size(16)));
using Bits = uint32_t __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Vec fma(Vec a, Vec b, Vec c) { return (Vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }

inline Vec load_halves(const uint16_t* from) {
  return (Vec)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

inline void store_halves(uint16_t* to, Vec x) {
  vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)x)));
}

inline Ints load_bytes(const int8_t* from) {
  int32_t word;
  __builtin_memcpy(&word, from, 4);
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(word)))));
}

inline void store_bytes(int8_t* to, Ints x) {
  const int16x4_t shorts = vmovn_s32((int32x4_t)x);
  const int32_t word = vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0);
  __builtin_memcpy(to, &word, 4);
}

inline Bits look_up(const int8_t* table, Bits indices) {
  return (Bits)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)indices);
}

// By lane, so that one load serves four quads. The lane must be a literal; unrolling removes the switch.
inline Ints dot(Ints sums, Bits codes, const int8_t* inputs, int quad) {
  const int8x16_t quads = vld1q_s8(inputs + quad / 4 * 16);
  switch (quad % 4) {
    case 0:
      return (Ints)vdotq_laneq_s32((int32x4_t)sums, (int8x16_t)codes, quads, 0);
    case 1:
      return (Ints)vdotq_laneq_s32((int32x4_t)sums, (int8x16_t)codes, quads, 1);
    case 2:
      return (Ints)vdotq_laneq_s32((int32x4_t)sums, (int8x16_t)codes, quads, 2);
    default:
      return (Ints)vdotq_laneq_s32((int32x4_t)sums, (int8x16_t)codes, quads, 3);
  }
}

inline Ints widen(Ints sums) { return sums; }

}  // namespace truestep::TRUESTEP_ISA
