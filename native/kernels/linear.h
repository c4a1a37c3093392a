#pragma once

#include "kernels/quantized.h"

namespace truestep::TRUESTEP_ISA {

// Floating-point weights, behind the same interface as Codes.
template <class F>
struct Reals {
  using Element = typename F::Element;
  static constexpr int kRowCost = 1;
  // The streams to prefetch in: at least one for each line that is read between two fetches.
  template <int Panels>
  static constexpr int kStreams = (Panels < 4 ? 2 * Panels : Panels) * sizeof(Element) / 2;

  static int fetches(const Matrix& weight) { return round_up(weight.inputs, kLanes) / 2; }

  template <int Height, int Panels, class Fetch>
  static TRUESTEP_INLINE void accumulate(Tile<Height, Panels>& tile, const Matrix& weight,
                                         const std::byte* first_panel, const std::byte* packed, Fetch fetch) {
    const Element* panels[Panels];
    for (int p = 0; p < Panels; ++p) {
      panels[p] = reinterpret_cast<const Element*>(first_panel + p * weight.panel_bytes);
    }
    tile.template add_chunks<F>(reinterpret_cast<const float*>(packed), panels,
                                ceil_div(weight.inputs, kLanes), [&](auto) { fetch(); });
  }

  static float value(const Matrix&, const std::byte* panel, int k, int lane) {
    return F::read(reinterpret_cast<const Element*>(panel), k, lane - lane % kWidth)[lane % kWidth];
  }
};

template <class Run>
TRUESTEP_INLINE void with_format(Format format, Run run) {
  switch (format) {
    case Format::kFloat32:
      return run(Reals<Float32>{});
    case Format::kFloat16:
      return run(Reals<Float16>{});
    case Format::kBfloat16:
      return run(Reals<Bfloat16>{});
    case Format::kInt8:
      return run(Codes<false>{});
    case Format::kInt4:
      return run(Codes<true>{});
  }
}

inline void pack(const Matrix& weight, Rows tile, std::byte* packed) {
  if (weight.group) return quantize_rows(weight, tile, reinterpret_cast<InputBlock*>(packed));
  pack_rows(tile.count, tile.width, 1, reinterpret_cast<float*>(packed), [&](int row) { return tile[row]; });
}

// The weights that the next task will need, fetched evenly while this one computes.
struct Lookahead {
  uintptr_t next;  // in 256ths of a byte, as is the step: rounding up to bytes would overshoot
  size_t step;     // for each panel, at each fetch
};

template <class W, int Height, int Panels>
__attribute__((noinline)) void multiply_tile(const Product& product, int first_row, int first_panel,
                                             Lookahead& lookahead) {
  const Matrix& weight = *product.weight;
  const int first = first_panel * kLanes;
  const Rows add = product.add, out = product.out;
  // These lines lie a row apart, which no hardware prefetcher foresees.
  for (int row = first_row; row < first_row + Height; ++row) {
    for (int i = first; i < first + Panels * kLanes; i += kLanes) {
      __builtin_prefetch(out[row] + i, 1, 2);
      if (add.data) __builtin_prefetch(add[row] + i, 0, 2);
    }
  }

  Tile<Height, Panels> tile;
  tile.clear();
  // Memory serves several streams faster than one, so this tile's share of the lookahead is cut into some.
  // With many tiles to spread over, one is enough.
  constexpr int kStreams = W::template kStreams<Panels>;
  const size_t whole_step = lookahead.step * Panels, share = whole_step * W::fetches(weight);
  const bool several = whole_step > 48 << 8;
  const size_t step = several ? whole_step / kStreams : whole_step, gap = share / kStreams >> 8;
  uintptr_t next = lookahead.next;
  lookahead.next += share;
  W::accumulate(tile, weight, weight.data + first_panel * weight.panel_bytes,
                product.packed + first_row * weight.packed_row_bytes(), [&] {
                  const char* from = reinterpret_cast<const char*>(next >> 8);
                  __builtin_prefetch(from, 0, 2);
                  if (several) {
                    TRUESTEP_UNROLL for (int i = 1; i < kStreams; ++i)
                        __builtin_prefetch(from + gap * i, 0, 2);
                  }
                  next += step;
                });

  const float* bias = product.bias;
  if (bias) tile.each([&](Vec& sum, int, int i) { sum += load(bias + first + i); });
  if (add.data) tile.each([&](Vec& sum, int row, int i) { sum += load(add[first_row + row] + first + i); });
  tile.each([&](Vec& sum, int row, int i) { store(out[first_row + row] + first + i, sum); });
}

inline void multiply(const Product& product) {
  const Matrix& weight = *product.weight;
  with_format(weight.format, [&]<class W>(W) {
    const size_t fetches = size_t(W::fetches(weight)) * (product.last_tile - product.first_tile);
    Lookahead lookahead{reinterpret_cast<uintptr_t>(product.next) << 8, (weight.panel_bytes << 8) / fetches};
    for (int tile = product.first_tile; tile < product.last_tile; ++tile) {
      with_height<kTileRows / W::kRowCost>(product.tiling.height(tile), [&]<int Height>() {
        constexpr int kWidest = panels_for(Height * W::kRowCost);
        for_panels<kWidest>(product.first_strip * 2, product.last_strip * 2, [&]<int Panels>(int panel) {
          multiply_tile<W, Height, Panels>(product, product.tiling.first_row(tile), panel, lookahead);
        });
      });
    }
  });
}

inline void unpack_row(const Matrix& weight, int row, float* out) {
  with_format(weight.format, [&]<class W>(W) {
    const std::byte* panel = weight.data + row / kLanes * weight.panel_bytes;
    for (int k = 0; k < weight.inputs; ++k) {
      out[weight.order ? weight.order[k] : k] = W::value(weight, panel, k, row % kLanes);
    }
  });
}

}  // namespace truestep::TRUESTEP_ISA
