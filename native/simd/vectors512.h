// What the AVX-512 tiers share. The masked intrinsics compile to the plain instructions, without GCC 12's
// false warnings.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace truestep::TRUESTEP_ISA {

constexpr int kWidth = 16;
// Of 32 registers, a tile of 12 rows x 2 vectors leaves 8 for weights and broadcast inputs.
constexpr int kAccumulators = 24;
constexpr int kTileRows = 12;
constexpr int kHeldColumns = 2;
constexpr int kByteBias = 128;

using Vec = float __attribute__((vector_size(64)));
using Bits = uint32_t __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

#ifdef __AVX512F__
// An FMA can broadcast from memory itself. That costs a load for each vector, but no instruction, and a core
// whose other hyperthread is busy runs short of instructions first. Doing it for half the rows balances the
// two. Compilers would share one broadcast, and shuffle the sums between registers.
#define TRUESTEP_ADDS_PRODUCTS
inline Vec add_product(Vec sum, const float& input, Vec weights, int row) {
  if (row % 2) {
    asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(weights), "m"(input));
  } else {
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(input - Vec{}));
  }
  return sum;
}
#endif

inline Vec load_halves(const uint16_t* from) {
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

inline void store_halves(uint16_t* to, Vec x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}

inline Ints load_bytes(const int8_t* from) {
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, _mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

inline void store_bytes(int8_t* to, Ints x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)x));
}

inline Bits look_up(const int8_t* table, Bits indices) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return (Bits)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, entries), (__m512i)indices);
}

inline __m512i splat_quad(const int8_t* inputs, int quad) {
  int32_t word;
  __builtin_memcpy(&word, inputs + 4 * quad, 4);
  return (__m512i)(Ints{} + word);
}

}  // namespace truestep::TRUESTEP_ISA
