// Products of 8-bit inputs and 8- or 4-bit weights. Sums within a block are exact integers, so only the
// scaling rounds, and it does so block by block, in order, on every instruction set.
#pragma once

#include "kernels/tile.h"

namespace truestep::TRUESTEP_ISA {

TRUESTEP_INLINE Bits splat_word(const void* from) { return Bits{} + load<uint32_t>(from); }

// The instructions multiply by code + bias, so the sums start at -bias * the sum of the inputs.
template <bool Nibbles>
constexpr int kCodeBias = Nibbles ? 8 : kByteBias;

// The least peak that keeps the magnitudes of inputs 0, 1, 4 and 5 of each octet, and those of 2, 3, 6 and 7,
// within a sum of 255 once rounded. Their products with bytes then add up in 16 bits.
TRUESTEP_INLINE float quartet_peak(const float* magnitudes, int size) {
  float largest = 0;
  for (const float* octet = magnitudes; octet < magnitudes + size; octet += 8) {
    for (const float* m = octet; m < octet + 4; m += 2) {
      const float sum = (m[0] + m[4]) + (m[1] + m[5]);
      largest = sum > largest ? sum : largest;
    }
  }
  return largest * (127.0f / 253);
}

TRUESTEP_INLINE void quantize_block(const float* x, int count, int size, bool nibbles, InputBlock& block) {
  Lanes peaks, sums;
  float magnitudes[InputBlock::kCodes];
  for_lanes(size, [&](int part, int i) {
    const Vec magnitude = (Vec)((Bits)load_up_to(x + i, count - i) & 0x7fffffffu);
    std::memcpy(magnitudes + i, &magnitude, sizeof magnitude);
    // A NaN counts as Inf, which the scale then carries into every output.
    peaks.parts[part] = max(min(magnitude, splat(kInfinity)), peaks.parts[part]);
  });
  const float largest = peaks.largest(), least = nibbles ? 0 : quartet_peak(magnitudes, size);
  const float peak = least > largest ? least : largest, inverse = peak > 1e-30f ? 127 / peak : 0;
  uint32_t words[InputBlock::kCodes];
  for_lanes(size, [&](int part, int i) {
    // Adding 1.5 * 2^23 rounds to an integer, which is left in the low bits.
    const Vec shifted = fma(load_up_to(x + i, count - i), splat(inverse), splat(0x1.8p23f));
    std::memcpy(words + i, &shifted, sizeof shifted);
    sums.parts[part] += shifted - 0x1.8p23f;
  });
  for (int i = 0; i < size; ++i) block.codes[i] = words[i];
  const float sum = peak < kInfinity ? sums.sum() : 0;
  block.scale = peak * (1.0f / 127);
  block.start = -(nibbles ? kCodeBias<true> : kCodeBias<false>)*static_cast<int>(sum) & kStartMask;
  block.total = block.scale * sum;
}

// Lays a tile's rows out as [block][row].
inline void quantize_rows(const Matrix& weight, Rows tile, InputBlock* packed) {
  const int size = weight.block_inputs();
  const bool nibbles = weight.format == Format::kInt4;
  for (int row = 0; row < tile.count; ++row) {
    for (int first = 0, block = 0; first < tile.width; first += size, ++block) {
      const int count = min(size, tile.width - first);
      float gathered[InputBlock::kCodes];
      for (int i = 0; weight.order && i < count; ++i) gathered[i] = tile[row][weight.order[first + i]];
      const float* x = weight.order ? gathered : tile[row] + first;
      InputBlock& out = packed[block * tile.count + row];
      // The constants let the common case unroll.
      count == 32 ? quantize_block(x, 32, 32, nibbles, out) : quantize_block(x, count, size, nibbles, out);
    }
  }
}

TRUESTEP_INLINE Vec read_scales(const Matrix& weight, const std::byte* panel, int group, int lane) {
  const int index = group * kLanes + lane;
  if (weight.half_scales) return load_halves(reinterpret_cast<const uint16_t*>(panel) + index);
  return load(reinterpret_cast<const float*>(panel) + index);
}

TRUESTEP_INLINE Vec read_offsets(const Matrix& weight, const std::byte* panel, int group, int lane) {
  return load(reinterpret_cast<const float*>(panel + weight.offsets_at) + group * kLanes + lane);
}

template <bool Nibbles>
struct Codes {
  // Integer and float sums each take half the accumulators.
  static constexpr int kRowCost = 2;
  static constexpr int kOctetBytes = Nibbles ? 64 : 128;  // of eight inputs in a panel
  template <int Panels>
  static constexpr int kStreams = Panels * kOctetBytes / 64 + 1;

