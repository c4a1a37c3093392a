// Plain C++ for any CPU, and the reference that every other instruction set must equal. It also says what
// such a header defines.
#pragma once

#include <bit>
#include <cstdint>

namespace truestep::TRUESTEP_ISA {

constexpr int kWidth = 4;
constexpr int kAccumulators = 8;  // vectors of float sums that stay in registers
constexpr int kTileRows = 2;
constexpr int kHeldColumns = 1;  // vectors of outputs whose codes, eight vectors each, stay in registers
constexpr int kRowsAtOnce = 1;   // whose integer sums are interleaved, to hide their latency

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

__attribute__((noinline)) inline Vec load_halves(const uint16_t* from) {
  return Vec{from_half(from[0]), from_half(from[1]), from_half(from[2]), from_half(from[3])};
}

inline void store_halves(uint16_t* to, Vec x) {
  for (int lane = 0; lane < kWidth; ++lane) to[lane] = to_half(x[lane]);
}

inline Ints load_bytes(const int8_t* from) { return Ints{from[0], from[1], from[2], from[3]}; }

// The values fit.
inline void store_bytes(int8_t* to, Ints x) {
  for (int lane = 0; lane < kWidth; ++lane) to[lane] = x[lane];
}

// Replaces each byte, which is below 16, by that entry of the table.
__attribute__((noinline)) inline Bits look_up(const int8_t* table, Bits indices) {
  Bits found{};
  for (int i = 0; i < 4 * kWidth; ++i) {
    found[i / 4] |= uint32_t{static_cast<uint8_t>(table[indices[i / 4] >> i % 4 * 8 & 15])} << i % 4 * 8;
  }
  return found;
}

// 128 where `dot` takes its codes as unsigned, so that signed bytes need it added.
constexpr int kByteBias = 0;

// If not, a lane holds two sums of 16 bits, of its first two products and of its last two, until `widen`.
constexpr bool kWideSums = true;

// Adds to each lane the products of its four codes with inputs 4 * quad to 4 * quad + 3.
__attribute__((noinline)) inline Ints dot(Ints sums, Bits codes, const int8_t* inputs, int quad) {
  for (int i = 0; i < 4; ++i) sums += ((Ints)(codes << (24 - 8 * i)) >> 24) * int32_t{inputs[4 * quad + i]};
  return sums;
}

inline Ints widen(Ints sums) { return sums; }

}  // namespace truestep::TRUESTEP_ISA
