// AVX-512 without VNNI, as in Skylake's Xeons. It multiplies bytes in pairs, into 16 bits.
#pragma once

#include "simd/vectors512.h"

namespace truestep::TRUESTEP_ISA {

constexpr bool kWideSums = false;
constexpr int kRowsAtOnce = 1;

inline Ints dot(Ints sums, Bits codes, const int8_t* inputs, int quad) {
  return (Ints)_mm512_add_epi16((__m512i)sums,
                                _mm512_maddubs_epi16((__m512i)codes, splat_quad(inputs, quad)));
}

inline Ints widen(Ints sums) {
  return (Ints)_mm512_madd_epi16((__m512i)sums, (__m512i)(Ints{} + 0x00010001));
}

}  // namespace truestep::TRUESTEP_ISA
