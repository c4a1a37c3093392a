// Plain data that the plan hands to ops, and ops to kernels. Python owns all the memory pointed to.
#pragma once

#include <cstddef>
#include <cstdint>

namespace truestep {

// Outputs in a weight panel, tokens in a cache page, and the virtual lanes of every row reduction.
constexpr int kLanes = 16;

constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }
constexpr int round_up(int count, int size) { return ceil_div(count, size) * size; }

enum class Format { kFloat32, kFloat16, kBfloat16 };
enum class Activation { kSilu, kGeluTanh, kGelu, kRelu };

// Panels of 16 outputs: [outputs / 16][inputs][16], or [outputs / 16][inputs / 2][16][2] for bfloat16.
// Zeros pad the outputs to whole strips, and the inputs to a multiple of 16.
struct Matrix {
  const std::byte* data;
  Format format;
  int outputs, inputs;
  size_t panel_bytes;
};

// Two panels: the least that a task computes. Rows that a linear op writes are padded to this.
constexpr int kStrip = 2 * kLanes;

struct Rows {
  float* data = nullptr;
  ptrdiff_t stride = 0;
  int count = 0, width = 0;

  float* operator[](int row) const { return data + row * stride; }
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
};

// One sequence's keys and values for one head of one layer. A page holds 16 tokens: keys as
// [head_dim][16], then values as [head_dim / 16][16 tokens][16]. Both are thus weight panels.
struct Pages {
  std::byte* base;
  const int32_t* blocks;  // null when the pages are consecutive
  size_t block_bytes, page_bytes;
  int block_pages;
  Format format;

  std::byte* keys(int page) const {
    if (!blocks) return base + page * page_bytes;
    return base + blocks[page / block_pages] * block_bytes + page % block_pages * page_bytes;
  }
  std::byte* values(int page) const { return keys(page) + page_bytes / 2; }
};

}  // namespace truestep
