#pragma once

#include <arm_neon.h>

#include <cstdint>

namespace truestep::neon {

constexpr int kWidth = 4;
// Of 32 registers, a tile of 6 rows x 4 vectors leaves 8 for weights and broadcast inputs.
constexpr int kAccumulators = 24;
constexpr int kTileRows = 6;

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

constexpr int kByteBias = 0;

inline Ints dot_nibbles(Ints sums, Bits weights, Bits inputs) {
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)inputs);
}

inline Ints dot_bytes(Ints sums, Bits low, Bits low_inputs, Bits high, Bits high_inputs) {
  return dot_nibbles(dot_nibbles(sums, low, low_inputs), high, high_inputs);
}

constexpr int32_t kStartMask = -1;
inline Ints widen_nibble_sums(Ints sums) { return sums; }

}  // namespace truestep::neon
