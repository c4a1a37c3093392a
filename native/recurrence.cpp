// Layers with a state of fixed size. It moves on one token at a time, so prompts and decoding give the same
// bits.
#include <algorithm>
#include <stdexcept>

#include "ops.h"
#include "scalar_math.h"

namespace truestep {
namespace {

double softplus(double x) { return std::max(x, 0.0) + exact::log(1 + exact::exp(-std::abs(x))); }

// One layer's state for each segment of a step, and the rows `x` that its convolution reads.
class SegmentStates {
 public:
  SegmentStates(const Step& step, const DeltaShape& shape, const StateLayer& states, Rows x)
      : segments_(step.segments), slots_(step.state_slots), shape_(shape), states_(states), x_(x) {
    std::vector<uint32_t> sorted(slots_.begin(), slots_.end());
    std::ranges::sort(sorted);
    require(sorted.size() == segments_.size() && std::ranges::adjacent_find(sorted) == sorted.end() &&
                all_below(slots_, states.slots),
            "each segment needs a state slot of its own");
    for (size_t segment = 0; segment < segments_.size(); ++segment) {
      if (segments_[segment].position == 0) std::fill_n(state(segment), shape.state_floats(), 0.0f);
    }
  }

  void convolve(int row, const float* convolution, float* out) const {
    const int segment = std::ranges::upper_bound(segments_, row, {}, &Segment::row) - segments_.begin() - 1;
    const int channels = shape_.channels();
    std::fill_n(out, channels, 0.0f);
    for (int tap = 0; tap < shape_.taps; ++tap) {
      const float* from = input(segment, row - segments_[segment].row - kept() + tap);
      const float* weights = convolution + tap * channels;
      for (int i = 0; i < channels; ++i) out[i] += weights[i] * from[i];
    }
  }

  // Once every row is convolved.
  void keep_latest_inputs(int segment) const {
    const int channels = shape_.channels();
    for (int i = 0; i < kept(); ++i) {
      std::copy_n(input(segment, segments_[segment].rows - kept() + i), channels,
                  state(segment) + i * channels);
    }
  }

  // Carries the heads' matrices through the rows, and keeps the latest inputs. `first` describes the strip
  // at the first column of the first head, with the rows of all segments.
  void recur(Machine& machine, const DeltaStrip& first) const {
    // A state's columns do not affect each other, so each strip of them is a task.
    const int strips = ceil_div(shape_.value_dim, kStrip), each = shape_.value_heads * strips;
    machine.pool.run(segments_.size() * each, [&](int task, int) {
      const int segment = task / each, head = task % each / strips, offset = task % strips * kStrip;
      const int row = segments_[segment].row, rows = segments_[segment].rows, dim = shape_.key_dim;
      if (task % each == 0) keep_latest_inputs(segment);
      const int key = head / (shape_.value_heads / shape_.key_heads) * dim;
      const int column = head * shape_.value_dim + offset;
      machine.kernels.recur(
          {.state = state(segment) + shape_.history_floats() + size_t(task % each) * dim * kStrip,
           .key_dim = dim,
           .columns = std::min(kStrip, shape_.value_dim - offset),
           .inputs = first.inputs.slice(row, rows),
           .query = first.query + key,
           .key = first.key + key,
           .value = first.value + column,
           .decay = first.decay + head,
           .strength = first.strength + head,
           .corrects = first.corrects,
           .out = first.out.slice(row, rows).from(column)});
    });
  }

 private:
  int kept() const { return shape_.taps - 1; }
  float* state(int segment) const { return states_.base + slots_[segment] * states_.slot_floats; }

  // A segment's ith row. Its state holds the rows before the first.
  const float* input(int segment, int i) const {
    return i < 0 ? state(segment) + (kept() + i) * shape_.channels() : x_[segments_[segment].row + i];
  }

