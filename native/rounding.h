// The inner loops of quantising weights. They use only IEEE's basic operations, in a fixed order, so every
// CPU writes the same bytes.
#pragma once

#include <cstdint>

namespace truestep {

// With u a weight's magnitude over its row's mean magnitude, adds each column's u to `sums` and its u squared
// to `squares`. Returns the count of rows that were used: not those of zeros, or with NaN or Inf.
int add_column_moments(const float* weights, int rows, int inputs, float* sums, float* squares);

// Rounds `weights * factors` to codes of `bits` bits, with a scale that float16 holds for each 32 inputs.
// It picks the scale with the least squared error, weighted by `importance`, which must be positive.
// `factors` and `importance` have a value for each input, and `inputs` is a multiple of 32.
void round_weights(const float* weights, int rows, int inputs, const float* factors, const float* importance,
                   int bits, int8_t* codes, float* scales);

}  // namespace truestep
