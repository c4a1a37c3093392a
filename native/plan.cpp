#include "plan.h"

#include <algorithm>
#include <cfenv>

namespace truestep {
namespace {

void check(const Step& step) {
  const size_t rows = step.tokens.size();
  require(step.readout_rows.size() <= rows && all_below(step.readout_rows, rows), "no such readout row");
  require(all_below(step.embedded_rows, rows), "no such embedded row");
  int next = 0;
  for (const Segment& segment : step.segments) {
    require(segment.row == next && segment.rows > 0 && segment.position >= 0 && segment.table >= 0,
            "a segment is malformed");
    next += segment.rows;
  }
  require(size_t(next) == rows, "the segments do not cover the rows");
}

// IEEE's default rounding and subnormals, as on the workers, whatever the calling thread had set.
class DefaultFloatMode {
 public:
  DefaultFloatMode() { std::fegetenv(&saved_), std::fesetenv(FE_DFL_ENV); }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

}  // namespace

AdaptedRows Plan::at(View view) const {
  if (view.width == 0) return {};
  const int count = view.readout ? step_->readout_rows.size() : step_->tokens.size();
  return {{arena_ + view.offset * step_->tokens.size() + view.column, view.stride, count, view.width},
          view.readout ? readout_slots_.data() : step_->adapter_slots};
}

void Plan::linear(View x, const Linear& layer, View add, Norm norm, Activation activation, View out) {
  const bool gated = out.width < layer.outputs();
  place(machine_, layer, gated);
  weights_.push_back(layer.leading(gated));
  const size_t next = weights_.size();
  append(out, [=, this](Machine& machine, const Step&) {
    truestep::linear(machine, {layer, at(x), at(x).adapter_slots, at(add), at(out), norm, activation, gated});
    read_ahead(next);
  });
}

void Plan::read_out(View x, Linear head, float softcap) {
  // Rounding the head's inputs moves the scores more than any other matrix's, and few rows reach it.
  for (Matrix& part : head.parts) part.format = part.format->finer ? part.format->finer : part.format;
  place(machine_, head, false);
  weights_.push_back(head.leading(false));
  append({}, [=, this](Machine& machine, const Step& step) {
    require(step.readouts.rows.size() == size_t(at(x).count), "each output row needs one readout");
    truestep::read_out(machine, head, softcap, at(x), at(x).adapter_slots, step.readouts);
  });
}

void Plan::read_ahead(size_t matrix) const {
  if (matrix == weights_.size() || std::ssize(step_->tokens) > kMemoryBoundRows) return;
  machine_.pool.read_ahead({&weights_[matrix], 1});
}

void Plan::find_anomalies(int op) const {
  const View view = ops_[op].out;
  const Rows out = at(view);
  for (int row = 0; row < out.count; ++row) {
    int32_t& first = step_->first_bad_op[view.readout ? step_->readout_rows[row] : row];
    if (first < 0 && !machine_.kernels.all_finite(out[row], out.width)) first = op;
  }
}

void Plan::run(const Step& step) {
  check(step);
  const std::lock_guard lock(machine_.running);
  const DefaultFloatMode mode;
  const Pinned pinned = machine_.pool.pin_caller();
  step_ = &step;
  readout_slots_.clear();
  for (int row : step.readout_rows) readout_slots_.push_back(step.adapter_slots[row]);
  arena_ = machine_.activations.get(row_floats_ * step.tokens.size());
  for (size_t op = 0; op < ops_.size(); ++op) {
    ops_[op].run(machine_, step);
    if (step.first_bad_op) find_anomalies(op);
  }
}

}  // namespace truestep
