// The ops that a plan replays. Each splits its outputs into tasks for the pool, and never splits a sum.
#pragma once

#include <map>
#include <span>

#include "machine.h"

namespace truestep {

struct LowRank {
  Matrix down, up;
};

// The changes to one matrix, by adapter slot.
using Adapters = std::map<int, LowRank>;

struct Linear {
  std::vector<Matrix> parts;  // stacked; several only where formats differ
  const float* bias;          // or null
  const Adapters* adapters;
};

void linear(Machine&, const Linear&, Rows x, const int32_t* adapter_slots, Rows add, Rows out);

// One layer's part of every block: [kv head][page of the block].
struct CacheLayer {
  std::byte* base;  // null for attention without a cache
  size_t block_bytes;
  int blocks, block_pages;
  Format format;
};

void attention(Machine&, const AttentionShape&, const CacheLayer&, std::span<const Segment>,
               std::span<const int32_t> blocks, Rows q, Rows k, Rows v, Rows out);

struct Rope {
  std::vector<float> frequencies;
  std::vector<int> axes;
  float magnitude;
};

void embed(Machine&, const Matrix& table, const int32_t* tokens, Rows out);
void rms_norm(Machine&, Rows x, std::span<const float> weight, float eps, Rows out);
void layer_norm(Machine&, Rows x, const float* weight, const float* bias, float eps, Rows out);
void activate(Machine&, Activation, Rows x, Rows times, Rows out);
void rope_angles(Machine&, const Rope&, const int32_t* positions, Rows out);
void rope(Machine&, Rows x, Rows angles, int head_dim, Rows out);

// The columns of scores.py, to be filled with one row for each readout.
struct Results {
  int32_t* token_ids;
  float* token_logprobs;
  int32_t* ranks;
  float* entropy;
  int32_t* top_ids;
  float *top_logprobs, *candidate_logprobs;
  bool* finite;
  int top_width;
};

struct Readouts {
  std::span<const Readout> rows;
  std::span<const Adjustment> adjustments;
  const int32_t* candidates;
  int candidate_width;
  Results results;
};

void read_out(Machine&, const Linear& head, Rows hidden, const int32_t* adapter_slots, const Readouts&);

}  // namespace truestep
