#pragma once

#include "kernels/vector.h"

namespace truestep::TRUESTEP_ISA {

inline void add(const float* x, const float* y, const float* z, int width, float* out) {
  for (int i = 0; i < width; i += kWidth) {
    Vec sum = load_up_to(x + i, width - i);
    if (y) sum += load_up_to(y + i, width - i);
    if (z) sum += load_up_to(z + i, width - i);
    store_up_to(out + i, width - i, sum);
  }
}

inline void rms_norm(const float* x, const float* weight, int width, float eps, float* out) {
  Lanes squares;
  for_lanes(width, [&](int part, int i) {
    const Vec value = load_up_to(x + i, width - i);
    squares.parts[part] = fma(value, value, squares.parts[part]);
  });
  const float scale = 1 / __builtin_sqrtf(squares.sum() / width + eps);
  for (int i = 0; i < width; i += kWidth) {
    store_up_to(out + i, width - i, load_up_to(x + i, width - i) * scale * load_up_to(weight + i, width - i));
  }
}

inline void layer_norm(const float* x, const float* weight, const float* bias, int width, float eps,
                       float* out) {
  Lanes sums, squares;
  for_lanes(width, [&](int part, int i) { sums.parts[part] += load_up_to(x + i, width - i); });
  const float mean = sums.sum() / width;
  for_lanes(width, [&](int part, int i) {
    const Vec gap = load_up_to(x + i, width - i, mean) - mean;
    squares.parts[part] = fma(gap, gap, squares.parts[part]);
  });
  const float scale = 1 / __builtin_sqrtf(squares.sum() / width + eps);
  for (int i = 0; i < width; i += kWidth) {
    const int left = width - i;
    const Vec normal = (load_up_to(x + i, left) - mean) * scale;
    store_up_to(out + i, left, fma(normal, load_up_to(weight + i, left), load_up_to(bias + i, left)));
  }
}

TRUESTEP_INLINE Vec silu(Vec x) { return x / (1.0f + exp(-x)); }

// 0.5 * (1 + tanh(u)) is the logistic function of 2u.
TRUESTEP_INLINE Vec gelu_tanh(Vec x) {
  return x / (1.0f + exp(x * fma(x * x, splat(-0.0713548163f), splat(-1.59576912f))));
}

// The normal tail by Abramowitz and Stegun's formula 7.1.26, whose error is below 1.5e-7.
TRUESTEP_INLINE Vec gelu(Vec x) {
  const Vec z = max(x, -x) * 0.707106781f;
  const Vec t = 1.0f / fma(z, splat(0.3275911f), splat(1));
  Vec series = splat(1.061405429f);
  constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  TRUESTEP_UNROLL for (float term : kTerms) series = fma(series, t, splat(term));
  const Vec tail = 0.5f * series * t * exp(-z * z);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

inline void activate(Activation function, const float* x, const float* times, int width, float* out) {
  const auto apply = [&](auto curve) {
    for (int i = 0; i < width; i += kWidth) {
      const Vec y = curve(load_up_to(x + i, width - i));
      store_up_to(out + i, width - i, times ? y * load_up_to(times + i, width - i) : y);
    }
  };
  switch (function) {
    case Activation::kSilu:
      return apply([](Vec v) { return silu(v); });
    case Activation::kGeluTanh:
      return apply([](Vec v) { return gelu_tanh(v); });
    case Activation::kGelu:
      return apply([](Vec v) { return gelu(v); });
    case Activation::kRelu:
      return apply([](Vec v) { return max(Vec{}, v); });
    case Activation::kSigmoid:
      return apply([](Vec v) { return 1.0f / (1.0f + exp(-v)); });
    case Activation::kNone:
      return apply([](Vec v) { return v; });
  }
}

inline void rotate(const float* head, const float* angles, int pairs, float* out) {
  for (int i = 0; i < pairs; i += kWidth) {
    const int left = pairs - i;
    const Vec a = load_up_to(head + i, left), b = load_up_to(head + pairs + i, left);
    const Vec cos = load_up_to(angles + i, left), sin = load_up_to(angles + pairs + i, left);
    store_up_to(out + i, left, fma(a, cos, -(b * sin)));
    store_up_to(out + pairs + i, left, fma(b, cos, a * sin));
  }
}

inline void soft_cap(float* x, int count, float cap) {
  for (int i = 0; i < count; i += kWidth) {
    store_up_to(x + i, count - i, soft_capped(load_up_to(x + i, count - i), cap));
  }
}

inline void mask(const float* logits, const uint32_t* allowed, int count, float* out) {
  Bits own;
  for (int lane = 0; lane < kWidth; ++lane) own[lane] = 1u << lane;
  for (int i = 0; i < count; i += kWidth) {
    const Bits set = own & allowed[i / 32] >> i % 32;
    store_up_to(out + i, count - i, set == 0 ? splat(-kInfinity) : load_up_to(logits + i, count - i));
  }
}

inline bool all_finite(const float* x, int count) {
  Lanes zeros;  // NaN and Inf times zero are NaN
  for_lanes(count, [&](int part, int i) { zeros.parts[part] += load_up_to(x + i, count - i) * 0.0f; });
  return zeros.sum() == 0;
}

inline float maximum(const float* x, int count) {
  Lanes peaks(-kInfinity);
  for_lanes(count, [&](int part, int i) {
    peaks.parts[part] = max(load_up_to(x + i, count - i, -kInfinity), peaks.parts[part]);
  });
  return peaks.largest();
}

inline int find_above(const float* x, int first, int count, float threshold) {
  constexpr int kRun = 4 * kLanes;
  for (; first + kRun <= count; first += kRun) {
    Lanes peaks(-kInfinity);
    for_lanes(kRun,
              [&](int part, int i) { peaks.parts[part] = max(load(x + first + i), peaks.parts[part]); });
    if (peaks.largest() > threshold) break;
  }
  while (first < count && !(x[first] > threshold)) ++first;
  return first;
}

inline int count_above(const float* x, int count, float threshold) {
  Ints above{};  // a true comparison is -1
  for (int i = 0; i < count; i += kWidth) above -= load_up_to(x + i, count - i, -kInfinity) > threshold;
  int total = 0;
  for (int lane = 0; lane < kWidth; ++lane) total += above[lane];
  return total;
}

inline Moments exponentiate(const float* logits, int count, float peak, float scale, float* weights) {
  Lanes mass, weighted;
  for_lanes(count, [&](int part, int i) {
    // The floor keeps -inf, whose weight is 0, out of the product below.
    const Vec gap = max((load_up_to(logits + i, count - i, -kInfinity) - peak) * scale, splat(-100));
    const Vec weight = exp(gap);
    store_up_to(weights + i, count - i, weight);
    mass.parts[part] += weight;
    weighted.parts[part] = fma(gap, weight, weighted.parts[part]);
  });
  return {mass.sum(), weighted.sum()};
}

}  // namespace truestep::TRUESTEP_ISA