  static int fetches(const Matrix& weight) { return round_up(weight.inputs, weight.block_inputs()) / 8; }

  // The codes of inputs 0 to 3 or 4 to 7 of an octet, four to a lane.
  static TRUESTEP_INLINE Bits read(const std::byte* octet, int half, int lane) {
    if (Nibbles) return load<Bits>(octet + 4 * lane) >> 4 * half & 0x0f0f0f0fu;
    return load<Bits>(octet + 64 * half + 4 * lane);
  }

  template <int Height, int Panels, class Fetch>
  static TRUESTEP_INLINE void accumulate(Tile<Height, Panels>& tile, const Matrix weight,
                                         const std::byte* first_panel, const std::byte* packed, Fetch fetch) {
    constexpr int kColumns = Tile<Height, Panels>::kColumns;
    const auto panel = [&](int column) { return first_panel + column / kPanelVecs * weight.panel_bytes; };
    const auto lane = [](int column) { return column % kPanelVecs * kWidth; };
    const auto* inputs = reinterpret_cast<const InputBlock*>(packed);
    const int size = weight.block_inputs();
    size_t octet = weight.codes_at;
    for (int k = 0, group = 0, group_end = weight.group; k < weight.inputs; k += size, inputs += Height) {
      if (k == group_end) ++group, group_end += weight.group;
      Ints dots[Height][kColumns];
      tile.each([&](Vec&, int row, int i) { dots[row][i / kWidth] = (Ints)splat_word(&inputs[row].start); });
      _Pragma("GCC unroll 1") for (int j = 0; j < size; j += 8, octet += kOctetBytes) {
        fetch();
        const auto x = [&](int row, int half) { return splat_word(inputs[row].codes + j + 4 * half); };
        const auto codes = [&](int c, int half) { return read(panel(c) + octet, half, lane(c)); };
        if constexpr (Nibbles) {
          TRUESTEP_UNROLL for (int half = 0; half < 2; ++half) {
            Bits held[kColumns];
            TRUESTEP_UNROLL for (int c = 0; c < kColumns; ++c) held[c] = codes(c, half);
            tile.each([&](Vec&, int row, int i) {
              dots[row][i / kWidth] = dot_nibbles(dots[row][i / kWidth], held[i / kWidth], x(row, half));
            });
          }
        } else {
          TRUESTEP_UNROLL for (int c = 0; c < kColumns; ++c) {
            const Bits low = codes(c, 0), high = codes(c, 1);
            TRUESTEP_UNROLL for (int row = 0; row < Height; ++row) {
              dots[row][c] = dot_bytes(dots[row][c], low, x(row, 0), high, x(row, 1));
            }
          }
        }
      }
      Vec scales[kColumns];
      TRUESTEP_UNROLL for (int c = 0; c < kColumns; ++c) scales[c] =
          read_scales(weight, panel(c), group, lane(c));
      tile.each([&](Vec& sum, int row, int i) {
        const Ints whole = dots[row][i / kWidth];
        const Vec dot = __builtin_convertvector(Nibbles ? widen_nibble_sums(whole) : whole, Vec);
        sum = fma(dot, scales[i / kWidth] * inputs[row].scale, sum);
      });
      if (!weight.offsets_at) continue;
      tile.each([&](Vec& sum, int row, int i) {
        sum = fma(read_offsets(weight, panel(i / kWidth), group, lane(i / kWidth)), splat(inputs[row].total),
                  sum);
      });
    }
  }

  static float value(const Matrix& weight, const std::byte* panel, int k, int lane) {
    const int first = lane - lane % kWidth, own = lane % kWidth, group = k / weight.group;
    const uint32_t word = read(panel + weight.codes_at + k / 8 * kOctetBytes, k / 4 % 2, first)[own];
    const int code = static_cast<int8_t>(word >> k % 4 * 8) - (Nibbles ? 8 : 0);
    const float scaled = code * read_scales(weight, panel, group, first)[own];
    return weight.offsets_at ? scaled + read_offsets(weight, panel, group, first)[own] : scaled;
  }
};

}  // namespace truestep::TRUESTEP_ISA
