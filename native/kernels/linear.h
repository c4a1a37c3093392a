// Products with floating-point weights.
#pragma once

#include "kernels/tile.h"

namespace truestep::TRUESTEP_ISA {

// What will be needed soon, fetched evenly while a tile computes. Each step is in bytes, for 16 inputs.
struct Lookahead {
  const std::byte *weights, *inputs;
  int weight_step, input_step;
};

template <class F, int Height, int Panels>
__attribute__((noinline)) void multiply_tile(const Product& product, const std::byte* packed,
                                             const std::byte* weights, Lookahead ahead, float* sums) {
  const size_t panel_bytes = product.weight->panel_bytes;
  const typename F::Element* panels[Panels];
  for (int p = 0; p < Panels; ++p)
    panels[p] = reinterpret_cast<const typename F::Element*>(weights + p * panel_bytes);
  Tile<Height, Panels> tile;
  tile.clear();
  if (product.first_input)
    tile.each([&](Vec& sum, int row, int i) { sum = load(sums + row * kProductOutputs + i); });
  const float* const inputs = reinterpret_cast<const float*>(packed) + product.first_input * Height;
  const int chunks = ceil_div(product.last_input - product.first_input, kLanes);
  const auto fetch_weights = [&](int at) __attribute__((always_inline)) {
    TRUESTEP_UNROLL for (int p = 0; p < Panels; ++p) prefetch(ahead.weights + p * panel_bytes + at);
  };
  // A prompt's tiles are the tallest, and have no instruction to spare. The others wait for memory.
  if constexpr (Height >= kTileRows - 1) {
    tile.template add_chunks<F, kLanes>(inputs, panels, chunks, [&](auto) __attribute__((always_inline)) {
      for (int at = 0; at < ahead.weight_step; at += 64) fetch_weights(at);
      for (int at = 0; at < ahead.input_step; at += 64) prefetch(ahead.inputs + at);
      ahead.weights += ahead.weight_step, ahead.inputs += ahead.input_step;
    });
  } else {
    tile.template add_chunks<F>(inputs, panels, chunks,
                                [&, step = ahead.weight_step / 8](auto) __attribute__((always_inline)) {
                                  fetch_weights(0), ahead.weights += step;
                                });
  }
  tile.each([&](Vec& sum, int row, int i) { store(sums + row * kProductOutputs + i, sum); });
}

template <class F>
void multiply_floats(const Product& product) {
  const Matrix& weight = *product.weight;
  const std::byte *const weights = weight.block(product.first_panel, product.first_input),
                         *next = product.next;
  const int chunks = ceil_div(product.last_input - product.first_input, kLanes);
  const int weight_step =
      ceil_div(kLanes * kLanes * sizeof(typename F::Element), product.last_tile - product.first_tile);
  // Each call for a tile fetches its panels' part of the next inputs.
  const int panel_inputs = ceil_div(product.last_next_input - product.first_next_input, product.panels);
  const int input_step = ceil_div(panel_inputs * sizeof(float), chunks);
  float* sums = product.sums;
  for (int tile = product.first_tile, row = product.tiling.first_row(tile); tile < product.last_tile;
       ++tile) {
    const int height = product.tiling.first_row(tile + 1) - row;
    const std::byte* const packed = product.packed + row * product.packed_row_bytes;
    with_height(height, [&]<int Height>() __attribute__((always_inline)) {
      for_panels<panels_for(Height)>(
          0, product.panels, [&]<int Panels>(int panel) __attribute__((always_inline)) {
            const size_t offset = panel * weight.panel_bytes,
                         next_input = product.first_next_input + panel * panel_inputs;
            const Lookahead ahead{next + offset, packed + next_input * Height * sizeof(float), weight_step,
                                  input_step * Height * Panels};
            multiply_tile<F, Height, Panels>(product, packed, weights + offset, ahead, sums + panel * kLanes);
          });
    });
    row += height, sums += height * kProductOutputs, next += chunks * weight_step;
  }
}

inline void pack_floats(const Matrix& weight, const float* row, std::byte* packed, size_t stride) {
  pack_row(row, weight.inputs, 1, reinterpret_cast<float*>(packed), stride / sizeof(float));
}

template <class F>
void unpack_floats(const Matrix& weight, int row, float* out) {
  const auto* panel = reinterpret_cast<const typename F::Element*>(weight.block(row / kLanes, 0));
  const int lane = row % kLanes;
  for (int k = 0; k < weight.inputs; ++k) out[k] = F::read(panel, k, lane - lane % kWidth)[lane % kWidth];
}

template <class F>
constexpr WeightFormat float_format(const char* name) {
  return {name, kTileRows, kLanes, kLanes * sizeof(float), pack_floats, multiply_floats<F>, unpack_floats<F>};
}

}  // namespace truestep::TRUESTEP_ISA
