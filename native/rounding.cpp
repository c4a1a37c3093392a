#include "rounding.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstring>

namespace truestep {
namespace {

using Four = float __attribute__((vector_size(16)));
using Eight = float __attribute__((vector_size(32)));

constexpr int kGroup = 32;
constexpr float kNegligible = 1e-30f;

// A candidate scale puts a group's largest weight this many steps past the lowest code, which is the one
// without a positive twin. Clipping that weight a little can pay when there are few codes.
constexpr int kCandidates = 8;
constexpr float kFewCodes[kCandidates] = {0, -0.3f, 0.3f, -0.6f, 0.6f, -0.9f, 0.9f, 1.2f};
constexpr float kManyCodes[kCandidates] = {0, -1, -2, -3, -4, -5, -6, -7};

// Ties go to even. Adding 1.5 * 2^23 leaves no bits for a fraction.
template <class Vec>
Vec nearest_code(Vec x, Vec lowest, Vec highest) {
  x = x > lowest ? x : lowest;
  x = x < highest ? x : highest;
  return (x + 0x1.8p23f) - 0x1.8p23f;
}

float nearest_half(float x) {
  const float magnitude = std::abs(x);
  if (magnitude >= 65520) return x * INFINITY;
  const float binade = std::bit_cast<float>(std::bit_cast<uint32_t>(magnitude) & 0x7f800000u);
  const float shift = std::max(binade, 0x1p-14f) * 0x1p13f;  // its last bit is float16's
  return std::copysign((magnitude + shift) - shift, x);
}

// The weight of largest magnitude; NaN or Inf, if there is one.
float find_peak(const float* x) {
  int32_t largest = 0, negative = 0;
  for (int i = 0; i < kGroup; ++i) largest = std::max(largest, std::bit_cast<int32_t>(x[i]) & INT32_MAX);
  for (int i = 0; i < kGroup; ++i) negative |= std::bit_cast<int32_t>(x[i]) == (largest | INT32_MIN);
  return std::bit_cast<float>(largest | negative << 31);
}

// Each lane tries one candidate: it rounds the group, then fits the scale to those codes by least squares.
template <class Vec>
float search_scale(const float* x, const float* importance, float peak, float limit) {
  constexpr int kWidth = sizeof(Vec) / sizeof(float);
  const Vec lowest = Vec{} - limit, highest = Vec{} + (limit - 1);
  float units[kGroup], weights[kGroup];
  for (int i = 0; i < kGroup; ++i) {
    units[i] = x[i] * (-1 / peak);
    // Large weights tend to meet large inputs, so they count up to twice.
    weights[i] = importance[i] * (1 + units[i] * units[i]);
  }
  float least_error = INFINITY, best = 1 / limit;
  for (int first = 0; first < kCandidates; first += kWidth) {
    Vec past;
    std::memcpy(&past, (limit > 16 ? kManyCodes : kFewCodes) + first, sizeof past);
    const Vec stretch = limit + past;
    Vec miss_miss{}, miss_code{}, code_code{};
    for (int i = 0; i < kGroup; ++i) {
      const Vec exact = units[i] * stretch, code = nearest_code(exact, lowest, highest);
      const Vec miss = exact - code, weighted = weights[i] * miss;
      miss_miss += weighted * miss, miss_code += weighted * code, code_code += weights[i] * code * code;
    }
    const Vec correction = miss_code / code_code, scale = (1 + correction) / stretch;
    const Vec error = (miss_miss - correction * miss_code) / (stretch * stretch);
    for (int lane = 0; lane < kWidth; ++lane) {
      best = error[lane] < least_error ? scale[lane] : best;
      least_error = std::min(least_error, error[lane]);
    }
  }
  return -peak * best;
}

template <class Vec>
float round_group(const float* x, const float* importance, float limit, int8_t* codes) {
  const float peak = find_peak(x);
  float scale = peak;  // a NaN or Inf stays in its group's scale
  if (std::isfinite(peak))
    scale = std::abs(peak) < kNegligible ? 0 : nearest_half(search_scale<Vec>(x, importance, peak, limit));
  if (scale == 0 || !std::isfinite(scale)) {
    std::memset(codes, 0, kGroup);
    return scale;
  }
  const Vec lowest = Vec{} - limit, highest = Vec{} + (limit - 1);
  Vec rounded[kGroup * sizeof(float) / sizeof(Vec)];
  std::memcpy(rounded, x, sizeof rounded);
  for (Vec& part : rounded) part = nearest_code(part * (1 / scale), lowest, highest);
  float whole[kGroup];
  std::memcpy(whole, rounded, sizeof whole);
  for (int i = 0; i < kGroup; ++i) codes[i] = static_cast<int>(whole[i]);
  return scale;
}

template <class Vec>
void round_rows(const float* weights, int rows, int inputs, const float* factors, const float* importance,
                int bits, int8_t* codes, float* scales) {
  for (int row = 0; row < rows; ++row) {
    for (int first = 0; first < inputs; first += kGroup, weights += kGroup, codes += kGroup) {
      float x[kGroup];
      for (int i = 0; i < kGroup; ++i) x[i] = weights[i] * factors[first + i];
      *scales++ = round_group<Vec>(x, importance + first, 1 << (bits - 1), codes);
    }
  }
}

#ifdef __x86_64__
// Lanes never mix, so their number changes no byte.
__attribute__((target("avx2"), flatten)) void round_rows_avx2(auto... arguments) {
  round_rows<Eight>(arguments...);
}
#endif

float mean_magnitude(const float* x, int count) {
  float lanes[16] = {}, sum = 0;
  int i = 0;
  for (; i + 16 <= count; i += 16) {
    for (int lane = 0; lane < 16; ++lane) lanes[lane] += std::abs(x[i + lane]);
  }
  for (; i < count; ++i) sum += std::abs(x[i]);
  for (const float lane : lanes) sum += lane;
  return sum / count;
}

}  // namespace

int add_column_moments(const float* weights, int rows, int inputs, float* sums, float* squares) {
  int used = 0;
  for (int row = 0; row < rows; ++row, weights += inputs) {
    const float mean = mean_magnitude(weights, inputs), inverse = 1 / mean;
    if (!std::isfinite(mean) || mean < kNegligible) continue;
    ++used;
    for (int i = 0; i < inputs; ++i) {
      const float relative = std::abs(weights[i]) * inverse;
      sums[i] += relative, squares[i] += relative * relative;
    }
  }
  return used;
}

void round_weights(const float* weights, int rows, int inputs, const float* factors, const float* importance,
                   int bits, int8_t* codes, float* scales) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2"))
    return round_rows_avx2(weights, rows, inputs, factors, importance, bits, codes, scales);
#endif
  round_rows<Four>(weights, rows, inputs, factors, importance, bits, codes, scales);
}

}  // namespace truestep
