// Products of 8-bit inputs and quantised weights. Sums within a group are exact integers, so only the scaling
// rounds, and it does so group by group, in order, on every instruction set.
//
// A group's codes are unpacked into registers once, and a whole tile of rows streams past them. So one loop
// serves a few rows and a prompt, and a format costs a prompt almost nothing to unpack.
#pragma once

#include "kernels/formats.h"

namespace truestep::TRUESTEP_ISA {

// Their sums take 16 KB, which leaves room in the L1 cache for their inputs and the weights.
constexpr int kQuantizedTileRows = 64;

// Inputs, rounded to bytes that share a scale.
template <int Group>
struct InputGroup {
  int8_t codes[Group];
  float scale;
  int32_t start;  // of the integer sums: it takes away what the codes' bias will add
  float total;    // of the rounded inputs, which the weights' offset multiplies
};

// What `dot` sees added to each weight. Sums in 16 bits may wrap on their way, but must end in range: at most
// 16 products with codes up to 16, or 8 with codes up to 32. So wider codes count from their middle.
template <class F>
constexpr int kBias = F::kBits == 8  ? kByteBias
                      : F::kBits > 4 ? 1 << (F::kBits - 1)
                                     : F::kZero;

// Sums over the lanes that differ in the bits of Mask. The values are whole numbers, or the bits are within a
// quartet, so the order is the same at any width.
template <int Mask, int Count>
TRUESTEP_INLINE void sum_across(Vec (&x)[Count]) {
  if constexpr (Mask != 0) {
    constexpr int kBit = Mask & -Mask;
    Vec others[Count];
    TRUESTEP_UNROLL for (int i = 0; i < Count; ++i) {
      if constexpr (kBit < kWidth) others[i] = swap_lanes(x[i], kBit);
      if constexpr (kBit >= kWidth) others[i] = x[i ^ kBit / kWidth];
    }
    TRUESTEP_UNROLL for (int i = 0; i < Count; ++i) x[i] += others[i];
    sum_across<Mask - kBit>(x);
  }
}

// The magnitude that a group's largest code stands for. For 8-bit weights, inputs 0, 1, 4 and 5 of an octet
// form a quartet, and so do the others. A quartet's positive inputs must round to at most 128 together, and
// likewise its negative ones: then their products with unsigned bytes add up in 16 bits.
template <bool Quartets, int Count>
TRUESTEP_INLINE float input_peak(const float* x) {
  Vec above[Count], below[Count];
  TRUESTEP_UNROLL for (int i = 0; i < Count; ++i) {
    // A NaN counts as Inf, which the scale then carries into every output.
    const Vec capped = min(load(x + i * kWidth), splat(kInfinity));
    above[i] = Quartets ? max(capped, Vec{}) : capped, below[i] = Quartets ? max(-capped, Vec{}) : -capped;
  }
  if constexpr (Quartets) sum_across<5>(above), sum_across<5>(below);
  Lanes peaks;
  TRUESTEP_UNROLL for (int i = 0; i < Count; ++i) {
    peaks.parts[i % kPanelVecs] = max(max(above[i], below[i]), peaks.parts[i % kPanelVecs]);
  }
  return peaks.largest();
}

template <int Group, bool Quartets, int Bias>
TRUESTEP_INLINE void round_group(const float* from, float peak, InputGroup<Group>& out) {
  constexpr int kCount = Group / kWidth;
  constexpr float kLargestCode = Quartets ? 126.9f : 127;  // rounding adds at most 2 to a quartet
  const float scale = peak * (1 / kLargestCode);
  const bool usable = peak > 1e-30f && peak < kInfinity;
  const Vec inverse = splat(kLargestCode / peak);
  Vec sums[kPanelVecs] = {};
  TRUESTEP_UNROLL for (int i = 0; i < kCount; ++i) {
    // Adding 1.5 * 2^23 rounds to an integer.
    const Vec rounded = usable ? fma(load(from + i * kWidth), inverse, splat(0x1.8p23f)) - 0x1.8p23f : Vec{};
    store_bytes(out.codes + i * kWidth, __builtin_convertvector(rounded, Ints));
    sums[i % kPanelVecs] += rounded;
  }
  sum_across<13>(sums);  // leaves apart the first two inputs of each quad and the last two
  const int low = sums[0][0], high = sums[0][2];
  out.scale = scale;
  constexpr bool kWideStart = kWideSums || Quartets;  // with 8-bit weights, it joins sums that are widened
  out.start = kWideStart ? -Bias * (low + high) : (-Bias * low & 0xffff) | -Bias * high << 16;
  out.total = scale * (low + high);
}

template <int Group, bool Quartets, int Bias>
void round_inputs(const Matrix& weight, const float* row, std::byte* packed, size_t stride) {
  const int32_t* const order = weight.order;
  const float* const scales = weight.input_scales;
  // A group's peak and then its codes are one long chain of instructions. In two passes, groups overlap.
  constexpr int kBatch = 16;
  for (int first = 0, inputs = weight.inputs; first < inputs; first += kBatch * Group) {
    const int groups = min(kBatch, ceil_div(inputs - first, Group)), count = groups * Group;
    const float* from = row + first;
    alignas(64) float gathered[kBatch * Group];
    if (order || first + count > inputs) {
      for (int i = 0; i < count; ++i) {
        const int input = first + i >= inputs ? -1 : order ? order[first + i] : first + i;
        gathered[i] = input < 0 ? 0 : scales ? row[input] * scales[input] : row[input];
      }
      from = gathered;
    } else if (scales) {
      for (int i = 0; i < count; i += kWidth) store(gathered + i, load(from + i) * load(scales + first + i));
      from = gathered;
    }
    float peaks[kBatch];
    for (int i = 0; i < groups; ++i) {
      __builtin_prefetch(packed + i * stride + sizeof(InputGroup<Group>), 1);
      peaks[i] = input_peak<Quartets, Group / kWidth>(from + i * Group);
    }
    for (int i = 0; i < groups; ++i, packed += stride) {
      round_group<Group, Quartets, Bias>(from + i * Group, peaks[i],
                                         *reinterpret_cast<InputGroup<Group>*>(packed));
    }
  }
}

// One group of some vectors of outputs, unpacked.
template <class F, int Columns>
struct HeldGroup {
  static constexpr int kQuads = F::kGroup / 4;
  using Inputs = InputGroup<F::kGroup>;

