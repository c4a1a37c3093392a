// The ops that a plan replays. Each splits its outputs into tasks for the pool, and never splits a sum.
#pragma once

#include <algorithm>
#include <map>
#include <span>
#include <stdexcept>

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

// Indices come from Python, so each is checked before memory is read with it.
inline void require(bool condition, const char* problem) {
  if (!condition) throw std::out_of_range(problem);
}

inline bool all_below(std::span<const int32_t> indices, size_t limit) {
  return std::ranges::all_of(indices, [&](uint32_t index) { return index < limit; });
}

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

// A Batch, and where its results go.
struct Step {
  std::span<const int32_t> tokens;
  const int32_t *rope_positions, *adapter_slots;
  std::span<const Segment> segments;
  std::span<const int32_t> blocks, state_slots, readout_rows, embedded_rows;
  std::span<const int32_t> lookahead;  // for each row, or for none
  size_t group_blocks;                 // in the tables of each cache group
  Rows embeddings;
  Readouts readouts;
  Rows hidden;            // receives the output of a plan without a head
  int32_t* first_bad_op;  // if not null: for each row, the first op that gave it NaN or Inf
};

// For an op that multiplies by weights, which each row's adapter may change.
struct AdaptedRows : Rows {
  const int32_t* adapter_slots;
};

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
  float clamp_limit = 0, clamp_slope = 1;  // a limit of 0 is no clamp

  bool gates_in_product() const { return !clamp_limit && gate_up[0].outputs() > down[0].parts[0].inputs; }
};

// `chosen` holds experts' indices, as floats.
void route(Machine&, Rows logits, int top_k, bool renormalize, Rows chosen, Rows shares);
void sigmoid_route(Machine&, Rows logits, const float* bias, int top_k, int groups, int top_groups,
                   bool renormalize, Rows chosen, Rows shares);
void gather(Machine&, std::span<const float> values, Rows indices, Rows out);
void linear_by_head(Machine&, AdaptedRows x, const std::vector<Linear>& layers, Rows out);
void experts(Machine&, AdaptedRows x, Rows chosen, Rows shares, const Experts&, Rows add, Rows out);

// One layer's part of every block: [kv head][page of the block].
struct CacheLayer {
  std::byte* base;  // null for attention without a cache
  size_t block_bytes;
  int blocks, block_pages;
  CacheType type;
  int group = 0;  // whose block tables it reads
};

void attention(Machine&, const Step&, Rows q, Rows k, Rows v, const AttentionShape&, const CacheLayer&,
               std::span<const float> sinks, std::span<const float> distance_bias, bool looks_ahead,
               Rows out);

// One layer's part of every state slot.
struct StateLayer {
  float* base;
  size_t slot_floats;
  int slots;
};

// A convolution is [taps][channels].
void causal_conv(Machine&, const Step&, Rows x, const float* convolution, const DeltaShape&,
                 const StateLayer&, Rows out);
void mamba(Machine&, const Step&, Rows vkq, Rows steps, const float* convolution, const float* bias,
           const float* log_rate, const float* step_bias, const float* skip, const DeltaShape&,
           const StateLayer&, Rows out);
void delta_net(Machine&, const Step&, Rows qkv, Rows a, Rows b, const float* convolution,
               const float* log_rate, const float* step_bias, const DeltaShape&, const StateLayer&, Rows out);

void embed(Machine&, const Step&, const Matrix& table, Rows out);
void embed_tokens(Machine&, const Step&, const Matrix& table, int stand_in, Rows out);
void embed_positions(Machine&, const Step&, const Matrix& table, Rows out);
void inputs(Machine&, const Step&, int width, Rows out);
void add_embeddings(Machine&, const Step&, Rows x, int part, Rows out);
void readout_rows(Machine&, const Step&, Rows x, Rows out);
void add(Machine&, Rows x, Rows y, Rows out);
void mul(Machine&, Rows x, Rows y, Rows out);
void scale(Machine&, Rows x, float factor, Rows out);
void scale_columns(Machine&, Rows x, const float* factors, Rows out);
void clip(Machine&, Rows x, float least, float most, Rows out);
void concat(Machine&, Rows x, Rows y, Rows out);
void rms_norm(Machine&, Rows x, std::span<const float> weight, float eps, Rows out);
void layer_norm(Machine&, Rows x, const float* weight, const float* bias, float eps, Rows out);
void activate(Machine&, Rows x, Activation, Rows times, Rows out);
void rope_angles(Machine&, const Step&, const std::vector<float>& frequencies, const std::vector<int>& axes,
                 float magnitude, Rows out);
void rope(Machine&, Rows x, Rows angles, int head_dim, Rows out);

// Copies x to the step's `hidden`.
void output(Machine&, const Step&, Rows x);

// A softcap of 0 is none.
void read_out(Machine&, const Linear& head, float softcap, Rows hidden, const int32_t* adapter_slots,
              const Readouts&);

}  // namespace truestep
