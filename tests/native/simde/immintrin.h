// Stands in for the AVX-512 intrinsics of simd/avx512.h, so that its kernels run on a CPU with only AVX2.
#pragma once
#pragma GCC system_header

#include_next <immintrin.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>

#include <cstring>

#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32

// SIMDe lacks these two, which are F16C's conversions on each half. The kernels mask nothing.
#define _mm512_maskz_cvtph_ps(mask, halves) widen_by_halves(halves)
#define _mm512_maskz_cvtps_ph(mask, floats, rounding) narrow_by_halves<rounding>(floats)

static inline __m512 widen_by_halves(__m256i halves) {
  const __m256 parts[] = {_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 0)),
                          _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
  __m512 floats;
  std::memcpy(&floats, parts, sizeof floats);
  return floats;
}

template <int Rounding>
static inline __m256i narrow_by_halves(__m512 floats) {
  __m256 parts[2];
  std::memcpy(parts, &floats, sizeof floats);
  return _mm256_set_m128i(_mm256_cvtps_ph(parts[1], Rounding), _mm256_cvtps_ph(parts[0], Rounding));
}