  Bits codes[Columns][kQuads];
  Vec scales[Columns], offsets[Columns];

  TRUESTEP_INLINE void read(int column, Block block, unsigned group) {
    TRUESTEP_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      codes[column][quad] = F::codes(block, group, quad) ^ (F::kBits == 8 ? kByteBias * 0x01010101u : 0);
    }
    scales[column] = F::scale(block, group);
    if constexpr (F::kOffsets) {
      offsets[column] = F::offset(block, group);
      constexpr float kMoved = F::kBits == 8 ? 0 : kBias<F> - F::kZero;
      if (kMoved != 0) offsets[column] = fma(scales[column], splat(kMoved), offsets[column]);
    }
  }

  template <int Rows>
  TRUESTEP_INLINE void dots(const Inputs* x, Ints (&sums)[Rows][Columns]) const {
    const auto each = [](auto visit) TRUESTEP_INLINED {
      TRUESTEP_UNROLL for (int row = 0; row < Rows; ++row) {
        TRUESTEP_UNROLL for (int c = 0; c < Columns; ++c) visit(row, c);
      }
    };
    each([&](int row, int c) { sums[row][c] = Ints{} + (kBias<F> ? x[row].start : 0); });
#ifdef TRUESTEP_DOTS_TWO_ROWS
    if constexpr (Rows == 2) {
      TRUESTEP_UNROLL for (int c = 0; c < Columns; ++c)
          dot_two_rows(sums[0][c], sums[1][c], codes[c], x[0].codes, x[1].codes);
      return;
    }
#endif
    if constexpr (F::kBits == 8 && !kWideSums) {
      TRUESTEP_UNROLL for (int quad = 0; quad < kQuads; quad += 2) {
        each([&](int row, int c) {
          const Ints first = dot(Ints{}, codes[c][quad], x[row].codes, quad);
          sums[row][c] += widen(dot(first, codes[c][quad + 1], x[row].codes, quad + 1));
        });
      }
    } else {
      TRUESTEP_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
        each([&](int row, int c) { sums[row][c] = dot(sums[row][c], codes[c][quad], x[row].codes, quad); });
      }
      each([&](int row, int c) { sums[row][c] = widen(sums[row][c]); });
    }
  }

  template <int Rows>
  TRUESTEP_INLINE void add(const Inputs* __restrict x, float* __restrict sums) const {
    Ints whole[Rows][Columns];
    dots(x, whole);
    TRUESTEP_UNROLL for (int row = 0; row < Rows; ++row) {
      TRUESTEP_UNROLL for (int c = 0; c < Columns; ++c) {
        float* const at = sums + row * kProductOutputs + c * kWidth;
        Vec sum = fma(__builtin_convertvector(whole[row][c], Vec), scales[c] * x[row].scale, load(at));
        if constexpr (F::kOffsets) sum = fma(offsets[c], splat(x[row].total), sum);
        store(at, sum);
      }
    }
  }
};

