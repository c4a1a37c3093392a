// Runs every kernel on seeded, awkward inputs, on each instruction set that this CPU has, and prints a hash
// of the results for each. It needs no Python, so it runs under sanitizers and under emulation.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>

#include "isa.h"
#include "ops.h"

using namespace truestep;

namespace {

// Heap buffers of exactly the promised sizes, so that AddressSanitizer sees any overrun.
struct Block {
  Block(int rows, int width) : values(size_t(rows) * width), view{values.data(), width, rows, width} {}
  std::vector<float> values;
  Rows view;
};

// Of a block, for one output. Bytes [first_code, last_code) may hold anything.
struct Layout {
  int inputs, bytes, first_code, last_code;
};

const std::map<std::string, Layout> kBlockLayouts = {
    {"Q8_0", {32, 34, 2, 34}},      {"Q8_0 by 16", {32, 34, 2, 34}}, {"Q4_0", {32, 18, 2, 18}},
    {"Q4_1", {32, 20, 4, 20}},      {"Q5_0", {32, 22, 2, 22}},       {"Q5_1", {32, 24, 4, 24}},
    {"Q2_K", {256, 84, 0, 80}},     {"Q3_K", {256, 110, 0, 108}},    {"Q4_K", {256, 144, 4, 144}},
    {"Q5_K", {256, 176, 4, 176}},   {"Q6_K", {256, 210, 0, 208}},    {"IQ4_NL", {32, 18, 2, 18}},
    {"IQ4_XS", {256, 136, 2, 136}}, {"MXFP4", {32, 17, 1, 17}},      {"NVFP4", {128, 76, 4, 76}},
    {"INT4_ZERO", {32, 19, 2, 19}}};

class Check {
 public:
  Check(const Tier& tier, std::vector<Domain> domains) : machine_(tier, std::move(domains)) {}

  uint64_t run() {
    for (const char* name : {"float32", "float16", "bfloat16", "fp8"}) {
      for (int rows = 1; rows <= 26; ++rows) check_linear(name, rows, 150);
      check_linear(name, 70, 700);
    }
    for (const WeightFormat* format = machine_.quantized; format->name; ++format) {
      for (int rows : {1, 2, 3, 4, 7, 8, 50}) check_linear(format->name, rows, 150);
    }
    for (CacheType type : {CacheType::kFloat32, CacheType::kFloat16, CacheType::kInt8}) {
      for (int rows : {1, 2, 5, 13}) check_attention(type, rows);
    }
    for (int width : {2, 14, 16, 38, 100}) check_rowwise(width);
    for (int rows : {1, 3, 20}) check_experts(rows), check_delta_net(rows);
    check_readout();
    return hash_;
  }

  // Only some tiers have these products, so they stay out of the hash that all share.
  uint64_t run_rounded() {
    for (int rows = 1; rows <= 26; ++rows) check_linear(machine_.rounded->name, rows, 150);
    check_linear(machine_.rounded->name, 70, 700);
    return hash_;
  }

 private:
  int below(int limit) { return random_() % limit; }
  float real() { return (below(1 << 20) - (1 << 19)) * 0x1p-18f; }

  Block reals(int rows, int width) {
    Block block(rows, width);
    for (float& value : block.values) value = real();
    return block;
  }

  void absorb(const void* data, size_t bytes) {
    for (size_t i = 0; i < bytes; ++i) hash_ = (hash_ ^ static_cast<const uint8_t*>(data)[i]) * 0x100000001b3;
  }

  void absorb(Rows rows) {
    for (int row = 0; row < rows.count; ++row) {
      // Equal NaNs would prove nothing.
      for (int i = 0; i < rows.width; ++i) {
        if (!std::isfinite(rows[row][i])) std::abort();
      }
      absorb(rows[row], rows.width * sizeof(float));
    }
  }

  // Every byte is from 0x20 to 0x3f, or that with its top bit set, so any field is a small finite float.
  void fill_finite(std::span<std::byte> bytes) {
    for (std::byte& byte : bytes) byte = std::byte((random_() & 0x9f) | 0x20);
  }