  const std::span<const Segment> segments_;
  const std::span<const int32_t> slots_;
  const DeltaShape& shape_;
  const StateLayer& states_;
  const Rows x_;
};

}  // namespace

void causal_conv(Machine& machine, const Step& step, Rows x, const float* convolution,
                 const DeltaShape& shape, const StateLayer& layer, Rows out) {
  const SegmentStates states(step, shape, layer, x);
  for_rows(machine, out, [&](int row) { states.convolve(row, convolution, out[row]); });
  machine.pool.run(step.segments.size(), [&](int segment, int) { states.keep_latest_inputs(segment); });
}

void delta_net(Machine& machine, const Step& step, Rows qkv, Rows a, Rows b, const float* convolution,
               const float* log_rate, const float* step_bias, const DeltaShape& shape,
               const StateLayer& layer, Rows out) {
  const SegmentStates states(step, shape, layer, qkv);
  const Kernels& kernels = machine.kernels;
  const int channels = shape.channels(), heads = shape.value_heads;
  const int dim = shape.key_dim, keys_at = shape.key_heads * dim;

  // Each row's q, k and v, then its heads' decays, then their strengths.
  const Rows mixed = machine.delta_rows.rows(qkv.count, channels + 2 * heads);
  // With these weights, an RMS norm gives keys of length 1, and queries of length 1 / sqrt(dim).
  const std::vector<float> key_weight(dim, 1 / std::sqrt(float(dim))), query_weight(dim, 1.0f / dim);
  for_rows(machine, mixed, [&](int row) {
    float* const to = mixed[row];
    states.convolve(row, convolution, to);
    kernels.activate(Activation::kSilu, to, nullptr, channels, to);
    for (int i = 0; i < 2 * keys_at; i += dim) {
      kernels.rms_norm(to + i, (i < keys_at ? query_weight : key_weight).data(), dim, 1e-6f / dim, to + i);
    }
    for (int head = 0; head < heads; ++head) {
      const double time_step = softplus(double(a[row][head]) + step_bias[head]);
      to[channels + head] = exact::exp(-exact::exp(log_rate[head]) * time_step);
    }
    kernels.activate(Activation::kSigmoid, b[row], nullptr, heads, to + channels + heads);
  });
  states.recur(machine,
               {nullptr, 0, 0, mixed, 0, keys_at, 2 * keys_at, channels, channels + heads, true, out});
}

void mamba(Machine& machine, const Step& step, Rows vkq, Rows steps, const float* convolution,
           const float* bias, const float* log_rate, const float* step_bias, const float* skip,
           const DeltaShape& shape, const StateLayer& layer, Rows out) {
  const SegmentStates states(step, shape, layer, vkq);
  const int channels = shape.channels(), heads = shape.value_heads;
  const int keys_at = heads * shape.value_dim, queries_at = keys_at + shape.key_heads * shape.key_dim;

  // Each row's v, k and q, then its heads' decays, then their time steps.
  const Rows mixed = machine.delta_rows.rows(vkq.count, channels + 2 * heads);
  for_rows(machine, mixed, [&](int row) {
    float* const to = mixed[row];
    states.convolve(row, convolution, to);
    machine.kernels.add(to, bias, nullptr, channels, to);
    machine.kernels.activate(Activation::kSilu, to, nullptr, channels, to);
    for (int head = 0; head < heads; ++head) {
      const double time_step = softplus(double(steps[row][head]) + step_bias[head]);
      to[channels + head] = exact::exp(-exact::exp(log_rate[head]) * time_step);
      to[channels + heads + head] = time_step;
    }
  });
  states.recur(machine,
               {nullptr, 0, 0, mixed, queries_at, keys_at, 0, channels, channels + heads, false, out});
  for_rows(machine, out, [&](int row) {
    for (int head = 0; head < heads; ++head) {
      for (int i = head * shape.value_dim; i < (head + 1) * shape.value_dim; ++i) {
        out[row][i] += skip[head] * mixed[row][i];
      }
    }
  });
}

}  // namespace truestep
