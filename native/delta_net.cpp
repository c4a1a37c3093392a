// A gated delta net. The state moves on one token at a time, so prompts and decoding give the same bits.
#include <algorithm>
#include <stdexcept>

#include "ops.h"
#include "scalar_math.h"

namespace truestep {
namespace {

void check(const StateLayer& states, size_t segments, std::span<const int32_t> slots) {
  std::vector<uint32_t> sorted(slots.begin(), slots.end());
  std::ranges::sort(sorted);
  if (sorted.size() != segments || std::ranges::adjacent_find(sorted) != sorted.end() ||
      (segments && sorted.back() >= uint32_t(states.slots))) {
    throw std::out_of_range("each segment needs a state slot of its own");
  }
}

double softplus(double x) { return std::max(x, 0.0) + exact::log(1 + exact::exp(-std::abs(x))); }

}  // namespace

void delta_net(Machine& machine, const Step& step, Rows qkv, Rows a, Rows b, const float* convolution,
               const float* log_rate, const float* step_bias, const DeltaShape& shape,
               const StateLayer& states, Rows out) {
  const std::span<const Segment> segments = step.segments;
  const std::span<const int32_t> slots = step.state_slots;
  check(states, segments.size(), slots);
  const Kernels& kernels = machine.kernels;
  const int channels = shape.channels(), kept = shape.taps - 1, heads = shape.value_heads;
  const int dim = shape.key_dim, keys_at = shape.key_heads * dim;
  const auto state = [&](int segment) { return states.base + slots[segment] * states.slot_floats; };
  // A segment's ith row of qkv. Its state holds the rows before the first.
  const auto input = [&](int segment, int i) {
    return i < 0 ? state(segment) + (kept + i) * channels : qkv[segments[segment].row + i];
  };

  for (size_t segment = 0; segment < segments.size(); ++segment) {
    if (segments[segment].position == 0) std::fill_n(state(segment), shape.state_floats(), 0.0f);
  }

  // Each row's q, k and v, then its heads' decays, then their strengths.
  const Rows mixed = machine.delta_rows.rows(qkv.count, channels + 2 * heads);
  // With these weights, an RMS norm gives keys of length 1, and queries of length 1 / sqrt(dim).
  const std::vector<float> key_weight(dim, 1 / std::sqrt(float(dim))), query_weight(dim, 1.0f / dim);
  for_rows(machine, mixed, [&](int row) {
    const int segment = std::ranges::upper_bound(segments, row, {}, &Segment::row) - segments.begin() - 1;
    float* const to = mixed[row];
    std::fill_n(to, channels, 0.0f);
    for (int tap = 0; tap < shape.taps; ++tap) {
      const float* from = input(segment, row - segments[segment].row - kept + tap);
      const float* weights = convolution + tap * channels;
      for (int i = 0; i < channels; ++i) to[i] += weights[i] * from[i];
    }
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

  // A state's columns do not affect each other, so each strip of them is a task.
  const int strips = ceil_div(shape.value_dim, kStrip), each = heads * strips;
  machine.pool.run(segments.size() * each, [&](int task, int) {
    const int segment = task / each, head = task % each / strips, first = task % strips * kStrip;
    const int row = segments[segment].row, rows = segments[segment].rows;
    for (int i = 0; task % each == 0 && i < kept; ++i) {
      std::copy_n(input(segment, rows - kept + i), channels, state(segment) + i * channels);
    }
    const int query = head / (heads / shape.key_heads) * dim, column = head * shape.value_dim + first;
    kernels.recur({.state = state(segment) + shape.history_floats() + size_t(task % each) * dim * kStrip,
                   .key_dim = dim,
                   .columns = std::min(kStrip, shape.value_dim - first),
                   .inputs = mixed.slice(row, rows),
                   .query = query,
                   .key = keys_at + query,
                   .value = 2 * keys_at + column,
                   .decay = channels + head,
                   .strength = channels + heads + head,
                   .out = out.slice(row, rows).from(column)});
  });
}

}  // namespace truestep
