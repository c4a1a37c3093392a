#pragma once

#include <immintrin.h>

#include <cstdint>

namespace truestep::avx2 {

constexpr int kWidth = 8;
// Of 16 registers, a tile of 6 rows x 2 vectors leaves 4 for weights and broadcast inputs.
constexpr int kAccumulators = 12;
constexpr int kTileRows = 6;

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

constexpr int kByteBias = 0;

// A lane sums nibbles' products in two halves of 16 bits, widened once a block, which saves almost half the
// multiplies. The low half takes the start, and ends within 32 * 8 * 127; the high within 16 * 15 * 127.
constexpr int32_t kStartMask = 0xffff;

inline Ints dot_nibbles(Ints sums, Bits weights, Bits inputs) {
  return (Ints)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs));
}

inline Ints widen_nibble_sums(Ints sums) {
  return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

// The weights' signs move to the inputs, which are never -128. Four products sum to at most 128 * 255, so
// both halves share one widening.
inline Ints dot_bytes(Ints sums, Bits low, Bits low_inputs, Bits high, Bits high_inputs) {
  const auto add = [](Ints pairs, Bits weights, Bits inputs) {
    return dot_nibbles(pairs, (Bits)_mm256_abs_epi8((__m256i)weights),
                       (Bits)_mm256_sign_epi8((__m256i)inputs, (__m256i)weights));
  };
  return sums + widen_nibble_sums(add(add(Ints{}, low, low_inputs), high, high_inputs));
}

}  // namespace truestep::avx2
