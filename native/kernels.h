// The inner loops. Each is written once in kernels/, and compiled for every instruction set.
#pragma once

#include "data.h"

namespace truestep {

// Older x86 cores divide 32 bits three times as fast as 64.
TRUESTEP_INLINE int divide(uint64_t x, uint32_t y) { return x >> 32 ? x / y : static_cast<uint32_t>(x) / y; }

// Rows are cut into tiles of nearly equal height, so that none is left short.
struct Tiling {
  int rows, tiles;

  TRUESTEP_INLINE int first_row(int tile) const { return divide(uint64_t(rows) * tile, tiles); }
  TRUESTEP_INLINE int tile_of(int row) const { return divide(uint64_t(tiles) * (row + 1) - 1, rows); }
  TRUESTEP_INLINE int height(int tile) const { return first_row(tile + 1) - first_row(tile); }
};

// A product takes this many panels at most. Its sums lie in rows of that width.
constexpr int kProductPanels = 4;
constexpr int kProductOutputs = kProductPanels * kLanes;

// Some tiles of rows times some panels of a matrix, over some of its inputs.
struct Product {
  const Matrix* weight;
  const std::byte* packed;  // [tile][group of inputs][row of the tile], from WeightFormat::pack
  size_t packed_row_bytes;
  Tiling tiling;
  int first_tile, last_tile;
  int first_panel, panels;
  int first_input, last_input;  // the sums start from zero at input 0, and else go on
  float* sums;                  // from the first tile's first row
  // To prefetch: the block with which this thread goes on, and some inputs of the same rows.
  const std::byte* next;
  int first_next_input, last_next_input;
};

// The kernels for one format of weights.
struct WeightFormat {
  const char* name;
  int tile_rows;
  int group_inputs, group_bytes;  // of packed inputs

  // Writes a row's groups `stride` bytes apart.
  void (*pack)(const Matrix&, const float* row, std::byte* packed, size_t stride);
  void (*multiply)(const Product&);
  void (*unpack_row)(const Matrix&, int row, float* out);

  const WeightFormat* finer = nullptr;  // reads the same weights, with inputs rounded in smaller groups
};

constexpr int kMaxTileRows = 12;

// Attention is computed over spans of this many absolute positions, which are then merged in order.
constexpr int kSpan = 256;

// Queries of one sequence that share their keys and values. Each sees positions [begin, end).
struct QueryTile {
  Pages pages;
  int count, head_dim;
  float scale, softcap;
  const float* query[kMaxTileRows];
  float* out[kMaxTileRows];
  int begin[kMaxTileRows], end[kMaxTileRows];
  const float* bias[kMaxTileRows] = {};  // if not null: added to the query's scores, by position
  const float* sink[kMaxTileRows] = {};  // if not null: the score of one more key, whose value is zero
};

constexpr int kMaxHeadDim = 576;

// A query's attention so far is its weighted sum of values, then the largest score and the weights' sum.
TRUESTEP_INLINE constexpr int partial_floats(int head_dim) { return round_up(head_dim, kLanes) + kLanes; }

// A strip of one value head's state, and a sequence's rows to carry it through.
struct DeltaStrip {
  float* state;  // [key_dim][32]
  int key_dim, columns;
  Rows inputs;
  int query, key, value, decay, strength;  // where they are in a row of the inputs
  bool corrects;  // the delta rule: what the state recalls for the key is first taken from the value
  Rows out;
};

// With d = (logit - max) * scale: the sums of exp(d) and of d * exp(d).
struct Moments {
  float mass, weighted;
};

// The floating-point kernels. Tiers with the same vectors share them.
struct Kernels {
  int tile_rows;
  const WeightFormat* formats;  // the last has no name

  // out = x + y + z, in that order. Either of the last two may be null.
  void (*add)(const float* x, const float* y, const float* z, int width, float* out);
  void (*rms_norm)(const float* x, const float* weight, int width, float eps, float* out);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, int width, float eps,
                     float* out);
  void (*activate)(Activation, const float* x, const float* times, int width, float* out);
  void (*rotate)(const float* head, const float* angles, int pairs, float* out);

  void (*write_cache)(const Pages&, int position, const float* key, const float* value, int head_dim);
  void (*attend)(const QueryTile&, int span, float* partials);
  void (*merge)(const QueryTile&, const float* partials, float* totals);
  void (*finish)(const QueryTile&, const float* totals);

  void (*recur)(const DeltaStrip&);

  void (*soft_cap)(float* x, int count, float cap);
  void (*mask)(const float* logits, const uint32_t* allowed, int count, float* out);
  bool (*all_finite)(const float* x, int count);
  float (*maximum)(const float* x, int count);
  int (*find_above)(const float* x, int first, int count, float threshold);  // or `count`
  int (*count_above)(const float* x, int count, float threshold);
  Moments (*exponentiate)(const float* logits, int count, float max, float scale, float* weights);
};

// One instruction set's kernels.
struct Tier {
  const char* name;
  const Kernels& kernels;
  const WeightFormat* quantized;          // the last has no name
  const WeightFormat* rounded = nullptr;  // for bfloat16 inputs, if it has that
};

}  // namespace truestep
