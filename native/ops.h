// The ops that a plan replays. Each splits its outputs into tasks for the pool, and never splits a sum.
#pragma once

#include <algorithm>
#include <map>
#include <span>

#include "machine.h"

namespace truestep {

// With more rows than this, the weights arrive faster than they are used.
constexpr int kMemoryBoundRows = 8;

// Fewer values than this are not worth another thread's time.
constexpr int kTaskValues = 8192;

// Calls visit(row) for each row. A single row never costs a join.
template <class Visit>
void for_rows(Machine& machine, Rows rows, Visit visit) {
  const int task_rows = ceil_div(kTaskValues, rows.width);
  machine.pool.run(ceil_div(rows.count, task_rows), [&](int task, int) {
    for (int row = task * task_rows; row < std::min(rows.count, (task + 1) * task_rows); ++row) visit(row);
  });
}

struct LowRank {
  Matrix down, up;
};

// The changes to one matrix, by adapter slot.
using Adapters = std::map<int, LowRank>;

struct Linear {
  std::vector<Matrix> parts;  // stacked; several only where formats differ
  const float* bias;          // or null
  const Adapters* adapters;

  int outputs() const {
    int total = 0;
    for (const Matrix& part : parts) total += part.outputs;
    return total;
  }

  // The weights that the threads' shares begin in.
  std::span<const std::byte> leading(bool gated) const {
    const Matrix& first = parts.front();
    return {first.data, first.panels() / (gated && parts.size() == 1 ? 2 : 1) * first.panel_bytes};
  }
};

// An RMS norm over whole rows.
struct Norm {
  const float* weight = nullptr;  // null for none
  float eps = 0;
};

// out = activation(norm(x) @ weight + bias + add). Gated, that is the first half of the outputs, times the
// second.
struct LinearCall {
  const Linear& layer;
  Rows x;
  const int32_t* adapter_slots;
  Rows add, out;
  Norm norm = {};
  Activation activation = Activation::kNone;
  bool gated = false;
};

// The threads share out all the calls' tasks at once.
void linear(Machine&, std::span<const LinearCall>);
inline void linear(Machine& machine, const LinearCall& call) { linear(machine, {&call, 1}); }

// With several memory nodes, moves each weight to that of the thread which multiplies it by a single row.
void place(Machine&, const Linear&, bool gated);

struct Experts {
  std::vector<Linear> gate_up, down;
  Activation activation;
  int top_k;
  bool renormalize;
};

void experts(Machine&, const Experts&, Rows x, Rows logits, const int32_t* adapter_slots, Rows add, Rows out);

// One layer's part of every block: [kv head][page of the block].
struct CacheLayer {
  std::byte* base;  // null for attention without a cache
  size_t block_bytes;
  int blocks, block_pages;
  CacheType type;
  int group = 0;  // whose block tables it reads
};

void attention(Machine&, const AttentionShape&, const CacheLayer&, std::span<const Segment>,
               std::span<const int32_t> blocks, Rows q, Rows k, Rows v, Rows out);

struct DeltaNet {
  DeltaShape shape;
  const float* convolution;  // [taps][channels]
  const float *log_rate, *step_bias;
};

// One layer's part of every state slot.
struct StateLayer {
  float* base;
  size_t slot_floats;
  int slots;
};

void delta_net(Machine&, const DeltaNet&, const StateLayer&, std::span<const Segment>,
               std::span<const int32_t> state_slots, Rows qkv, Rows a, Rows b, Rows out);

struct Rope {
  std::vector<float> frequencies;
  std::vector<int> axes;
  float magnitude;
};

void embed(Machine&, const Matrix& table, const int32_t* tokens, Rows out);
void add(Machine&, Rows x, Rows y, Rows out);
void scale(Machine&, Rows x, float factor, Rows out);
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
  std::span<const int32_t> masked = {};  // the readouts that have a mask, in order
  const uint32_t* masks = nullptr;
  int mask_words = 0;
};

// A softcap of 0 is none.
void read_out(Machine&, const Linear& head, float softcap, Rows hidden, const int32_t* adapter_slots,
              const Readouts&);

}  // namespace truestep
