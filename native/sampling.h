// Chooses one token from one row of logits.
#pragma once

#include <span>

#include "kernels.h"

namespace truestep {

struct Token {
  float value;
  int32_t id;
};

// Room for one thread to work on one row: each array is as long as the vocabulary.
struct RowScratch {
  float* values;
  Token* tokens;
};

// The k largest values, best first and lower id first among equals, written to `best`.
void top_tokens(std::span<const float> values, int k, Token* best);

// `mask` has a bit for each token, or is null. If the bans leave none of its tokens, it alone applies.
// Returns -1 if no token is left.
int sample(const Kernels&, std::span<const float> logits, const Readout&, std::span<const Adjustment>,
           const uint32_t* mask, RowScratch);

}  // namespace truestep
