// Plain C++ for any CPU, and the reference that every other instruction set must equal.
#pragma once

#include <bit>
#include <cstdint>

namespace truestep::portable {

constexpr int kWidth = 4;
constexpr int kAccumulators = 16;
constexpr int kTileRows = 4;

using Vec = float __attribute__((vector_size(16)));
using Bits = uint32_t __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Vec fma(Vec a, Vec b, Vec c) {
  return Vec{__builtin_fmaf(a[0], b[0], c[0]), __builtin_fmaf(a[1], b[1], c[1]),
             __builtin_fmaf(a[2], b[2], c[2]), __builtin_fmaf(a[3], b[3], c[3])};
}

inline float from_half(uint16_t half) {
  const uint32_t sign = (half & 0x8000u) << 16, rest = (half & 0x7fffu) << 13;
  if ((half & 0x7c00) == 0x7c00) return std::bit_cast<float>(sign | 0x7f800000u | rest);
  return std::bit_cast<float>(sign | rest) * 0x1p112f;  // corrects the exponent's bias, subnormals too
}

inline uint16_t to_half(float x) {
  const uint32_t sign = std::bit_cast<uint32_t>(x) >> 16 & 0x8000;
  const float size = __builtin_fabsf(x);
  const uint32_t bits = std::bit_cast<uint32_t>(size);
  if (size != size) return sign | 0x7e00;
  if (size >= 65520.0f) return sign | 0x7c00;
  // Beside 0.5 a float's last bit is worth 2^-24, as a subnormal half's is, so the addition rounds.
  if (size < 0x1p-14f) return sign | (std::bit_cast<uint32_t>(size + 0.5f) & 0x7ff);
  return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;  // ties go to even
}

inline Vec load_halves(const uint16_t* from) {
  return Vec{from_half(from[0]), from_half(from[1]), from_half(from[2]), from_half(from[3])};
}

inline void store_halves(uint16_t* to, Vec x) {
  for (int lane = 0; lane < kWidth; ++lane) to[lane] = to_half(x[lane]);
}

// To each lane, the dot functions add products of a signed input byte and a weight. dot_nibbles adds four,
// with weights from 0 to 15. dot_bytes adds eight, with signed bytes plus kByteBias, and inputs under
// quartet_peak.
constexpr int kByteBias = 0;

inline Ints dot_nibbles(Ints sums, Bits weights, Bits inputs) {
  for (int shift = 0; shift < 32; shift += 8)
    sums += ((Ints)(weights << shift) >> 24) * ((Ints)(inputs << shift) >> 24);
  return sums;
}

inline Ints dot_bytes(Ints sums, Bits low, Bits low_inputs, Bits high, Bits high_inputs) {
  return dot_nibbles(dot_nibbles(sums, low, low_inputs), high, high_inputs);
}

// Sums from dot_nibbles begin as their start under this mask, and are whole only once they are widened.
constexpr int32_t kStartMask = -1;
inline Ints widen_nibble_sums(Ints sums) { return sums; }

}  // namespace truestep::portable
