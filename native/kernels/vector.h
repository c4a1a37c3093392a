// Arithmetic over the vector header. A lane's result never depends on the vector's width.
#pragma once

#include <cstring>
#include <limits>

#include "kernels.h"
#include TRUESTEP_SIMD

#define TRUESTEP_UNROLL _Pragma("GCC unroll 16")
#define TRUESTEP_INLINED __attribute__((always_inline))  // for lambdas

namespace truestep::TRUESTEP_ISA {

constexpr int kPanelVecs = kLanes / kWidth;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class T>
TRUESTEP_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
TRUESTEP_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

TRUESTEP_INLINE Vec splat(float x) { return x - Vec{}; }  // unlike x + 0, this keeps -0

template <class V = Vec>
TRUESTEP_INLINE V load(const void* from) {
  V x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

TRUESTEP_INLINE void store(float* to, Vec x) { std::memcpy(to, &x, sizeof x); }

// Into the L2 cache. Any address will do.
TRUESTEP_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// Out of line, as tails are rare and would be most of the code to compile.
__attribute__((noinline, cold)) inline Vec load_tail(const float* from, int count, float padding) {
  Vec x = splat(padding);
  if (count > 0) std::memcpy(&x, from, count * sizeof(float));
  return x;
}

__attribute__((noinline, cold)) inline void store_tail(float* to, int count, Vec x) {
  if (count > 0) std::memcpy(to, &x, count * sizeof(float));
}

// Tails go through the same vector arithmetic as bodies. `count` may be anything, even negative.
TRUESTEP_INLINE Vec load_up_to(const float* from, int count, float padding = 0) {
  return count >= kWidth ? load(from) : load_tail(from, count, padding);
}

TRUESTEP_INLINE void store_up_to(float* to, int count, Vec x) {
  count >= kWidth ? store(to, x) : store_tail(to, count, x);
}

// Each lane takes the value of lane ^ mask. With a constant mask, this is one shuffle.
TRUESTEP_INLINE Vec swap_lanes(Vec x, int mask) {
  Vec other{};
  TRUESTEP_UNROLL for (int lane = 0; lane < kWidth; ++lane) other[lane] = x[lane ^ mask];
  return other;
}

// Sixteen virtual lanes, so that a reduction takes the same order at any vector width.
struct Lanes {
  Vec parts[kPanelVecs];

  explicit Lanes(float start = 0) {
    for (Vec& part : parts) part = splat(start);
  }

  // Combines lane i with lane i + 8, then with i + 4, and so on.
  template <class Combine>
  TRUESTEP_INLINE float fold(Combine combine) const {
    Lanes folded = *this;
    TRUESTEP_UNROLL for (int half = kPanelVecs / 2; half; half /= 2) {
      TRUESTEP_UNROLL for (int i = 0; i < half; ++i) folded.parts[i] =
          combine(folded.parts[i], folded.parts[i + half]);
    }
    Vec x = folded.parts[0];
    TRUESTEP_UNROLL for (int half = kWidth / 2; half; half /= 2) x = combine(x, swap_lanes(x, half));
    return x[0];
  }

  TRUESTEP_INLINE float sum() const {
    return fold([](Vec a, Vec b) { return a + b; });
  }
  TRUESTEP_INLINE float largest() const {
    return fold([](Vec a, Vec b) { return max(a, b); });
  }
};

// Calls visit(part, index) for each vector of `count` elements, rounded up to sixteen.
template <class Visit>
TRUESTEP_INLINE void for_lanes(int count, Visit visit) {
  for (int i = 0; i < count; i += kLanes) {
    TRUESTEP_UNROLL for (int part = 0; part < kPanelVecs; ++part) visit(part, i + part * kWidth);
  }
}

// Within 2 ulp. Gives 0 below -80, which keeps slow subnormals out of later products, and keeps NaN.
TRUESTEP_INLINE Vec exp(Vec x) {
  const Vec capped = min(splat(88), x);
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer, which is left in the low bits.
  const Vec shifted = fma(capped, splat(1.44269504f), splat(0x1.8p23f));
  const Vec n = shifted - 0x1.8p23f;
  const Vec r = fma(n, splat(-1.42860682e-6f), fma(n, splat(-0x1.62e4p-1f), capped));
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  Vec series = splat(1.0f / 5040);
  TRUESTEP_UNROLL for (float term : kTaylor) series = fma(series, r, splat(term));
  const Vec power = (Vec)(((Bits)shifted + 127) << 23);
  return x < -80.0f ? Vec{} : series * power;
}

// cap * tanh(x / cap). Near 0, where the exponential form would cancel, the series takes over.
TRUESTEP_INLINE Vec soft_capped(Vec x, float cap) {
  const Vec u = x * (1 / cap), square = u * u;
  constexpr float kTaylor[] = {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1};
  Vec series = splat(62.0f / 2835);
  TRUESTEP_UNROLL for (float term : kTaylor) series = fma(series, square, splat(term));
  return square < 0.09f ? x * series : cap - 2 * cap / (1.0f + exp(u + u));
}

}  // namespace truestep::TRUESTEP_ISA
