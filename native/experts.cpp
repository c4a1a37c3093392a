// A mixture of experts. Rows are sorted by expert, so that a chosen expert's weights are read once.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops.h"
#include "sampling.h"

namespace truestep {
namespace {

// Each row's experts in order of index, which is the order of their sum. A choice's value is its share.
std::vector<Token> sorted_choices(Rows chosen, Rows shares, int experts) {
  std::vector<Token> choices(chosen.count * chosen.width);
  for (int row = 0; row < chosen.count; ++row) {
    const std::span<Token> own(&choices[row * chosen.width], chosen.width);
    for (int i = 0; i < chosen.width; ++i) {
      require(chosen[row][i] >= 0 && chosen[row][i] < experts, "no such expert");
      own[i].id = chosen[row][i];
      own[i].value = shares[row][i];
    }
    std::ranges::sort(own, {}, &Token::id);
  }
  return choices;
}

// Rules out the experts of all but the best groups. A group is as good as the sum of its two best scores.
void keep_best_groups(const Kernels& kernels, std::span<float> scores, int groups, int kept) {
  const size_t size = scores.size() / groups;
  std::vector<float> merits(groups);
  for (int group = 0; group < groups; ++group) {
    Token best[2];
    top_tokens(kernels, scores.subspan(group * size, size), 2, best);
    merits[group] = best[0].value + best[1].value;
  }
  std::vector<Token> ranked(groups);
  top_tokens(kernels, merits, groups, ranked.data());
  for (int rank = kept; rank < groups; ++rank) std::fill_n(&scores[ranked[rank].id * size], size, -INFINITY);
}

// For the experts whose activation cannot be part of the product.
void activate_hidden(Machine& machine, const Experts& experts, Rows hidden, Rows out) {
  const float limit = experts.clamp_limit, slope = experts.clamp_slope;
  for_rows(machine, out, [&](int row) {
    float *gate = hidden[row], *up = gate + hidden.width - out.width;
    for (int i = 0; limit && i < out.width; ++i) {
      gate[i] = std::min(gate[i], limit) * slope;
      up[i] = (std::clamp(up[i], -limit, limit) + 1) / slope;
    }
    machine.kernels.activate(experts.activation, gate, up, out.width, out[row]);
  });
}

}  // namespace

void route(Machine& machine, Rows logits, int top_k, bool renormalize, Rows chosen, Rows shares) {
  const Kernels& kernels = machine.kernels;
  std::vector<Token> choices(logits.count * top_k);
  float* scratch = machine.task_memory.get(size_t(logits.count) * logits.width);
  for_rows(machine, logits, [&](int row) {
    const std::span<Token> best(&choices[row * top_k], top_k);
    top_tokens(kernels, {logits[row], size_t(logits.width)}, top_k, best.data());
    float* weights = scratch + size_t(row) * logits.width;
    float total = kernels.exponentiate(logits[row], logits.width, best[0].value, 1, weights).mass;
    if (renormalize) {
      total = 0;
      for (const Token& choice : best) total += weights[choice.id];
    }
    if (!kernels.all_finite(logits[row], logits.width)) total = NAN;  // or choosing would hide it
    for (int i = 0; i < top_k; ++i) {
      chosen[row][i] = best[i].id;
      shares[row][i] = weights[best[i].id] / total;
    }
  });
}

void sigmoid_route(Machine& machine, Rows logits, const float* bias, int top_k, int groups, int top_groups,
                   bool renormalize, Rows chosen, Rows shares) {
  const Kernels& kernels = machine.kernels;
  const size_t count = logits.width;
  std::vector<Token> choices(logits.count * top_k);
  float* scratch = machine.task_memory.get(2 * count * logits.count);
  for_rows(machine, logits, [&](int row) {
    float *weights = scratch + 2 * count * row, *scores = weights + count;
    kernels.activate(Activation::kSigmoid, logits[row], nullptr, count, weights);
    kernels.add(weights, bias, nullptr, count, scores);
    if (!kernels.all_finite(logits[row], count) || !kernels.all_finite(scores, count)) {
      std::iota(chosen[row], chosen[row] + top_k, 0.0f);
      std::fill_n(shares[row], top_k, NAN);  // or choosing would hide it
      return;
    }
    if (top_groups < groups) keep_best_groups(kernels, {scores, count}, groups, top_groups);
    const std::span<Token> best(&choices[row * top_k], top_k);
    top_tokens(kernels, {scores, count}, top_k, best.data());
    float total = 0;
    for (const Token& choice : best) total += weights[choice.id];
    for (int i = 0; i < top_k; ++i) {
      chosen[row][i] = best[i].id;
      shares[row][i] = weights[best[i].id] / (renormalize ? total + 1e-20f : 1);
    }
  });
}

void gather(Machine&, std::span<const float> values, Rows indices, Rows out) {
  for (int row = 0; row < out.count; ++row) {
    for (int i = 0; i < out.width; ++i) {
      require(indices[row][i] >= 0 && indices[row][i] < values.size(), "an index is outside its vector");
      out[row][i] = values[size_t(indices[row][i])];
    }
  }
}

void linear_by_head(Machine& machine, AdaptedRows x, const std::vector<Linear>& layers, Rows out) {
  const int heads = layers.size();
  const auto columns = [heads](Rows rows, int head) {
    const int width = rows.width / heads;
    return Rows{rows.data + head * width, rows.stride, rows.count, width};
  };
  std::vector<LinearCall> calls;
  for (int head = 0; head < heads && x.count; ++head) {
    calls.push_back({layers[head], columns(x, head), x.adapter_slots, {}, columns(out, head)});
  }
  linear(machine, calls);
}

void experts(Machine& machine, AdaptedRows x, Rows chosen, Rows shares, const Experts& experts, Rows add,
             Rows out) {
  const int expert_count = experts.down.size();
  const std::vector<Token> choices = sorted_choices(chosen, shares, expert_count);
  const int count = choices.size(), top_k = chosen.width, inner = experts.down[0].parts[0].inputs;

  // A counting sort: an expert's rows begin at its entry of `starts`, and a choice's row is its place.
  std::vector<int> starts(expert_count + 1), places(count);
  for (const Token& choice : choices) ++starts[choice.id];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int i = count - 1; i >= 0; --i) places[i] = --starts[choices[i].id];

