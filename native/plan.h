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

class Plan {
 public:
  Plan(Machine& machine, size_t row_floats) : machine_(machine), row_floats_(row_floats) {}

  // Appends an op. `out` is its last output, in which NaN and Inf are looked for when debugging.
  void append(View out, std::function<void(Machine&, const Step&)> run) {
    ops_.push_back({out, std::move(run)});
  }

  // Products are appended apart from other ops, because each has the next one's weights read ahead.
  void linear(View x, const Linear& layer, View add, Norm norm, Activation activation, View out);
  void read_out(View x, Linear head, float softcap);

  void run(const Step& step);

  // What a view stands for in the running step.
  AdaptedRows at(View view) const;

 private:
  struct Op {
    View out;
    std::function<void(Machine&, const Step&)> run;
  };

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
