#include "sampling.h"

#include <algorithm>
#include <cfloat>

#include "scalar_math.h"

namespace truestep {
namespace {

constexpr auto better = [](Token a, Token b) { return a.value != b.value ? a.value > b.value : a.id < b.id; };

float adjusted(float logit, const Adjustment& change) {
  if (change.offset < -FLT_MAX) return change.offset;
  const float penalised = logit > 0 ? logit / change.penalty : logit * change.penalty;
  return std::clamp(penalised + change.offset, -FLT_MAX, FLT_MAX);
}

// Uniform in (0, 1), from the key and the token alone: SplitMix64, read at the token's place.
double uniform(uint64_t key, int token) {
  uint64_t z = key + (token + uint64_t{1}) * 0x9E3779B97F4A7C15;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return (static_cast<int64_t>((z ^ z >> 31) >> 11) + 0.5) * 0x1p-53;
}

// The least weight that top-p keeps, among weights of at least `floor`.
float nucleus_floor(std::span<const float> weights, float floor, float top_p, Token* tokens) {
  double total = 0;
  for (float weight : weights) total += weight >= floor ? weight : 0;
  // Weights below this hold less than 1 - top_p of the mass together, so they need no sorting.
  const float least = std::max<float>(floor, (1 - top_p) * total / weights.size());
  Token* end = tokens;
  for (int id = 0; id < int(weights.size()); ++id) {
    if (weights[id] >= least) *end++ = {weights[id], id};
  }
  std::sort(tokens, end, better);
  double mass = 0;
  for (const Token* token = tokens; token != end; ++token) {
    if ((mass += token->value) >= top_p * total) return token->value;
  }
  return least;
}

struct Runner {
  double speed = 0;
  int id = 0;
};

// Every token draws an exponential time with its weight as the rate, and the first to finish wins.
Runner race(const Kernels& kernels, const float* weights, int first, int last, float floor, uint64_t key) {
  const float too_light = std::nextafter(floor, 0.0f);
  Runner best;
  for (int id = first; id < last; ++id) {
    if (weights[id] < floor && (id = kernels.find_above(weights, id, last, too_light)) == last) break;
    const double chance = uniform(key, id);
    if (weights[id] < best.speed * chance) continue;  // the time is never less than `chance`, so skip the log
    const double speed = weights[id] / exact::exponential_quantile(chance);
    if (speed > best.speed) best = {speed, id};
  }
  return best;
}

}  // namespace

void top_tokens(const Kernels& kernels, std::span<const float> values, int k, Token* best) {
  const int count = values.size();
  for (int id = 0; id < k; ++id) best[id] = {values[id], id};
  std::make_heap(best, best + k, better);  // the worst is in front
  for (int id = k; (id = kernels.find_above(values.data(), id, count, best[0].value)) < count; ++id) {
    std::pop_heap(best, best + k, better);
    best[k - 1] = {values[id], id};
    std::push_heap(best, best + k, better);
  }
  std::sort_heap(best, best + k, better);
}

int sample(const RowWorker& worker, std::span<const float> logits, float peak, const Readout& readout,
           std::span<const Adjustment> adjustments, const uint32_t* mask) {
  const Kernels& kernels = worker.kernels;
  const int count = logits.size();
  float* const values = worker.values;
  if (mask || !adjustments.empty()) {
    std::ranges::copy(logits, values);
    for (const Adjustment& change : adjustments)
      values[change.token] = adjusted(logits[change.token], change);
    if (mask) kernels.mask(values, mask, count, values);
    peak = kernels.maximum(values, count);
    if (peak == -INFINITY)
      return mask && !adjustments.empty() ? sample(worker, logits, peak, readout, {}, mask) : -1;
    logits = {values, logits.size()};
  }
  if (readout.temperature == 0)
    return kernels.find_above(logits.data(), 0, count, std::nextafter(peak, -INFINITY));

  float least = -INFINITY;  // top-k goes by logit: at a high enough temperature, all weights round to 1
  if (readout.top_k > 0 && readout.top_k < count) {
    top_tokens(kernels, logits, readout.top_k, worker.tokens);
    least = worker.tokens[readout.top_k - 1].value;
  }
  float floor = std::max(readout.min_p, FLT_MIN);  // the other filters keep the weights above some floor
  const auto weigh = [&](int first, int size) {
    std::transform(&logits[first], &logits[first] + size, values + first,
                   [=](float logit) { return logit < least ? -INFINITY : logit; });
    return kernels.exponentiate(values + first, size, peak, 1 / readout.temperature, values + first);
  };
  const bool nucleus = readout.top_p < 1;
  if (nucleus) {
    worker.over_slices(count, weigh);
    floor = nucleus_floor({values, size_t(count)}, floor, readout.top_p, worker.tokens);
  }
  const auto winners = worker.over_slices(count, [&](int first, int size) {
    if (!nucleus) weigh(first, size);
    return race(kernels, values, first, first + size, floor, readout.key);
  });
  return std::ranges::max(winners, {}, &Runner::speed).id;
}

}  // namespace truestep
