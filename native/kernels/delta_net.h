#pragma once

#include "kernels/vector.h"

namespace truestep::TRUESTEP_ISA {

inline void recur(const DeltaStrip& strip) {
  constexpr int kVecs = kStrip / kWidth;
  const auto each = [](auto visit) { TRUESTEP_UNROLL for (int c = 0; c < kVecs; ++c) visit(c, c * kWidth); };
  float* const state = strip.state;
  const int dim = strip.key_dim;
  for (int row = 0; row < strip.inputs.count; ++row) {
    const float *x = strip.inputs[row], *query = x + strip.query, *key = x + strip.key;
    const Vec decay = splat(x[strip.decay]);
    Vec recalled[kVecs] = {}, change[kVecs], sums[kVecs] = {};
    for (int k = 0; k < (strip.corrects ? dim : 0); ++k) {
      each(
          [&](int c, int i) { recalled[c] = fma(splat(key[k]), load(state + k * kStrip + i), recalled[c]); });
    }
    each([&](int c, int i) {
      const Vec value = load_up_to(x + strip.value + i, strip.columns - i);
      change[c] = fma(-decay, recalled[c], value) * x[strip.strength];
    });
    for (int k = 0; k < dim; ++k) {
      const Vec writing = splat(key[k]), reading = splat(query[k]);
      each([&](int c, int i) {
        const Vec updated = fma(writing, change[c], load(state + k * kStrip + i) * decay);
        store(state + k * kStrip + i, updated);
        sums[c] = fma(reading, updated, sums[c]);
      });
    }
    each([&](int c, int i) { store_up_to(strip.out[row] + i, strip.columns - i, sums[c]); });
  }
}

}  // namespace truestep::TRUESTEP_ISA
