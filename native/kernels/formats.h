// How each quantised format is read. ggml's blocks keep their bytes, so a field is found by its offset in the
// file's block. backends/formats.py describes the same blocks, and interleaves them.
#pragma once

#include "kernels/e4m3.h"
#include "kernels/vector.h"

namespace truestep::TRUESTEP_ISA {

// A block of kWidth outputs, one in each lane.
struct Block {
  const std::byte* data;
  int lane;
  bool half_scales;

  template <class T>
  TRUESTEP_INLINE const T* field(int at) const {
    return reinterpret_cast<const T*>(data + at * kLanes + lane * sizeof(T));
  }
  TRUESTEP_INLINE Bits word(int at) const { return load<Bits>(field<uint32_t>(at)); }
  TRUESTEP_INLINE Vec half(int at) const { return load_halves(field<uint16_t>(at)); }
  TRUESTEP_INLINE Vec real(int at) const { return load(field<float>(at)); }

  template <class T>
  TRUESTEP_INLINE Bits narrow(int at) const {
    Bits widened{};
    for (int i = 0; i < kWidth; ++i) widened[i] = field<T>(at)[i];
    return widened;
  }

  // `count` bits of each of the four bytes at `at`, from bit `shift` on.
  TRUESTEP_INLINE Bits bits(int at, int shift, int count) const {
    return word(at) >> shift & 0x01010101u * ((1 << count) - 1);
  }

  // The same of one byte, in a field of words that begins at a multiple of four.
  TRUESTEP_INLINE Bits byte(int at, int shift = 0, int count = 8) const {
    return word(at & ~3) >> ((at & 3) * 8 + shift) & ((1 << count) - 1);
  }
};

TRUESTEP_INLINE Vec to_floats(Bits x) { return __builtin_convertvector((Ints)x, Vec); }

// A weight is (code - Zero) * scale + offset. Codes of 8 bits are signed, and the others are not. A format
// has:
//   codes(block, group, quad): for inputs 4 * quad to 4 * quad + 3 of one of the block's groups, a byte each
//   scale(block, group), and with Offsets, offset(block, group)
// One that states kBlockInputs and kBlockBytes also gets `multiply_row`, which takes longer to compile.
template <int CodeBits, int Zero, int Group, bool Offsets = false>
struct Traits {
  static constexpr int kBits = CodeBits, kZero = Zero, kGroup = Group;
  static constexpr bool kOffsets = Offsets;
};

// GPTQ, AWQ, and weights that we round. A block is the inputs that share a scale, and may span several
// groups: any offset, the scale, then the codes. A word of nibbles holds one quad in its low ones, and the
// next above.
template <int CodeBits, int Group, bool Offsets>
struct Grouped : Traits<CodeBits, CodeBits == 4 ? 8 : 0, Group, Offsets> {
  static constexpr int kScaleAt = Offsets ? 4 : 0;

