// A mixture of experts. Rows are sorted by expert, so that a chosen expert's weights are read once.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops.h"
#include "sampling.h"

namespace truestep {
namespace {

// Each row's chosen experts, in order of index, each with its weight as the value.
std::vector<Token> choose(Machine& machine, const Experts& experts, Rows logits) {
  const Kernels& kernels = machine.kernels;
  std::vector<Token> choices(logits.count * experts.top_k);
  float* scratch = machine.task_memory.get(size_t(logits.count) * logits.width);
  for_rows(machine, logits, [&](int row) {
    const std::span<Token> chosen(&choices[row * experts.top_k], experts.top_k);
    top_tokens(kernels, {logits[row], size_t(logits.width)}, experts.top_k, chosen.data());
    float* weights = scratch + size_t(row) * logits.width;
    float total = kernels.exponentiate(logits[row], logits.width, chosen[0].value, 1, weights).mass;
    if (experts.renormalize) {
      total = 0;
      for (const Token& choice : chosen) total += weights[choice.id];
    }
    if (!kernels.all_finite(logits[row], logits.width)) total = NAN;  // or choosing would hide it
    for (Token& choice : chosen) choice.value = weights[choice.id] / total;
    std::ranges::sort(chosen, {}, &Token::id);
  });
  return choices;
}

}  // namespace

void experts(Machine& machine, const Experts& experts, Rows x, Rows logits, const int32_t* slots, Rows add,
             Rows out) {
  const std::vector<Token> choices = choose(machine, experts, logits);
  const int count = choices.size(), top_k = experts.top_k, inner = experts.down[0].parts[0].inputs;

  // A counting sort: an expert's rows begin at its entry of `starts`, and a choice's row is its place.
  std::vector<int> starts(logits.width + 1), places(count);
  for (const Token& choice : choices) ++starts[choice.id];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int i = count - 1; i >= 0; --i) places[i] = --starts[choices[i].id];

  const auto read_ahead = [&](const std::vector<Linear>& layers, bool gated) {
    std::vector<std::span<const std::byte>> chosen;
    for (int expert = 0; x.count <= kMemoryBoundRows && expert < logits.width; ++expert) {
      if (starts[expert + 1] > starts[expert]) chosen.push_back(layers[expert].leading(gated));
    }
    machine.pool.read_ahead(chosen);
  };
  read_ahead(experts.gate_up, true);

  const Rows sorted = machine.expert_rows.rows(count, x.width),
             gates = machine.expert_inner.rows(count, inner);
  std::vector<int32_t> sorted_slots(count);
  for_rows(machine, sorted, [&](int i) {
    std::copy_n(x[i / top_k], x.width, sorted[places[i]]);
    sorted_slots[places[i]] = slots[i / top_k];
  });

  const auto apply = [&](const std::vector<Linear>& layers, Rows from, Rows to, Activation gate) {
    std::vector<LinearCall> calls;
    for (int expert = 0; expert < logits.width; ++expert) {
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
  apply(experts.gate_up, sorted, gates, experts.activation);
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
