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
  Block(int rows, int width, int slack = 0) : values(size_t(rows) * (width + slack)) {
    view = {values.data(), width + slack, rows, width};
  }
  std::vector<float> values;
  Rows view;
};

class Check {
 public:
  Check(const Kernels& kernels, int threads) : machine_(kernels, threads) {}

  uint64_t run() {
    for (Format format :
         {Format::kFloat32, Format::kFloat16, Format::kBfloat16, Format::kInt8, Format::kInt4}) {
      for (int rows = 1; rows <= 26; ++rows) check_linear(format, rows);
    }
    for (Format format : {Format::kFloat32, Format::kFloat16}) {
      for (int rows : {1, 2, 5, 13}) check_attention(format, rows);
    }
    for (int width : {2, 14, 16, 38, 100}) check_rowwise(width);
    for (int rows : {1, 3, 20}) check_experts(rows), check_delta_net(rows);
    check_readout();
    return hash_;
  }

 private:
  int below(int limit) { return random_() % limit; }
  float real() { return (below(1 << 20) - (1 << 19)) * 0x1p-18f; }

  Block reals(int rows, int width, int slack = 0) {
    Block block(rows, width, slack);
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

  // Any 16 bits with this one clear are a finite half, a small bfloat16, or half of a small float.
  void fill_finite(std::byte* data, size_t bytes) {
    for (size_t i = 0; i < bytes; i += 2) {
      const uint16_t bits = (random_() & 0x83ff) | 0x3c00;
      std::memcpy(data + i, &bits, 2);
    }
  }

  Matrix matrix(Format format, int outputs, int inputs, bool saturating) {
    Matrix weight{nullptr, format, outputs, inputs, 0};
    weight.panel_bytes = kLanes * round_up(inputs, kLanes) * (format == Format::kFloat32 ? 4 : 2);
    if (format == Format::kInt8 || format == Format::kInt4) {
      weight.group = 16 << below(3), weight.half_scales = below(2);
      const int groups = ceil_div(inputs, weight.group);
      weight.codes_at = round_up(kLanes * groups * (weight.half_scales ? 2 : 4), 64);
      if (below(2)) weight.offsets_at = weight.codes_at, weight.codes_at += kLanes * groups * 4;
      weight.panel_bytes =
          weight.codes_at + kLanes * groups * weight.group / (format == Format::kInt4 ? 2 : 1);
      std::vector<int32_t>& order = orders_.emplace_back(inputs);
      std::iota(order.rbegin(), order.rend(), 0);
      if (below(2)) weight.order = order.data();
    }
    std::vector<std::byte>& panels =
        panels_.emplace_back(round_up(outputs, kStrip) / kLanes * weight.panel_bytes);
    fill_finite(panels.data(), panels.size());
    for (size_t i = 0; weight.group && i < panels.size(); ++i) {
      const int extreme = format == Format::kInt8 ? 0x80 : 0xff;
      if (i % weight.panel_bytes >= weight.codes_at) panels[i] = std::byte(saturating ? extreme : below(256));
    }
    weight.data = panels.data();
    return weight;
  }

  void check_linear(Format format, int rows) {
    const int outputs = 1 + below(150), inputs = 1 + below(150);
    const bool saturating = rows % 4 == 0;
    const Matrix weight = matrix(format, outputs, inputs, saturating);
    Block x = reals(rows, inputs), add = reals(rows, outputs, kStrip), out(rows, outputs, kStrip);
    if (saturating) std::fill(x.values.begin(), x.values.end(), rows % 8 ? 3.0f : -3.0f);
    const Block bias = reals(1, outputs, kStrip);
    const Adapters none;
    linear(machine_, {Linear{{weight}, bias.view.data, &none}, x.view, nullptr, add.view, out.view});
    absorb(out.view);
    const int32_t token = below(outputs);
    embed(machine_, weight, &token, x.view.slice(0, 1));
    absorb(x.view);
  }

  void check_attention(Format format, int rows) {
    const int dim = 8 * (1 + below(10)), kv_heads = 2, heads = kv_heads * (1 + below(4)), blocks = 20;
    const size_t block_bytes =
        kv_heads * 2 * kLanes * round_up(dim, kLanes) * (format == Format::kFloat16 ? 2 : 4);
    std::vector<std::byte> pages(blocks * block_bytes, std::byte{0xff});  // stale NaNs
    std::vector<int32_t> table(blocks);
    std::iota(table.rbegin(), table.rend(), 0);
    const AttentionShape shape{heads, kv_heads, dim, 0.3f, rows == 5 ? 40 : 0, true, rows == 2 ? 5.0f : 0};
    for (const Segment segment : {Segment{0, 254, 0, 0, 0}, Segment{0, rows, 254, 254, 0}}) {
      const Block q = reals(segment.rows, heads * dim), out(segment.rows, heads * dim);
      const Block k = reals(segment.rows, kv_heads * dim), v = reals(segment.rows, kv_heads * dim);
      const CacheLayer cache{pages.data(), block_bytes, blocks, 1, format};
      attention(machine_, shape, cache, {&segment, 1}, table, q.view, k.view, v.view, out.view);
      absorb(out.view);
      if (segment.rows != rows) continue;
      attention(machine_, {heads, kv_heads, dim, 0.3f, 0, false}, {nullptr, 0, 0, 0, format}, {&segment, 1},
                {}, q.view, k.view, v.view, out.view);
      absorb(out.view);
    }
  }

  void check_experts(int rows) {
    constexpr int kWidth = 37, kInner = 21, kCount = 5;
    const Adapters none;
    Experts mixture{{}, {}, Activation::kSilu, 2, rows == 3};
    for (int expert = 0; expert < kCount; ++expert) {  // one of each format
      mixture.gate_up.push_back({{matrix(Format(expert), 2 * kInner, kWidth, false)}, nullptr, &none});
      mixture.down.push_back({{matrix(Format(expert), kWidth, kInner, false)}, nullptr, &none});
    }
    const Block x = reals(rows, kWidth), logits = reals(rows, kCount), out(rows, kWidth);
    experts(machine_, mixture, x.view, logits.view, std::vector<int32_t>(rows).data(), x.view, out.view);
    absorb(out.view);
  }

  void check_delta_net(int rows) {
    const DeltaShape shape{2, 4, 1 + below(20), 1 + below(70), 1 + below(4)};
    const Block convolution = reals(shape.taps, shape.channels()), by_head = reals(2, 4);
    std::vector<float> states(2 * shape.state_floats(), NAN);
    const int32_t slot = 1;
    for (const Segment segment : {Segment{0, 2, 0, 0, 0}, Segment{0, rows, 2, 2, 0}}) {
      const Block qkv = reals(segment.rows, shape.channels()), a = reals(segment.rows, 4);
      const Block b = reals(segment.rows, 4), out(segment.rows, 4 * shape.value_dim);
      delta_net(machine_, {shape, convolution.view.data, by_head.view[0], by_head.view[1]},
                {states.data(), shape.state_floats(), 2}, {&segment, 1}, {&slot, 1}, qkv.view, a.view, b.view,
                out.view);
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
      activate(machine_, function, x.view, x.view, out.view);
      absorb(out.view);
    }
    const int32_t positions[] = {0, 0, 0, 7, 7, 7, 131071, 0, 0};
    rope_angles(machine_, {reals(1, width / 2).values, std::vector<int>(width / 2), 1}, positions,
                angles.view);
    rope(machine_, x.view, angles.view, width, out.view);
    absorb(out.view);
  }

  void check_readout() {
    constexpr int kRows = 3, kTop = 4;
    const Matrix head = matrix(Format::kFloat16, 301, 9, false);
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
  uint64_t hash_ = 0xcbf29ce484222325;
};

}  // namespace

int main() {
  int threads = 1;
  for (const Kernels* kernels : supported_kernels()) {
    std::printf("%s %016llx\n", kernels->name,
                static_cast<unsigned long long>(Check(*kernels, threads++).run()));
  }
}
