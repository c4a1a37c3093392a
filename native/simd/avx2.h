#pragma once

#include <immintrin.h>

#include <cstdint>

namespace truestep::avx2 {

constexpr int kWidth = 8;
// Of 16 registers, a tile of 6 rows x 2 vectors leaves 4 for weights and broadcast inputs.
constexpr int kAccumulators = 12;
constexpr int kTileRows = 6;

using Vec = float __attribute__((vector_size(32)));

inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

inline Vec load_halves(const uint16_t* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

inline void store_halves(uint16_t* to, Vec x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace truestep::avx2
