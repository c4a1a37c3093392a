#include <algorithm>
#include <cfloat>
#include <stdexcept>

#include "ops.h"
#include "sampling.h"
#include "scalar_math.h"

namespace truestep {
namespace {

// Logits exist for this many rows at a time: enough to hide reading the head behind the arithmetic.
constexpr int kLogitRows = 72;

void check(const Readouts& readouts, int vocabulary) {
  bool valid = readouts.results.top_width <= vocabulary;
  for (const Readout& row : readouts.rows) {
    valid &= row.target < vocabulary && row.top_logprobs <= readouts.results.top_width;
    valid &= 0 <= row.adjustments_begin && row.adjustments_begin <= row.adjustments_end &&
             size_t(row.adjustments_end) <= readouts.adjustments.size();
  }
  for (const Adjustment& change : readouts.adjustments)
    valid &= 0 <= change.token && change.token < vocabulary;
  for (int id : std::span(readouts.candidates, readouts.rows.size() * readouts.candidate_width)) {
    valid &= 0 <= id && id < vocabulary;
  }
  if (!valid) throw std::out_of_range("a readout is outside the vocabulary");

  int previous = -1;
  for (int row : readouts.masked) {
    valid &= previous < row && size_t(row) < readouts.rows.size();
    valid &= readouts.mask_words >= ceil_div(vocabulary, 32);
    previous = row;
  }
  if (!valid) throw std::out_of_range("a mask has no readout, or does not cover the vocabulary");
}

const uint32_t* mask_of(const Readouts& readouts, int row) {
  const auto found = std::ranges::lower_bound(readouts.masked, row);
  if (found == readouts.masked.end() || *found != row) return nullptr;
  return readouts.masks + (found - readouts.masked.begin()) * readouts.mask_words;
}

void read_row(const RowWorker& worker, std::span<float> logits, float softcap, const Readouts& readouts,
              size_t row) {
  const Kernels& kernels = worker.kernels;
  const Readout& readout = readouts.rows[row];
  const Results& out = readouts.results;
  const int count = logits.size();
  const std::vector<float> peaks = worker.over_slices(count, [&](int first, int size) {
    if (!kernels.all_finite(&logits[first], size)) return INFINITY;
    if (softcap) kernels.soft_cap(&logits[first], size, softcap);
    return kernels.maximum(&logits[first], size);
  });
  const float peak = std::ranges::max(peaks);
  out.finite[row] = peak < INFINITY;
  if (!out.finite[row]) return;

  const auto adjustments = readouts.adjustments.subspan(readout.adjustments_begin,
                                                        readout.adjustments_end - readout.adjustments_begin);
  const int token = readout.target < 0
                        ? sample(worker, logits, peak, readout, adjustments, mask_of(readouts, row))
                        : readout.target;
  out.finite[row] = token >= 0;  // else no token was left to draw
  if (!out.finite[row]) return;

  const float scale = 1 / readout.score_temperature;
  const Moments moments = kernels.exponentiate(logits.data(), count, peak, scale, worker.values);
  const float log_mass = exact::log(moments.mass);
  const auto logprob = [&](int id) { return std::max((logits[id] - peak) * scale - log_mass, -FLT_MAX); };
  out.token_ids[row] = token;
  out.token_logprobs[row] = logprob(token);
  out.ranks[row] = 1 + kernels.count_above(logits.data(), count, logits[token]);
  out.entropy[row] = log_mass - moments.weighted / moments.mass;
  if (readout.top_logprobs > 0) top_tokens(kernels, logits, readout.top_logprobs, worker.tokens);
  for (int i = 0; i < readout.top_logprobs; ++i) {
    out.top_ids[row * out.top_width + i] = worker.tokens[i].id;
    out.top_logprobs[row * out.top_width + i] = logprob(worker.tokens[i].id);
  }
  for (size_t i = row * readouts.candidate_width; i < (row + 1) * readouts.candidate_width; ++i) {
    out.candidate_logprobs[i] = logprob(readouts.candidates[i]);
  }
}

}  // namespace

void read_out(Machine& machine, const Linear& head, float softcap, Rows hidden, const int32_t* slots,
              const Readouts& readouts) {
  const int vocabulary = head.parts.at(0).outputs;
  check(readouts, vocabulary);
  const size_t stride = round_up(vocabulary, kLanes);
  const Tiling tiling{hidden.count, ceil_div(hidden.count, kLogitRows)};
  for (int tile = 0; tile < tiling.tiles; ++tile) {
    const int first = tiling.first_row(tile), rows = tiling.height(tile);
    const Rows logits = machine.logits.rows(rows, vocabulary);
    linear(machine, {head, hidden.slice(first, rows), slots + first, {}, logits});
    float* scratch = machine.task_memory.get(3 * stride * machine.pool.threads());
    // A lone row has its vocabulary split among the threads instead.
    machine.pool.run(rows, [&](int row, int thread) {
      float* mine = scratch + 3 * stride * thread;
      const RowWorker worker{machine.kernels, rows == 1 ? &machine.pool : nullptr, mine,
                             reinterpret_cast<Token*>(mine + stride)};
      read_row(worker, {logits[row], size_t(vocabulary)}, softcap, readouts, first + row);
    });
  }
}

}  // namespace truestep
