// Chooses one token from one row of logits.
#pragma once

#include <algorithm>
#include <span>

#include "machine.h"

namespace truestep {

struct Token {
  float value;
  int32_t id;
};

// What works on one row: room as long as the vocabulary, and the threads that other rows leave idle.
struct RowWorker {
  static constexpr int kSlice = 4096;  // fixed, so that no result depends on the threads

  const Kernels& kernels;
  Pool* pool;  // null within a task
  float* values;
  Token* tokens;

  // The results of visit(first, count) for each slice of the vocabulary.
  template <class Visit>
  auto over_slices(int vocabulary, Visit visit) const {
    std::vector<decltype(visit(0, 0))> results(ceil_div(vocabulary, kSlice));
    const auto task = [&](int i, int) {
      results[i] = visit(i * kSlice, std::min(kSlice, vocabulary - i * kSlice));
    };
    if (pool) pool->run(results.size(), task);
    for (size_t i = 0; !pool && i < results.size(); ++i) task(i, 0);
    return results;
  }
};

// The k largest values, best first and lower id first among equals, written to `best`.
void top_tokens(const Kernels&, std::span<const float> values, int k, Token* best);

// `mask` has a bit for each token, or is null. If the bans leave none of its tokens, it alone applies.
// `peak` is the largest logit. Returns -1 if no token is left.
int sample(const RowWorker&, std::span<const float> logits, float peak, const Readout&,
           std::span<const Adjustment>, const uint32_t* mask);

}  // namespace truestep
