// Stands in for the intrinsics of simd/ that this CPU lacks, so that every x86 tier runs on one with only
// AVX2.
#pragma once
#pragma GCC system_header

#include_next <immintrin.h>
#include <simde/x86/avx512/add.h>
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/cvt.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/shuffle.h>

#include <cstring>

#ifndef __AVXVNNI__
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#endif

#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32

#ifndef __AVX512BW__
#define _mm512_add_epi16 simde_mm512_add_epi16
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_maddubs_epi16 simde_mm512_maddubs_epi16
#define _mm512_maskz_broadcast_i32x4 simde_mm512_maskz_broadcast_i32x4
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8

// SIMDe lacks these four. The kernels mask nothing.
#define _mm512_maskz_cvtph_ps(mask, halves) widen_by_halves(halves)
#define _mm512_maskz_cvtps_ph(mask, floats, rounding) narrow_by_halves<rounding>(floats)
#define _mm512_maskz_cvtepi32_epi8(mask, words) low_bytes(words)
#define _mm512_maskz_cvtepi8_epi32(mask, bytes) ((__m512i) __builtin_convertvector((__v16qs)(bytes), __v16si))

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

static inline __m128i low_bytes(__m512i words) {
  return (__m128i) __builtin_convertvector((__v16si)words, __v16qi);
}
#endif
