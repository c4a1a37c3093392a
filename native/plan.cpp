#include "plan.h"

#include <algorithm>
#include <cfenv>
#include <stdexcept>

namespace truestep {
namespace {

void require(bool condition, const char* problem) {
  if (!condition) throw std::out_of_range(problem);
}

bool all_below(std::span<const int32_t> indices, size_t limit) {
  return std::ranges::all_of(indices, [&](uint32_t index) { return index < limit; });
}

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

Rows Plan::at(View view) const {
  if (view.width == 0) return {};
  const int count = view.readout ? step_->readout_rows.size() : step_->tokens.size();
  return {arena_ + view.offset * step_->tokens.size() + view.column, view.stride, count, view.width};
}

const int32_t* Plan::slots_of(View view) const {
  return view.readout ? readout_slots_.data() : step_->adapter_slots;
}

void Plan::place_embeddings(View out) const {
  const Rows given = step_->embeddings;
  require(given.count == 0 || given.width >= out.width, "the embeddings are too narrow");
  for (int i = 0; i < given.count; ++i) std::copy_n(given[i], out.width, at(out)[step_->embedded_rows[i]]);
}

void Plan::embed(const Matrix& table, View out) {
  append(out, [=, this](const Step& step) {
    require(all_below(step.tokens, table.outputs), "a token is outside the vocabulary");
    truestep::embed(machine_, table, step.tokens.data(), at(out));
    place_embeddings(out);
  });
}

void Plan::embed_positions(const Matrix& table, View out) {
  append(out, [=, this](const Step& step) {
    std::vector<int32_t> positions(step.tokens.size());
    for (size_t row = 0; row < positions.size(); ++row) positions[row] = step.rope_positions[row * kRopeAxes];
    require(all_below(positions, table.outputs), "a position is outside the model's table");
    truestep::embed(machine_, table, positions.data(), at(out));
  });
}

void Plan::inputs(View out) {
  append(out, [=, this](const Step& step) {
    require(step.embedded_rows.size() == step.tokens.size(), "every row needs an embedding");
    place_embeddings(out);
  });
}

void Plan::add_embeddings(View x, int part, View out) {
  append(out, [=, this](const Step& step) {
    const Rows from = at(x), to = at(out), given = step.embeddings;
    require(given.count == 0 || given.width >= (part + 1) * to.width, "the embeddings are too narrow");
    for (int row = 0; row < to.count; ++row) std::copy_n(from[row], to.width, to[row]);
    for (int i = 0; i < given.count; ++i) {
      float* row = to[step.embedded_rows[i]];
      std::transform(row, row + to.width, given[i] + part * to.width, row, std::plus{});
    }
  });
}

void Plan::readout_rows(View x, View out) {
  append(out, [=, this](const Step& step) {
    const Rows from = at(x), to = at(out);
    for (int i = 0; i < to.count; ++i) std::copy_n(from[step.readout_rows[i]], to.width, to[i]);
  });
}

void Plan::linear(const Linear& layer, View x, View residual, Norm norm, Activation activation, View out) {
  const bool gated = out.width < layer.outputs();
  place(machine_, layer, gated);
  weights_.push_back(layer.leading(gated));
  const size_t next = weights_.size();
  append(out, [=, this](const Step&) {
    truestep::linear(machine_, {layer, at(x), slots_of(x), at(residual), at(out), norm, activation, gated});
    read_ahead(next);
  });
}

void Plan::experts(const Experts& experts, View x, View logits, View residual, View out) {
  for (const Linear& layer : experts.gate_up) place(machine_, layer, true);
  for (const Linear& layer : experts.down) place(machine_, layer, false);
  append(out, [=, this](const Step&) {
    truestep::experts(machine_, experts, at(x), at(logits), slots_of(x), at(residual), at(out));
  });
}

void Plan::add(View x, View y, View out) {
  append(out, [=, this](const Step&) { truestep::add(machine_, at(x), at(y), at(out)); });
}

void Plan::scale(View x, float factor, View out) {
  append(out, [=, this](const Step&) { truestep::scale(machine_, at(x), factor, at(out)); });
}

void Plan::rms_norm(View x, std::span<const float> weight, float eps, View out) {
  append(out, [=, this](const Step&) { truestep::rms_norm(machine_, at(x), weight, eps, at(out)); });
}

void Plan::layer_norm(View x, const float* weight, const float* bias, float eps, View out) {
  append(out, [=, this](const Step&) { truestep::layer_norm(machine_, at(x), weight, bias, eps, at(out)); });
}

void Plan::activate(Activation function, View x, View times, View out) {
  append(out, [=, this](const Step&) { truestep::activate(machine_, function, at(x), at(times), at(out)); });
}

void Plan::rope_angles(const Rope& rope, View out) {
  append(out, [=, this](const Step& step) {
    truestep::rope_angles(machine_, rope, step.rope_positions, at(out));
  });
}

void Plan::rope(View x, View angles, int head_dim, View out) {
  append(out, [=, this](const Step&) { truestep::rope(machine_, at(x), at(angles), head_dim, at(out)); });
}

void Plan::attention(const AttentionShape& shape, const CacheLayer& cache, View q, View k, View v, View out) {
  append(out, [=, this](const Step& step) {
    require((cache.group + 1) * step.group_blocks <= step.blocks.size(), "a cache group has no block tables");
    const auto blocks = step.blocks.subspan(cache.group * step.group_blocks, step.group_blocks);
    truestep::attention(machine_, shape, cache, step.segments, blocks, at(q), at(k), at(v), at(out));
  });
}

void Plan::delta_net(const DeltaNet& net, const StateLayer& states, View qkv, View a, View b, View out) {
  append(out, [=, this](const Step& step) {
    truestep::delta_net(machine_, net, states, step.segments, step.state_slots, at(qkv), at(a), at(b),
                        at(out));
  });
}

void Plan::read_out(Linear head, float softcap, View x) {
  // Rounding the head's inputs moves the scores more than any other matrix's, and few rows reach it.
  for (Matrix& part : head.parts) part.format = part.format->finer ? part.format->finer : part.format;
  place(machine_, head, false);
  weights_.push_back(head.leading(false));
  append({}, [=, this](const Step& step) {
    require(step.readouts.rows.size() == size_t(at(x).count), "each output row needs one readout");
    truestep::read_out(machine_, head, softcap, at(x), slots_of(x), step.readouts);
  });
}

void Plan::output(View x) {
  append({}, [=, this](const Step& step) {
    const Rows from = at(x);
    require(step.hidden.count == from.count && step.hidden.width == from.width, "the output does not fit");
    for (int row = 0; row < from.count; ++row) std::copy_n(from[row], from.width, step.hidden[row]);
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
    ops_[op].run(step);
    if (step.first_bad_op) find_anomalies(op);
  }
}

}  // namespace truestep