  Matrix matrix(std::string name, int outputs, int inputs, bool saturating) {
    Matrix weight{nullptr, machine_.format(name), outputs, inputs, 0, kLanes, 0};
    Layout layout{kLanes, name == "float32" ? 64 : 32, 0, 0};
    if (name == "bfloat16 by bfloat16") layout = {2 * kLanes, 64, 0, 0};
    if (name.starts_with("int")) {
      const int group = weight.format->group_inputs == 16 ? 16 : 32 * (1 + below(3));
      weight.half_scales = below(2);
      const int codes_at = (weight.half_scales ? 2 : 4) + (name.ends_with("offsets") ? 4 : 0);
      const int bytes = codes_at + group / (name.starts_with("int4") ? 2 : 1);
      layout = {group, bytes, codes_at, bytes};
      std::vector<int32_t>& order = orders_.emplace_back(inputs);
      std::iota(order.rbegin(), order.rend(), 0);
      if (below(2)) weight.order = order.data();
      if (below(2)) weight.input_scales = scales_.emplace_back(reals(1, inputs)).view.data;
    } else if (name == "fp8") {
      const int group = 32 * (1 + below(4));
      layout = {group, 4 + group, 4, 4 + group};
    } else if (kBlockLayouts.contains(name)) {
      layout = kBlockLayouts.at(name);
    }
    weight.block_inputs = layout.inputs, weight.block_bytes = kLanes * layout.bytes;
    weight.panel_bytes = size_t(ceil_div(inputs, layout.inputs)) * weight.block_bytes;
    std::vector<std::byte>& panels = panels_.emplace_back(weight.panels() * weight.panel_bytes);
    fill_finite(panels);
    const int extremes[] = {0, 0x7f, 0x80, 0xff};
    for (size_t i = 0; i < panels.size(); ++i) {
      const int at = i % weight.block_bytes / kLanes;
      if (at < layout.first_code || at >= layout.last_code) continue;
      panels[i] = std::byte(saturating ? extremes[i % kProductOutputs / 4 % 4] : below(256));
    }
    if (name == "MXFP4") {
      for (size_t i = 0; i < panels.size(); i += weight.block_bytes)
        std::fill_n(&panels[i], kLanes, std::byte(120 + below(9)));
    }
    if (name == "bfloat16 by bfloat16") {
      for (size_t i = 1; i < panels.size(); i += 2) panels[i] |= std::byte{0x10};  // none below 2^-50
    }
    weight.data = panels.data();
    return weight;
  }

  void check_linear(const std::string& name, int rows, int most_inputs) {
    const int outputs = 1 + below(rows > 26 ? 40 : 150);
    const int inputs = kBlockLayouts.contains(name) ? 256 : 1 + below(most_inputs);
    const bool saturating = rows % 4 == 0;
    const Matrix weight = matrix(name, outputs, inputs, saturating);
    Block x = reals(rows, inputs), add = reals(rows, outputs), out(rows, outputs);
    if (saturating) std::fill(x.values.begin(), x.values.end(), rows % 8 ? 3.0f : -3.0f);
    const Block bias = reals(1, outputs), norm = reals(1, inputs);
    const Adapters none;
    const Linear layer{{weight}, bias.view.data, &none};
    if (outputs % 2 == 0) {
      const Block gated(rows, outputs / 2);
      linear(machine_,
             {layer, x.view, nullptr, {}, gated.view, {norm.view.data, 1e-5f}, Activation::kSilu, true});
      absorb(gated.view);
    }
    linear(machine_, {layer, x.view, nullptr, add.view, out.view});
    absorb(out.view);
    const int32_t token = below(outputs);
    Step step{};
    step.tokens = {&token, 1};
    embed(machine_, step, weight, x.view.slice(0, 1));
    absorb(x.view);
  }

  void check_attention(CacheType type, int rows) {
    const int dim = 8 * (1 + below(10)), kv_heads = 2, heads = kv_heads * (1 + below(4)), blocks = 20;
    const size_t block_bytes = kv_heads * page_bytes(type, dim);
    std::vector<std::byte> pages(blocks * block_bytes, std::byte{0xff});  // stale NaNs
    std::vector<int32_t> table(blocks);
    std::iota(table.rbegin(), table.rend(), 0);
    const AttentionShape shape{heads, kv_heads, dim, 0.3f, rows == 5 ? 40 : 0, true, rows == 2 ? 5.0f : 0};
    for (const Segment segment : {Segment{0, 254, 0, 0}, Segment{0, rows, 254, 0}}) {
      const Block q = reals(segment.rows, heads * dim), out(segment.rows, heads * dim);
      const Block k = reals(segment.rows, kv_heads * dim), v = reals(segment.rows, kv_heads * dim);
      const CacheLayer cache{pages.data(), block_bytes, blocks, 1, type};
      Step step{};
      step.segments = {&segment, 1}, step.blocks = table, step.group_blocks = blocks;
      const Block sinks = reals(1, heads), bias = reals(1, heads * (2 * rows - 1));
      attention(machine_, step, q.view, k.view, v.view, shape, cache,
                {sinks.view.data, size_t(rows == 1 ? heads : 0)}, {}, false, out.view);
      absorb(out.view);
      if (segment.rows != rows) continue;
      attention(machine_, step, q.view, k.view, v.view, {heads, kv_heads, dim, 0.3f, 0, false},
                {nullptr, 0, 0, 0, type}, {}, {bias.view.data, size_t(bias.view.width)}, false, out.view);
      absorb(out.view);
    }
  }