  const auto read_ahead = [&](const std::vector<Linear>& layers, bool gated) {
    std::vector<std::span<const std::byte>> weights;
    for (int expert = 0; x.count <= kMemoryBoundRows && expert < expert_count; ++expert) {
      if (starts[expert + 1] > starts[expert]) weights.push_back(layers[expert].leading(gated));
    }
    machine.pool.read_ahead(weights);
  };
  read_ahead(experts.gate_up, experts.gates_in_product());

  const Rows sorted = machine.expert_rows.rows(count, x.width),
             gates = machine.expert_inner.rows(count, inner);
  std::vector<int32_t> sorted_slots(count);
  for_rows(machine, sorted, [&](int i) {
    std::copy_n(x[i / top_k], x.width, sorted[places[i]]);
    sorted_slots[places[i]] = x.adapter_slots[i / top_k];
  });

  const auto apply = [&](const std::vector<Linear>& layers, Rows from, Rows to, Activation gate) {
    std::vector<LinearCall> calls;
    for (int expert = 0; expert < expert_count; ++expert) {
      const int first = starts[expert], rows = starts[expert + 1] - first;
      if (rows == 0) continue;
      calls.push_back({layers[expert],
                       from.slice(first, rows),
                       &sorted_slots[first],
                       {},
                       to.slice(first, rows),
                       {},
                       gate,
                       gate != Activation::kNone});
    }
    linear(machine, calls);
  };
  if (experts.gates_in_product()) {
    apply(experts.gate_up, sorted, gates, experts.activation);
  } else {
    const Rows hidden = machine.expert_hidden.rows(count, experts.gate_up[0].outputs());
    apply(experts.gate_up, sorted, hidden, Activation::kNone);
    activate_hidden(machine, experts, hidden, gates);
  }
  read_ahead(experts.down, false);
  apply(experts.down, gates, sorted, Activation::kNone);

  for_rows(machine, out, [&](int row) {
    float* sums = out[row];
    std::fill_n(sums, out.width, 0.0f);
    for (int i = row * top_k; i < (row + 1) * top_k; ++i) {
      std::transform(sums, sums + out.width, sorted[places[i]], sums,
                     [weight = choices[i].value](float sum, float y) { return sum + weight * y; });
    }
    if (add.data) std::transform(sums, sums + out.width, add[row], sums, std::plus{});
  });
}

}  // namespace truestep
