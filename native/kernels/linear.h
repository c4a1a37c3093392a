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
__attribute__((noinline)) void multiply_tile(const Product& product, int first_row, const std::byte* weights,
                                             Lookahead ahead, float* sums) {
  using Element = typename F::Element;
  const size_t panel_bytes = product.weight->panel_bytes;
  const Element* panels[Panels];
  for (int p = 0; p < Panels; ++p) panels[p] = reinterpret_cast<const Element*>(weights + p * panel_bytes);
  const auto* packed = reinterpret_cast<const float*>(product.packed + first_row * product.packed_row_bytes);
  const float* const inputs = packed + product.first_input / F::kWordInputs * Height;
  const int chunks = ceil_div(product.last_input - product.first_input, kLanes * F::kWordInputs);

  const auto fetch_weights = [&](int at) TRUESTEP_INLINED {
    TRUESTEP_UNROLL for (int p = 0; p < Panels; ++p) prefetch(ahead.weights + p * panel_bytes + at);
  };
  const auto fetch_often = [&, step = ahead.weight_step / 8](auto)
                               TRUESTEP_INLINED { fetch_weights(0), ahead.weights += step; };
  const auto fetch_seldom = [&](auto) TRUESTEP_INLINED {
    for (int at = 0; at < ahead.weight_step; at += 64) fetch_weights(at);
    for (int at = 0; at < ahead.input_step; at += 64) prefetch(ahead.inputs + at);
    ahead.weights += ahead.weight_step, ahead.inputs += ahead.input_step;
  };

  Tile<Height, Panels> tile;
  tile.clear();
  if (product.first_input)
    tile.each([&](Vec& sum, int r, int i) { sum = load(sums + r * kProductOutputs + i); });
  // A prompt's tiles are the tallest, and have no instruction to spare. The others wait for memory.
  if constexpr (Height >= kTileRows - 1) {
    tile.template add_chunks<F, kLanes>(inputs, panels, chunks, fetch_seldom);
  } else {
    tile.template add_chunks<F>(inputs, panels, chunks, fetch_often);
  }
  tile.each([&](Vec& sum, int r, int i) { store(sums + r * kProductOutputs + i, sum); });
}

template <class F>
void multiply_floats(const Product& product) {
  const Matrix& weight = *product.weight;
  const std::byte* const weights = weight.block(product.first_panel, product.first_input);
  const int chunks = ceil_div(product.last_input - product.first_input, kLanes * F::kWordInputs);
  const int tiles = product.last_tile - product.first_tile;
  const int weight_step = ceil_div(kLanes * kLanes * sizeof(typename F::Element), tiles);
  // Each call for a tile fetches its panels' part of the next inputs.
  const int next_words = (product.last_next_input - product.first_next_input) / F::kWordInputs;
  const int panel_inputs = ceil_div(next_words, product.panels);
  const int input_step = ceil_div(panel_inputs * sizeof(float), chunks);
  const std::byte* next = product.next;
  float* sums = product.sums;
  for (int tile = 0, row = product.tiling.first_row(product.first_tile); tile < tiles; ++tile) {
    const int height = product.tiling.first_row(product.first_tile + tile + 1) - row;
    const std::byte* const packed = product.packed + row * product.packed_row_bytes;
    const auto call = [&]<int Height, int Panels>(int panel) TRUESTEP_INLINED {
      const size_t offset = panel * weight.panel_bytes;
      const size_t next_input = product.first_next_input / F::kWordInputs + panel * panel_inputs;
      const Lookahead ahead{next + offset, packed + next_input * Height * sizeof(float), weight_step,
                            input_step * Height * Panels};
      multiply_tile<F, Height, Panels>(product, row, weights + offset, ahead, sums + panel * kLanes);
    };
    with_height(height, [&]<int Height>() TRUESTEP_INLINED {
      for_panels<panels_for(Height)>(0, product.panels, [&]<int Panels>(int panel) TRUESTEP_INLINED {
        call.template operator()<Height, Panels>(panel);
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
