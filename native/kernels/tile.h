// The one broadcast-FMA loop behind linear layers and both products of attention.
#pragma once

#include "kernels/vector.h"

namespace truestep::TRUESTEP_ISA {

#ifndef TRUESTEP_ADDS_PRODUCTS
TRUESTEP_INLINE Vec add_product(Vec sum, float input, Vec weights, int) {
  return fma(splat(input), weights, sum);
}
#endif

// How a tile multiplies, where each word of packed inputs is one float.
struct ExactProducts {
  static constexpr int kWordInputs = 1;
  static TRUESTEP_INLINE Vec add(Vec sum, Vec input, Vec weights) { return fma(input, weights, sum); }
  static TRUESTEP_INLINE Vec add(Vec sum, const float& input, Vec weights, int row) {
    return add_product(sum, input, weights, row);
  }
};

// Each format reads the weights of input k, from `lane` on, out of a panel.
struct Float32 : ExactProducts {
  using Element = float;
  static TRUESTEP_INLINE Vec read(const float* panel, int k, int lane) {
    return load(panel + k * kLanes + lane);
  }
  static TRUESTEP_INLINE void write(float* to, Vec x) { store(to, x); }
};

struct Float16 : ExactProducts {
  using Element = uint16_t;
  static TRUESTEP_INLINE Vec read(const uint16_t* panel, int k, int lane) {
    return load_halves(panel + k * kLanes + lane);
  }
  static TRUESTEP_INLINE void write(uint16_t* to, Vec x) { store_halves(to, x); }
};

// A word holds two consecutive inputs' weights: a shift widens the first, and a mask the second.
struct Bfloat16 : ExactProducts {
  using Element = uint16_t;
  static TRUESTEP_INLINE Vec read(const uint16_t* panel, int k, int lane) {
    const Bits pairs = load<Bits>(panel + (k & ~1) * kLanes + 2 * lane);
    return (Vec)(k & 1 ? pairs & 0xffff0000u : pairs << 16);
  }
};

// One output in each lane, summed over the inputs in order: the same arithmetic for any tile shape.
template <int Height, int Panels>
struct Tile {
  static constexpr int kColumns = Panels * kPanelVecs;
  Vec sums[Height][kColumns];

  // Calls visit(sum, row, first output) for each accumulator.
  template <class Visit>
  TRUESTEP_INLINE void each(Visit visit) {
    TRUESTEP_UNROLL for (int row = 0; row < Height; ++row) {
      TRUESTEP_UNROLL for (int c = 0; c < kColumns; ++c) visit(sums[row][c], row, c * kWidth);
    }
  }

  TRUESTEP_INLINE void clear() {
    each([](Vec& sum, int, int) { sum = Vec{}; });
  }

  // Adds input k of a chunk of sixteen; `inputs` is [Height][16].
  template <class F>
  TRUESTEP_INLINE void add(const float* inputs, const typename F::Element* const* panels, int k) {
    const auto input = [&](int row) { return splat(inputs[row * kLanes + k]); };
    const auto weight = [&](int c) { return F::read(panels[c / kPanelVecs], k, c % kPanelVecs * kWidth); };
    // Only the shorter side's operands fit in the registers that the sums leave.
    if constexpr (Height < kColumns) {
      Vec held[Height];
      TRUESTEP_UNROLL for (int row = 0; row < Height; ++row) held[row] = input(row);
      TRUESTEP_UNROLL for (int c = 0; c < kColumns; ++c) {
        const Vec w = weight(c);
        TRUESTEP_UNROLL for (int row = 0; row < Height; ++row) sums[row][c] =
            F::add(sums[row][c], held[row], w);
      }
    } else {
      Vec held[kColumns];
      TRUESTEP_UNROLL for (int c = 0; c < kColumns; ++c) held[c] = weight(c);
      TRUESTEP_UNROLL for (int row = 0; row < Height; ++row) {
        TRUESTEP_UNROLL for (int c = 0; c < kColumns; ++c) sums[row][c] =
            F::add(sums[row][c], inputs[row * kLanes + k], held[c], row);
      }
    }
  }

  // Adds `chunks` chunks. Before every 2 or 16 inputs, calls fetch(panels), which may prefetch.
  template <class F, int FetchEvery = 2, class Fetch>
  TRUESTEP_INLINE void add_chunks(const float* inputs, const typename F::Element** panels, int chunks,
                                  Fetch fetch) {
    for (int chunk = 0; chunk < chunks; ++chunk, inputs += (Height - 1) * kLanes) {
      if constexpr (FetchEvery == kLanes) fetch(panels);
      const float* const end = inputs + kLanes;
      _Pragma("GCC unroll 1") for (; inputs != end; inputs += 2) {
        if constexpr (FetchEvery == 2) fetch(panels);
        add<F>(inputs, panels, 0);
        add<F>(inputs, panels, 1);
        TRUESTEP_UNROLL for (int p = 0; p < Panels; ++p) panels[p] += 2 * kLanes;
      }
    }
  }
};

// A short tile takes more panels, so that enough independent sums hide the FMA's latency.
constexpr int panels_for(int height) {
  const int fit = kAccumulators / (height * kPanelVecs);
  return fit >= 4 ? 4 : fit >= 2 ? 2 : 1;
}

// Calls run.template operator()<Height>() for a height known only at run time.
template <int Height = kTileRows, class Run>
TRUESTEP_INLINE void with_height(int height, Run run) {
  if (height == Height) return run.template operator()<Height>();
  if constexpr (Height > 1) with_height<Height - 1>(height, run);
}

// Covers panels [first, last) with calls of run.template operator()<Panels>(panel), widest first.
template <int Panels, class Run>
TRUESTEP_INLINE void for_panels(int first, int last, Run run) {
  for (; first + Panels <= last; first += Panels) run.template operator()<Panels>(first);
  if constexpr (Panels > 1) for_panels<Panels / 2>(first, last, run);
}

// Writes a row in runs of 16, `stride` floats apart. A tile's rows are so interleaved, [width /
// 16][rows][16], that it reads one stream at fixed offsets.
__attribute__((noinline)) inline void pack_row(const float* row, int width, float scale, float* packed,
                                               size_t stride) {
  for_lanes(width, [&](int part, int i) {
    store(packed + i / kLanes * stride + part * kWidth, load_up_to(row + i, width - i) * scale);
  });
}

}  // namespace truestep::TRUESTEP_ISA
