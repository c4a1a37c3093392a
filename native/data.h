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

enum class CacheType { kFloat32, kFloat16, kInt8 };
enum class Activation { kSilu, kGeluTanh, kGelu, kRelu, kSigmoid, kNone };

struct WeightFormat;

// Panels of 16 outputs, the last padded with zeros. A panel is a run of blocks. A block holds the same few
// inputs' weights for its 16 outputs, interleaved field by field, so that one load reads a field of each.
struct Matrix {
  const std::byte* data;
  const WeightFormat* format;
  int outputs, inputs;
  size_t panel_bytes;
  int block_inputs, block_bytes;

  bool half_scales = false;             // of the formats that may have either kind
  const int32_t* order = nullptr;       // the input that each column multiplies, if not its own
  const float* input_scales = nullptr;  // a factor of all the weights of each input, if any

  TRUESTEP_INLINE int panels() const { return ceil_div(outputs, kLanes); }
  TRUESTEP_INLINE const std::byte* block(int panel, int input) const {
    return data + panel * panel_bytes + size_t(input / block_inputs) * block_bytes;
  }
};

// Two vectors of virtual lanes.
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
  int32_t row, rows, position, table;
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

constexpr size_t page_bytes(CacheType type, int head_dim) {
  const int width = round_up(head_dim, kLanes);
  return 2 * kLanes * (type == CacheType::kInt8 ? width + 4 : width * (type == CacheType::kFloat16 ? 2 : 4));
}

// One sequence's keys and values for one head of one layer. A page holds 16 tokens: keys as
// [head_dim][16], then values as [head_dim / 16][16 tokens][16]. Both are thus weight panels.
// In int8, each half ends with its tokens' scales.
struct Pages {
  std::byte* base;
  const int32_t* blocks;  // null when the pages are consecutive
  size_t block_bytes, page_bytes;
  int block_pages;
  CacheType type;

  TRUESTEP_INLINE std::byte* keys(int page) const {
    if (!blocks) return base + page * page_bytes;
    if (block_pages == 1) return base + blocks[page] * block_bytes;  // the usual case, spared a division
    return base + blocks[page / block_pages] * block_bytes + page % block_pages * page_bytes;
  }
  TRUESTEP_INLINE std::byte* values(int page) const { return keys(page) + page_bytes / 2; }
  TRUESTEP_INLINE float* scales(std::byte* half) const {
    return reinterpret_cast<float*>(half + page_bytes / 2) - kLanes;
  }
};

}  // namespace truestep
