// What the 256-bit x86 tiers share.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace truestep::TRUESTEP_ISA {

constexpr int kWidth = 8;
// Of 16 registers, a tile of 6 rows x 2 vectors leaves 4 for weights and broadcast inputs.
constexpr int kAccumulators = 12;
constexpr int kTileRows = 6;
constexpr int kHeldColumns = 1;
constexpr int kByteBias = 128;

using Vec = float __attribute__((vector_size(32)));
using Bits = uint32_t __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

inline Vec load_halves(const uint16_t* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

inline void store_halves(uint16_t* to, Vec x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

inline Ints load_bytes(const int8_t* from) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
}

inline void store_bytes(int8_t* to, Ints x) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packs_epi16(shorts, shorts));
}

inline Bits look_up(const int8_t* table, Bits indices) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), (__m256i)indices);
}

inline __m256i splat_quad(const int8_t* inputs, int quad) {
  int32_t word;
  __builtin_memcpy(&word, inputs + 4 * quad, 4);
  return _mm256_set1_epi32(word);
}

}  // namespace truestep::TRUESTEP_ISA
