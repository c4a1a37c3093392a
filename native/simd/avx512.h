#pragma once

#include <immintrin.h>

#include <cstdint>

namespace truestep::avx512 {

constexpr int kWidth = 16;
// Of 32 registers, a tile of 12 rows x 2 vectors leaves 8 for weights and broadcast inputs.
constexpr int kAccumulators = 24;
constexpr int kTileRows = 12;

using Vec = float __attribute__((vector_size(64)));
using Bits = uint32_t __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

// The masked forms compile to the same instructions, without GCC 12's false warnings.
inline Vec load_halves(const uint16_t* from) {
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

inline void store_halves(uint16_t* to, Vec x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}

// VNNI multiplies unsigned by signed bytes, so weights get 128 added.
constexpr int kByteBias = 128;

inline Ints dot_nibbles(Ints sums, Bits weights, Bits inputs) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)inputs);
}

inline Ints dot_bytes(Ints sums, Bits low, Bits low_inputs, Bits high, Bits high_inputs) {
  return dot_nibbles(dot_nibbles(sums, low ^ 0x80808080u, low_inputs), high ^ 0x80808080u, high_inputs);
}

constexpr int32_t kStartMask = -1;
inline Ints widen_nibble_sums(Ints sums) { return sums; }

}  // namespace truestep::avx512
