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

// Every token draws an exponential time with its weight as the rate, and the first to finish wins.
int race(std::span<const float> weights, float floor, uint64_t key) {
  int winner = 0;
  double best = 0;
  for (int id = 0; id < int(weights.size()); ++id) {
    if (weights[id] < floor) continue;
    const double chance = uniform(key, id);
    if (weights[id] < best * chance) continue;  // the time is never less than `chance`, so skip the log
    const double speed = weights[id] / exact::exponential_quantile(chance);
    if (speed > best) best = speed, winner = id;
  }
  return winner;
}

}  // namespace

void top_tokens(std::span<const float> values, int k, Token* best) {
  for (int id = 0; id < k; ++id) best[id] = {values[id], id};
  std::make_heap(best, best + k, better);  // the worst is in front
  for (int id = k; id < int(values.size()); ++id) {
    if (values[id] <= best[0].value) continue;
    std::pop_heap(best, best + k, better);
    best[k - 1] = {values[id], id};
    std::push_heap(best, best + k, better);
  }
  std::sort_heap(best, best + k, better);
}

int sample(const Kernels& kernels, std::span<const float> logits, const Readout& readout,
           std::span<const Adjustment> adjustments, const uint32_t* mask, RowScratch scratch) {
  const std::span<const float> own = logits;
  const int count = logits.size();
  if (!adjustments.empty()) {
    std::ranges::copy(logits, scratch.values);
    for (const Adjustment& change : adjustments) {
      scratch.values[change.token] = adjusted(logits[change.token], change);
    }
    logits = {scratch.values, logits.size()};
  }
  if (mask) {
    kernels.mask(logits.data(), mask, count, scratch.values);
    logits = {scratch.values, logits.size()};
  }
  const float peak = kernels.maximum(logits.data(), count);
  if (peak == -INFINITY)
    return mask && !adjustments.empty() ? sample(kernels, own, readout, {}, mask, scratch) : -1;
  if (readout.temperature == 0) return std::ranges::find(logits, peak) - logits.begin();

  if (readout.top_k > 0 && readout.top_k < count) {
    // By logit: at a high enough temperature, all weights round to 1.
    top_tokens(logits, readout.top_k, scratch.tokens);
    const float least = scratch.tokens[readout.top_k - 1].value;
    std::ranges::transform(logits, scratch.values,
                           [=](float logit) { return logit < least ? -INFINITY : logit; });
    logits = {scratch.values, logits.size()};
  }
  kernels.exponentiate(logits.data(), count, peak, 1 / readout.temperature, scratch.values);
  const std::span<const float> weights(scratch.values, count);
  float floor = std::max(readout.min_p, FLT_MIN);  // the other filters keep the weights above some floor
  if (readout.top_p < 1) floor = nucleus_floor(weights, floor, readout.top_p, scratch.tokens);
  return race(weights, floor, readout.key);
}

}  // namespace truestep
