// AVX2 multiplies bytes in pairs, into 16 bits.
#pragma once

#include "simd/vectors256.h"

namespace truestep::TRUESTEP_ISA {

constexpr bool kWideSums = false;
constexpr int kRowsAtOnce = 1;

inline Ints dot(Ints sums, Bits codes, const int8_t* inputs, int quad) {
  return (Ints)_mm256_add_epi16((__m256i)sums,
                                _mm256_maddubs_epi16((__m256i)codes, splat_quad(inputs, quad)));
}

inline Ints widen(Ints sums) { return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

}  // namespace truestep::TRUESTEP_ISA