  static TRUESTEP_INLINE Bits codes(Block b, int group, int quad) {
    const int at = kScaleAt + (b.half_scales ? 2 : 4) + group * Group * CodeBits / 8;
    return CodeBits == 8 ? b.word(at + 4 * quad) : b.bits(at + quad / 2 * 4, quad % 2 * 4, 4);
  }
  static TRUESTEP_INLINE Vec scale(Block b, int) {
    return b.half_scales ? b.half(kScaleAt) : b.real(kScaleAt);
  }
  static TRUESTEP_INLINE Vec offset(Block b, int) { return b.real(0); }
};

// 16 bytes, whose low nibbles come first.
TRUESTEP_INLINE Bits nibbles(Block b, int at, int quad) { return b.bits(at + quad % 4 * 4, quad / 4 * 4, 4); }

// The same, after a word of fifth bits. The packer moves each quad's to one bit of that word's four bytes.
TRUESTEP_INLINE Bits five_bits(Block b, int at, int quad) {
  return nibbles(b, at + 4, quad) | b.bits(at, quad, 1) << 4;
}

template <int Group>
struct Q8_0 : Traits<8, 0, Group> {
  static TRUESTEP_INLINE Bits codes(Block b, int group, int quad) {
    return b.word(2 + group % (32 / Group) * Group + 4 * quad);
  }
  static TRUESTEP_INLINE Vec scale(Block b, int) { return b.half(0); }
};

struct Q4_0 : Traits<4, 8, 32> {
  static TRUESTEP_INLINE Bits codes(Block b, int, int quad) { return nibbles(b, 2, quad); }
  static TRUESTEP_INLINE Vec scale(Block b, int) { return b.half(0); }
};

struct Q4_1 : Traits<4, 0, 32, true> {
  static TRUESTEP_INLINE Bits codes(Block b, int, int quad) { return nibbles(b, 4, quad); }
  static TRUESTEP_INLINE Vec scale(Block b, int) { return b.half(0); }
  static TRUESTEP_INLINE Vec offset(Block b, int) { return b.half(2); }
};

// A scale, a byte for the code that means zero, then nibbles. It gives the bits of `Grouped` with offsets.
struct INT4_ZERO : Traits<4, 8, 32, true> {
  static TRUESTEP_INLINE Bits codes(Block b, int, int quad) { return nibbles(b, 3, quad); }
  static TRUESTEP_INLINE Vec scale(Block b, int) { return b.half(0); }
  static TRUESTEP_INLINE Vec offset(Block b, int) { return -to_floats(b.narrow<int8_t>(2)) * b.half(0); }
};

struct Q5_0 : Traits<5, 16, 32> {
  static TRUESTEP_INLINE Bits codes(Block b, int, int quad) { return five_bits(b, 2, quad); }
  static TRUESTEP_INLINE Vec scale(Block b, int) { return b.half(0); }
};

struct Q5_1 : Traits<5, 0, 32, true> {
  static TRUESTEP_INLINE Bits codes(Block b, int, int quad) { return five_bits(b, 4, quad); }
  static TRUESTEP_INLINE Vec scale(Block b, int) { return b.half(0); }
  static TRUESTEP_INLINE Vec offset(Block b, int) { return b.half(2); }
};

// For groups of 16: each 32 bytes hold four runs of 32 codes, from their lowest bits up.
TRUESTEP_INLINE Bits two_bits(Block b, int at, int group, int quad) {
  return b.bits(at + group / 8 * 32 + group % 2 * 16 + 4 * quad, group % 8 / 2 * 2, 2);
}

struct Q2_K : Traits<2, 0, 16, true> {
  static TRUESTEP_INLINE Bits codes(Block b, int group, int quad) { return two_bits(b, 16, group, quad); }
  static TRUESTEP_INLINE Vec scale(Block b, int group) { return b.half(80) * to_floats(b.byte(group, 0, 4)); }
  static TRUESTEP_INLINE Vec offset(Block b, int group) {
    return -b.half(82) * to_floats(b.byte(group, 4, 4));
  }
};

struct Q3_K : Traits<3, 4, 16> {
  static TRUESTEP_INLINE Bits codes(Block b, int group, int quad) {
    return two_bits(b, 32, group, quad) | b.bits(group % 2 * 16 + 4 * quad, group / 2, 1) << 2;
  }
  static TRUESTEP_INLINE Vec scale(Block b, int group) {
    const Bits low = b.byte(96 + group % 8, group / 8 * 4, 4),
               high = b.byte(104 + group % 4, group / 4 * 2, 2);
    return b.half(108) * to_floats((low | high << 4) - 32);
  }
};

// Eight scales and eight minima of six bits. The first four of each have a byte, whose top bits go to the
// others.
struct SixBitScales {
  static TRUESTEP_INLINE Vec six_bits(Block b, int kind, int group) {
    if (group < 4) return to_floats(b.byte(4 + 4 * kind + group, 0, 6));
    return to_floats(b.byte(8 + group, 4 * kind, 4) | b.byte(4 * kind + group, 6, 2) << 4);
  }
  static TRUESTEP_INLINE Vec scale(Block b, int group) { return b.half(0) * six_bits(b, 0, group); }
  static TRUESTEP_INLINE Vec offset(Block b, int group) { return -b.half(2) * six_bits(b, 1, group); }
};

struct Q4_K : Traits<4, 0, 32, true>, SixBitScales {
  static constexpr int kBlockInputs = 256, kBlockBytes = 144;
  static TRUESTEP_INLINE Bits codes(Block b, int group, int quad) {
    return b.bits(16 + group / 2 * 32 + 4 * quad, group % 2 * 4, 4);
  }
};

struct Q5_K : Traits<5, 0, 32, true>, SixBitScales {
  static constexpr int kBlockInputs = 256, kBlockBytes = 176;
  static TRUESTEP_INLINE Bits codes(Block b, int group, int quad) {
    return b.bits(48 + group / 2 * 32 + 4 * quad, group % 2 * 4, 4) | b.bits(16 + 4 * quad, group, 1) << 4;
  }
};

struct Q6_K : Traits<6, 32, 16> {
  static constexpr int kBlockInputs = 256, kBlockBytes = 210;
  static TRUESTEP_INLINE Bits codes(Block b, int group, int quad) {
    const Bits low = b.bits(group / 8 * 64 + group % 4 * 16 + 4 * quad, group % 8 / 4 * 4, 4);
    return low | two_bits(b, 128, group, quad) << 4;
  }
  static TRUESTEP_INLINE Vec scale(Block b, int group) {
    return b.half(208) * to_floats((Bits)((Ints)(b.word(192 + group / 4 * 4) << (24 - group % 4 * 8)) >> 24));
  }
};

constexpr int8_t kIq4Levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

struct IQ4_NL : Traits<8, 0, 32> {
  static TRUESTEP_INLINE Bits codes(Block b, int, int quad) {
    return look_up(kIq4Levels, nibbles(b, 2, quad));
  }
  static TRUESTEP_INLINE Vec scale(Block b, int) { return b.half(0); }
};

struct IQ4_XS : Traits<8, 0, 32> {
  static TRUESTEP_INLINE Bits codes(Block b, int group, int quad) {
    return look_up(kIq4Levels, nibbles(b, 8 + 16 * group, quad));
  }
  static TRUESTEP_INLINE Vec scale(Block b, int group) {
    const Bits low = b.word(4) >> 4 * group & 15, high = b.narrow<uint16_t>(2) >> 2 * group & 3;
    return b.half(0) * to_floats((low | high << 4) - 32);
  }
};

// Twice the values of a 4-bit float, plus 16.
constexpr int8_t kFp4Levels[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};

struct MXFP4 : Traits<5, 16, 32> {
  static constexpr int kBlockInputs = 32, kBlockBytes = 17;
  static TRUESTEP_INLINE Bits codes(Block b, int, int quad) {
    return look_up(kFp4Levels, nibbles(b, 1, quad));
  }
  // 2 ^ (exponent - 128), of which the least two are subnormal.
  static TRUESTEP_INLINE Vec scale(Block b, int) {
    const Bits exponent = b.narrow<uint8_t>(0);
    return (Vec)(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
  }
};

// The matrix's factor, eight E4M3 scales, then eight bytes for each group, whose low nibbles come first.
struct NVFP4 : Traits<5, 16, 16> {
  static TRUESTEP_INLINE Bits codes(Block b, int group, int quad) {
    return look_up(kFp4Levels, b.bits(12 + 8 * group + quad % 2 * 4, quad / 2 * 4, 4));
  }
  static TRUESTEP_INLINE Vec scale(Block b, int group) {
    return scaled_e4m3(b.word(4 + group / 4 * 4), group % 4, b.real(0));
  }
};

}  // namespace truestep::TRUESTEP_ISA
