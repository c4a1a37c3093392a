// Products with floating-point weights.
#pragma once

#include "kernels/tile.h"

namespace truestep::TRUESTEP_ISA {

// Weights that will be needed soon, fetched evenly while others are used.
struct Lookahead {
  const std::byte* next;
  size_t panel_bytes;
  int step;  // for each panel, after every two inputs
};

// Adds `chunks` chunks of 16 inputs to a tile's sums.
template <class F, int Height, int Panels>
__attribute__((noinline)) void multiply_tile(const float* inputs, const std::byte* weights,
                                             size_t panel_bytes, int chunks, Lookahead ahead, bool fresh,
                                             float* sums) {
  const typename F::Element* panels[Panels];
  for (int p = 0; p < Panels; ++p) {
    panels[p] = reinterpret_cast<const typename F::Element*>(weights + p * panel_bytes);
  }
  Tile<Height, Panels> tile;
  tile.clear();
  if (!fresh) tile.each([&](Vec& sum, int row, int i) { sum = load(sums + row * kProductOutputs + i); });
  tile.template add_chunks<F>(inputs, panels, chunks, [&](auto) {
    TRUESTEP_UNROLL for (int p = 0; p < Panels; ++p)
        __builtin_prefetch(ahead.next + p * ahead.panel_bytes, 0, 2);
    ahead.next += ahead.step;
  });
  tile.each([&](Vec& sum, int row, int i) { store(sums + row * kProductOutputs + i, sum); });
}

// Adds inputs [first, last) of some panels to the sums of all the product's tiles.
template <class F>
__attribute__((noinline)) void multiply_tiles(const Product& product, const std::byte* weights,
                                              size_t panel_bytes, int panels, int first, int last,
                                              Lookahead ahead, float* sums) {
  const int chunks = ceil_div(last - first, kLanes);
  for (int tile = product.first_tile, row = product.tiling.first_row(tile); tile < product.last_tile;
       ++tile) {
    const int height = product.tiling.first_row(tile + 1) - row;
    const auto* inputs = reinterpret_cast<const float*>(product.packed + row * product.packed_row_bytes);
    with_height(height, [&]<int Height>() {
      for_panels<panels_for(Height)>(0, panels, [&]<int Panels>(int panel) {
        multiply_tile<F, Height, Panels>(
            inputs + first * Height, weights + panel * panel_bytes, panel_bytes, chunks,
            {ahead.next + panel * ahead.panel_bytes, ahead.panel_bytes, ahead.step}, first == 0,
            sums + panel * kLanes);
      });
    });
    row += height, sums += height * kProductOutputs, ahead.next += chunks * kLanes / 2 * ahead.step;
  }
}

// For several tiles, this many weights at a time are widened once, and stay in the L1 cache.
constexpr int kWidenedPanels = panels_for(kTileRows), kWidenedInputs = 256 / kWidenedPanels;

template <class F>
void multiply_floats(const Product& product) {
  using Element = typename F::Element;
  const Matrix& weight = *product.weight;
  const int tiles = product.last_tile - product.first_tile;
  const std::byte* const begin = weight.block(product.first_panel, product.first_input);
  constexpr int kInputBytes = kLanes * sizeof(Element);
  if (tiles == 1) {
    return multiply_tiles<F>(product, begin, weight.panel_bytes, product.panels, product.first_input,
                             product.last_input, {product.next, weight.panel_bytes, 2 * kInputBytes},
                             product.sums);
  }
  alignas(64) float widened[kWidenedPanels][kWidenedInputs][kLanes];
  for (int first = product.first_input; first < product.last_input; first += kWidenedInputs) {
    const int last = min(first + kWidenedInputs, round_up(product.last_input, kLanes));
    for (int panel = 0; panel < product.panels; panel += kWidenedPanels) {
      const int panels = min(kWidenedPanels, product.panels - panel);
      const size_t offset = panel * weight.panel_bytes + (first - product.first_input) * kInputBytes;
      for (int p = 0; p < panels; ++p) {
        const auto* from = reinterpret_cast<const Element*>(begin + offset + p * weight.panel_bytes);
        for (int k = 0; k < last - first; k += 2, from += 2 * kLanes) {
          for_lanes(2 * kLanes, [&](int part, int i) {
            store(&widened[p][k + i / kLanes][part * kWidth], F::read(from, i / kLanes, part * kWidth));
          });
        }
      }
      multiply_tiles<Float32>(product, reinterpret_cast<const std::byte*>(widened), sizeof widened[0], panels,
                              first, last,
                              {product.next + offset, weight.panel_bytes, ceil_div(2 * kInputBytes, tiles)},
                              product.sums + panel * kLanes);
    }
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
