#pragma once

#include "kernels/tile.h"

namespace truestep::TRUESTEP_ISA {

template <class Run>
TRUESTEP_INLINE void with_format(Format format, Run run) {
  switch (format) {
    case Format::kFloat32:
      return run(Float32{});
    case Format::kFloat16:
      return run(Float16{});
    case Format::kBfloat16:
      return run(Bfloat16{});
  }
}

template <class F>
TRUESTEP_INLINE const typename F::Element* panel_of(const Matrix& weight, int panel) {
  return reinterpret_cast<const typename F::Element*>(weight.data + panel * weight.panel_bytes);
}

inline void pack(Rows tile, float* packed) {
  pack_rows(tile.count, tile.width, 1, packed, [&](int row) { return tile[row]; });
}

// The weights that the next task will need, fetched evenly while this one computes.
struct Lookahead {
  const std::byte* next;
  size_t step;  // bytes for each call of fetch
};

template <class F, int Height, int Panels>
__attribute__((noinline)) void multiply_tile(const Product& product, int first_row, int first_panel,
                                             Lookahead& lookahead) {
  const int chunks = ceil_div(product.weight->inputs, kLanes);
  const typename F::Element* panels[Panels];
  for (int p = 0; p < Panels; ++p) panels[p] = panel_of<F>(*product.weight, first_panel + p);
  const float* inputs = product.packed + ptrdiff_t{first_row} * chunks * kLanes;

  Tile<Height, Panels> tile;
  tile.clear();
  const std::byte* next = lookahead.next;
  const size_t step = lookahead.step * Panels;
  tile.template add_chunks<F>(inputs, panels, chunks, [&](auto) {
    TRUESTEP_UNROLL for (int p = 0; p < Panels; ++p) __builtin_prefetch(next + p * 64, 0, 2);
    next += step;
  });
  lookahead.next = next;

  const int first = first_panel * kLanes;
  const float* bias = product.bias;
  const Rows add = product.add, out = product.out;
  if (bias) tile.each([&](Vec& sum, int, int i) { sum += load(bias + first + i); });
  if (add.data) tile.each([&](Vec& sum, int row, int i) { sum += load(add[first_row + row] + first + i); });
  tile.each([&](Vec& sum, int row, int i) { store(out[first_row + row] + first + i, sum); });
}

inline void multiply(const Product& product) {
  const int first = product.first_strip * 2, last = product.last_strip * 2;
  const Matrix& weight = *product.weight;
  with_format(weight.format, [&]<class F>(F) {
    const size_t tiles = product.last_tile - product.first_tile;
    const size_t pair_bytes = 2 * kLanes * sizeof(typename F::Element);
    Lookahead lookahead{weight.data + product.next_strip * 2 * weight.panel_bytes,
                        (pair_bytes + tiles - 1) / tiles};
    for (int tile = product.first_tile; tile < product.last_tile; ++tile) {
      with_height(product.tiling.height(tile), [&]<int Height>() {
        for_panels<panels_for(Height)>(first, last, [&]<int Panels>(int panel) {
          multiply_tile<F, Height, Panels>(product, product.tiling.first_row(tile), panel, lookahead);
        });
      });
    }
  });
}

inline void unpack_row(const Matrix& weight, int row, float* out) {
  with_format(weight.format, [&]<class F>(F) {
    const auto* panel = panel_of<F>(weight, row / kLanes);
    const int lane = row % kLanes;
    for (int k = 0; k < weight.inputs; ++k) out[k] = F::read(panel, k, lane - lane % kWidth)[lane % kWidth];
  });
}

}  // namespace truestep::TRUESTEP_ISA
