// Plain data that the plan hands to ops, and ops to kernels. Python owns all the memory pointed to.
#pragma once

#include <cstddef>
#include <cstdint>

// The kernels share the functions marked so. Were one not inlined, the linker could give every caller the
// copy that was compiled for the newest instruction set.
#define TRUESTEP_INLINE inline __attribute__((always_inline))

namespace truestep {

// Outputs in a weight panel, tokens in a cache page, and the virtual lanes of every row reduction.
constexpr int kLanes = 16;

TRUESTEP_INLINE constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }
TRUESTEP_INLINE constexpr int round_up(int count, int size) { return ceil_div(count, size) * size; }

enum class Format { kFloat32, kFloat16, kBfloat16, kInt8, kInt4 };
enum class Activation { kSilu, kGeluTanh, kGelu, kRelu, kSigmoid };

// Inputs to quantised weights are rounded to bytes, in blocks that share a scale.
struct InputBlock {
  static constexpr int kCodes = 32;
  int8_t codes[kCodes];
  float scale;
  int32_t start;  // for the integer sums
  float total;    // of the rounded inputs, which the weights' offset multiplies
};

// Panels of 16 outputs. Zeros pad the outputs to whole strips, and the inputs to 16 or to a group. A panel is
//   float32, float16: [inputs][16]
//   bfloat16:         [inputs / 2][16][2]
//   int8:             scales [groups][16], any offsets likewise, then codes [inputs / 4][16][4]
//   int4:             the same with codes [inputs / 8][16][4], plus 8; inputs 4 to 7 take the high nibbles
struct Matrix {
  const std::byte* data;
  Format format;
  int outputs, inputs;
  size_t panel_bytes;

  int group = 0;  // inputs that share a scale; 0 unless quantised
  bool half_scales = false;
  size_t offsets_at = 0, codes_at = 0;  // in a panel; 0 for no offsets
  const int32_t* order = nullptr;       // the input that each column multiplies, if not its own

  TRUESTEP_INLINE int block_inputs() const { return group < InputBlock::kCodes ? group : InputBlock::kCodes; }
  TRUESTEP_INLINE size_t packed_row_bytes() const {
    return group ? ceil_div(inputs, block_inputs()) * sizeof(InputBlock)
                 : round_up(inputs, kLanes) * sizeof(float);
  }
};

// Two panels: the least that a task computes. A linear op reads and writes up to a strip past a row.
constexpr int kStrip = 2 * kLanes;

struct Rows {
  float* data = nullptr;
  ptrdiff_t stride = 0;
  int count = 0, width = 0;

  TRUESTEP_INLINE float* operator[](int row) const { return data + row * stride; }
  Rows from(int column) const { return {data ? data + column : nullptr, stride, count, width - column}; }
  Rows slice(int first, int rows) const { return {data ? (*this)[first] : nullptr, stride, rows, width}; }
};

// The next three mirror the record types in batch.py.
struct Segment {
  int32_t row, rows, position, write_from, table;
};

struct Readout {
  uint64_t key;
  int32_t target;
  float score_temperature;
  int32_t top_logprobs;
  float temperature;
  int32_t top_k;
  float top_p, min_p;
  int32_t adjustments_begin, adjustments_end;
};

struct Adjustment {
  int32_t token;
  float penalty, offset;
};

constexpr int kRopeAxes = 3;

struct AttentionShape {
  int heads, kv_heads, head_dim;
  float scale;
  int window;  // 0 for none
  bool causal;
  float softcap = 0;  // 0 for none
};

// A sequence's state is its last taps - 1 inputs, then [value_heads][value_dim / 32][key_dim][32].
struct DeltaShape {
  int key_heads, value_heads, key_dim, value_dim, taps;

  int channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
  size_t history_floats() const { return round_up((taps - 1) * channels(), kLanes); }
  size_t state_floats() const {
    return history_floats() + size_t(value_heads) * key_dim * round_up(value_dim, kStrip);
  }
};

// One sequence's keys and values for one head of one layer. A page holds 16 tokens: keys as
// [head_dim][16], then values as [head_dim / 16][16 tokens][16]. Both are thus weight panels.
struct Pages {
  std::byte* base;
  const int32_t* blocks;  // null when the pages are consecutive
  size_t block_bytes, page_bytes;
  int block_pages;
  Format format;

  TRUESTEP_INLINE std::byte* keys(int page) const {
    if (!blocks) return base + page * page_bytes;
    return base + blocks[page / block_pages] * block_bytes + page % block_pages * page_bytes;
  }
  TRUESTEP_INLINE std::byte* values(int page) const { return keys(page) + page_bytes / 2; }
};

}  // namespace truestep
