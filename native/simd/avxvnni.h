// 256-bit VNNI, as in Intel's desktops and laptops since Alder Lake.
#pragma once

#include "simd/vectors256.h"

namespace truestep::TRUESTEP_ISA {

constexpr bool kWideSums = true;
constexpr int kRowsAtOnce = 4;  // a sum takes five cycles, and two can start in each

inline Ints dot(Ints sums, Bits codes, const int8_t* inputs, int quad) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, splat_quad(inputs, quad));
}

inline Ints widen(Ints sums) { return sums; }

}  // namespace truestep::TRUESTEP_ISA