// Adds the product's inputs to one tile's sums, for vectors [first, last) of its outputs.
template <class F, int Columns>
__attribute__((noinline)) void multiply_columns(const Product& product, unsigned first, unsigned last,
                                                const std::byte* packed, int rows, const std::byte* next,
                                                float* sums) {
  const Matrix weight = *product.weight;
  const unsigned block_groups = weight.block_inputs / F::kGroup,
                 first_group = product.first_input / F::kGroup;
  const int step = ceil_div(weight.block_bytes, block_groups);
  const auto* x = reinterpret_cast<const InputGroup<F::kGroup>*>(packed) + first_group * rows;
  const std::byte* block = weight.block(product.first_panel, product.first_input);
  unsigned group = first_group % block_groups;
  for (int left = ceil_div(product.last_input, F::kGroup) - first_group; left;
       --left, x += rows, next += step) {
    for (unsigned column = first; column < last; column += Columns) {
      HeldGroup<F, Columns> held;
      TRUESTEP_UNROLL for (unsigned c = 0; c < Columns; ++c) {
        const size_t panel = (column + c) / kPanelVecs * weight.panel_bytes;
        const int lane = (column + c) % kPanelVecs * kWidth;
        for (int line = 0; lane == 0 && line < step; line += 64) prefetch(next + panel + line);
        held.read(c, {block + panel, lane, weight.half_scales}, group);
      }
      int row = 0;
      if constexpr (kRowsAtOnce > 1) {
        for (; row + kRowsAtOnce <= rows; row += kRowsAtOnce) {
          held.template add<kRowsAtOnce>(x + row, sums + row * kProductOutputs + column * kWidth);
        }
      }
      _Pragma("GCC unroll 1") for (; row < rows; ++row) {
        held.template add<1>(x + row, sums + row * kProductOutputs + column * kWidth);
      }
    }
    if (++group == block_groups) group = 0, block += weight.block_bytes;
  }
}

// One row shares its unpacking with no other. With a block's groups unrolled, their places and shifts are
// constants. Panels stay innermost: each is a stream from memory, and one stream alone is far slower.
template <class F>
__attribute__((noinline)) void multiply_row(const Product& product, float* sums) {
  constexpr int kGroups = F::kBlockInputs / F::kGroup, kBytes = F::kBlockBytes * kLanes,
                kStep = kBytes / kGroups;
  const auto* x =
      reinterpret_cast<const InputGroup<F::kGroup>*>(product.packed) + product.first_input / F::kGroup;
  const std::byte *block = product.weight->block(product.first_panel, product.first_input),
                  *next = product.next;
  const size_t panel_bytes = product.weight->panel_bytes;
  const int panels = product.panels;
  for (int left = (product.last_input - product.first_input) / F::kBlockInputs; left;
       --left, block += kBytes) {
    TRUESTEP_UNROLL for (int group = 0; group < kGroups; ++group, next += kStep) {
      const InputGroup<F::kGroup> inputs = *x++;
      _Pragma("GCC unroll 1") for (int panel = 0; panel < panels; ++panel) {
        TRUESTEP_UNROLL for (int line = 0; line < kStep; line += 64)
            prefetch(next + panel * panel_bytes + line);
        TRUESTEP_UNROLL for (int lane = 0; lane < kLanes; lane += kWidth) {
          HeldGroup<F, 1> held;
          held.read(0, {block + panel * panel_bytes, lane, false}, group);
          held.template add<1>(&inputs, sums + panel * kLanes + lane);
        }
      }
    }
  }
}

template <class F>
void multiply_codes(const Product& product) {
  const int columns = product.panels * kPanelVecs, whole = columns - columns % kHeldColumns;
  float* sums = product.sums;
  for (int tile = product.first_tile; tile < product.last_tile; ++tile) {
    const int rows = product.tiling.height(tile);
    const std::byte* packed = product.packed + product.tiling.first_row(tile) * product.packed_row_bytes;
    if (product.first_input == 0) std::memset(sums, 0, rows * kProductOutputs * sizeof(float));
    if constexpr (kWidth >= 8 && requires { F::kBlockBytes; }) {  // narrower vectors would take too much code
      if (product.tiling.rows == 1) return multiply_row<F>(product, sums);
    }
    multiply_columns<F, kHeldColumns>(product, 0, whole, packed, rows, product.next, sums);
    if constexpr (kPanelVecs % kHeldColumns != 0) {
      if (whole < columns) multiply_columns<F, 1>(product, whole, columns, packed, rows, product.next, sums);
    }
    sums += rows * kProductOutputs;
  }
}

template <class F>
void unpack_codes(const Matrix& weight, int row, float* out) {
  const int own = row % kWidth;
  for (int first = 0; first < weight.inputs; first += F::kGroup) {
    const Block block{weight.block(row / kLanes, first), row % kLanes - own, weight.half_scales};
    const int group = first % weight.block_inputs / F::kGroup;
    const float scale = F::scale(block, group)[own];
    uint32_t word = 0;
    for (int i = 0; i < min(F::kGroup, weight.inputs - first); ++i, word >>= 8) {
      if (i % 4 == 0) word = F::codes(block, group, i / 4)[own];
      float value = (static_cast<int8_t>(word) - F::kZero) * scale;
      if constexpr (F::kOffsets) value += F::offset(block, group)[own];
      const int input = weight.order ? weight.order[first + i] : first + i;
      out[input] = weight.input_scales ? value * weight.input_scales[input] : value;
    }
  }
}

template <class F>
constexpr WeightFormat quantized_format(const char* name, const WeightFormat* finer = nullptr) {
  return {name,
          kQuantizedTileRows,
          F::kGroup,
          sizeof(InputGroup<F::kGroup>),
          round_inputs<F::kGroup, F::kBits == 8, kBias<F>>,
          multiply_codes<F>,
          unpack_codes<F>,
          finer};
}

}  // namespace truestep::TRUESTEP_ISA
