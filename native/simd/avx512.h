// AVX-512 with VNNI: Cascade Lake, Zen 4 and later.
#pragma once

#include "simd/vectors512.h"

namespace truestep::TRUESTEP_ISA {

constexpr bool kWideSums = true;
constexpr int kRowsAtOnce = 1;  // Zen 4 overlaps the rows by itself, and fills its multipliers so

inline Ints dot(Ints sums, Bits codes, const int8_t* inputs, int quad) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, splat_quad(inputs, quad));
}

inline Ints widen(Ints sums) { return sums; }

}  // namespace truestep::TRUESTEP_ISA