  void check_experts(int rows) {
    constexpr int kWidth = 37, kInner = 32, kCount = 5;
    const Adapters none;
    Experts mixture{{}, {}, Activation::kSilu};
    for (const char* format : {"float32", "float16", "bfloat16", "int8", "int4"}) {
      mixture.gate_up.push_back({{matrix(format, 2 * kInner, kWidth, false)}, nullptr, &none});
      mixture.down.push_back({{matrix(format, kWidth, kInner, false)}, nullptr, &none});
    }
    const Block x = reals(rows, kWidth), logits = reals(rows, kCount), out(rows, kWidth);
    const Block chosen(rows, 2), shares(rows, 2);
    const std::vector<int32_t> slots(rows);
    route(machine_, logits.view, 2, rows == 3, chosen.view, shares.view);
    experts(machine_, {x.view, slots.data()}, chosen.view, shares.view, mixture, x.view, out.view);
    absorb(out.view);
    sigmoid_route(machine_, logits.view, logits.view.data, 2, 1, 1, true, chosen.view, shares.view);
    mixture.clamp_limit = 0.5f, mixture.clamp_slope = 1.7f;
    experts(machine_, {x.view, slots.data()}, chosen.view, shares.view, mixture, x.view, out.view);
    absorb(out.view);
  }

  void check_delta_net(int rows) {
    const DeltaShape shape{2, 4, 1 + below(20), 1 + below(70), 1 + below(4)};
    const Block convolution = reals(shape.taps, shape.channels()), by_head = reals(2, 4);
    std::vector<float> states(2 * shape.state_floats(), NAN);
    const int32_t slot = 1;
    for (const Segment segment : {Segment{0, 2, 0, 0}, Segment{0, rows, 2, 0}}) {
      const Block qkv = reals(segment.rows, shape.channels()), a = reals(segment.rows, 4);
      const Block b = reals(segment.rows, 4), out(segment.rows, 4 * shape.value_dim);
      Step step{};
      step.segments = {&segment, 1}, step.state_slots = {&slot, 1};
      delta_net(machine_, step, qkv.view, a.view, b.view, convolution.view.data, by_head.view[0],
                by_head.view[1], shape, {states.data(), shape.state_floats(), 2}, out.view);
      absorb(out.view);
    }
  }

  void check_rowwise(int width) {
    Block x = reals(3, width);
    const Block weight = reals(2, width), out(3, width), angles(3, width);
    x.values[0] = 200, x.values[1] = -200;
    rms_norm(machine_, x.view, {weight.view.data, size_t(width)}, 1e-5f, out.view);
    absorb(out.view);
    layer_norm(machine_, x.view, weight.view[0], weight.view[1], 1e-5f, out.view);
    absorb(out.view);
    for (Activation function : {Activation::kSilu, Activation::kGeluTanh, Activation::kGelu,
                                Activation::kRelu, Activation::kSigmoid}) {
      activate(machine_, x.view, function, x.view, out.view);
      absorb(out.view);
    }
    const int32_t positions[] = {0, 0, 0, 7, 7, 7, 131071, 0, 0};
    Step step{};
    step.rope_positions = positions;
    rope_angles(machine_, step, reals(1, width / 2).values, std::vector<int>(width / 2), 1, angles.view);
    rope(machine_, x.view, angles.view, width, out.view);
    absorb(out.view);
  }

  void check_readout() {
    constexpr int kRows = 3, kTop = 4;
    const Matrix head = matrix("float16", 301, 9, false);
    const Readout rows[kRows] = {{1, 300, 0.7f, kTop, 0, 0, 1, 0, 0, 0},
                                 {2, -1, 1, kTop, 0, 0, 1, 0, 0, 1},
                                 {3, -1, 1, kTop, 1.5f, 50, 0.9f, 0.001f, 0, 2}};
    const Adjustment adjustments[] = {{5, 1.3f, 2}, {9, 1, -INFINITY}};
    const int32_t candidates[kRows] = {0, 7, 300}, slots[kRows] = {};
    int32_t ints[3][kRows * kTop] = {};
    const Block floats(4, kRows * kTop);
    bool finite[kRows];
    const Adapters none;
    const Rows f = floats.view;
    const int32_t masked[] = {1, 2};
    std::vector<uint32_t> masks(2 * 10);
    for (uint32_t& word : masks) word = random_();
    read_out(machine_, {{head}, nullptr, &none}, 20, reals(kRows, 9).view, slots,
             {rows,
              adjustments,
              candidates,
              1,
              {ints[0], f[0], ints[1], f[1], ints[2], f[2], f[3], finite, kTop},
              masked,
              masks.data(),
              10});
    absorb(ints, sizeof ints);
    absorb(f);
  }

  Machine machine_;
  std::mt19937 random_{1};
  std::deque<std::vector<std::byte>> panels_;
  std::deque<std::vector<int32_t>> orders_;
  std::deque<Block> scales_;
  uint64_t hash_ = 0xcbf29ce484222325;
};

}  // namespace

int main() {
  std::vector<Domain> domains;  // one more for each tier, on two nodes
  const uint64_t rounded = Check(supported_tiers().back(), {{1, 0}}).run_rounded();
  for (const Tier& tier : supported_tiers()) {
    domains.push_back({1 + int(domains.size()) % 2, int(domains.size()) / 2 % 2});
    std::printf("%s %016llx\n", tier.name, static_cast<unsigned long long>(Check(tier, domains).run()));
    if (tier.rounded && Check(tier, domains).run_rounded() != rounded) {
      std::fprintf(stderr, "%s has other bfloat16 products than the portable kernels\n", tier.name);
      return 1;
    }
  }
}
