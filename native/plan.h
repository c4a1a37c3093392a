// A fixed list of ops, recorded once and replayed for each step. Row counts come from the step.
#pragma once

#include <functional>

#include "ops.h"

namespace truestep {

// Columns of a buffer in the activation arena. A buffer starts at `offset` floats for each row of the step.
struct View {
  size_t offset = 0;
  int stride = 0, column = 0, width = 0;  // a width of 0 stands for an absent argument
  bool readout = false;                   // has a row for each readout, not for each token
};

struct Step {
  std::span<const int32_t> tokens;
  const int32_t *rope_positions, *adapter_slots;
  std::span<const Segment> segments;
  std::span<const int32_t> blocks, state_slots, readout_rows, embedded_rows;
  size_t group_blocks;  // in the tables of each cache group
  Rows embeddings;
  Readouts readouts;
  Rows hidden;            // receives the output of a plan without a head
  int32_t* first_bad_op;  // if not null: for each row, the first op that gave it NaN or Inf
};

class Plan {
 public:
  Plan(Machine& machine, size_t row_floats) : machine_(machine), row_floats_(row_floats) {}

  void embed(const Matrix& table, View out);
  void embed_positions(const Matrix& table, View out);
  void inputs(View out);
  void add_embeddings(View x, int part, View out);
  void readout_rows(View x, View out);
  void linear(const Linear& layer, View x, View residual, Norm norm, Activation activation, View out);
  void experts(const Experts& experts, View x, View logits, View residual, View out);
  void add(View x, View y, View out);
  void scale(View x, float factor, View out);
  void rms_norm(View x, std::span<const float> weight, float eps, View out);
  void layer_norm(View x, const float* weight, const float* bias, float eps, View out);
  void activate(Activation function, View x, View times, View out);
  void rope_angles(const Rope& rope, View out);
  void rope(View x, View angles, int head_dim, View out);
  void attention(const AttentionShape& shape, const CacheLayer& cache, View q, View k, View v, View out);
  void delta_net(const DeltaNet& net, const StateLayer& states, View qkv, View a, View b, View out);
  void read_out(Linear head, float softcap, View x);
  void output(View x);

  void run(const Step& step);

 private:
  struct Op {
    View out;
    std::function<void(const Step&)> run;
  };

  void append(View out, std::function<void(const Step&)> run) { ops_.push_back({out, std::move(run)}); }
  Rows at(View view) const;
  const int32_t* slots_of(View view) const;
  void place_embeddings(View out) const;
  void read_ahead(size_t matrix) const;
  void find_anomalies(int op) const;

  Machine& machine_;
  const size_t row_floats_;
  std::vector<Op> ops_;
  std::vector<std::span<const std::byte>> weights_;  // that each product begins with, in the order of use
  const Step* step_ = nullptr;
  float* arena_ = nullptr;
  std::vector<int32_t> readout_slots_;
};

}  // namespace truestep
