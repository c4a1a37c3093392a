// Products of bfloat16 weights and inputs that are rounded to bfloat16, for `--dtype bfloat16`. It is
// compiled for CPUs with an instruction for that, and portably, under the same rules as floats.cpp.
#include "kernels/linear.h"

namespace truestep::TRUESTEP_ISA {

// The instruction flushes subnormals, and FMAs do not. Inputs and weights below this count as zero, so that
// no product or sum is ever subnormal. backends/native/weights.py applies it to the weights.
constexpr float kSmallest = 0x1p-50f;

// A word holds two consecutive inputs, or their weights. The second is added first, as the instruction does.
struct PairProducts : Float32 {
  static constexpr int kWordInputs = 2;

  static TRUESTEP_INLINE Vec add(Vec sum, Vec inputs, Vec weights) {
#ifdef __AVX512BF16__
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
    return sum;
#else
    sum = fma((Vec)((Bits)inputs & 0xffff0000u), (Vec)((Bits)weights & 0xffff0000u), sum);
    return fma((Vec)((Bits)inputs << 16), (Vec)((Bits)weights << 16), sum);
#endif
  }

  static TRUESTEP_INLINE Vec add(Vec sum, const float& inputs, Vec weights, int) {
    return add(sum, (Vec)(Bits{} + load<uint32_t>(&inputs)), weights);
  }
};

// To the nearest, and ties to even. A NaN stays one.
TRUESTEP_INLINE void store_rounded(std::byte* to, Vec x) {
  using Halves = uint16_t __attribute__((vector_size(sizeof(Vec) / 2)));
  const Bits bits = (Bits)x, nearest = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
  const Bits kept = x != x ? Bits{} + 0x7fc0u : max(x, -x) < kSmallest ? Bits{} : nearest;
  const Halves halves = __builtin_convertvector(kept, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

void pack_rounded(const Matrix& weight, const float* row, std::byte* packed, size_t stride) {
  for (int first = 0, inputs = weight.inputs; first < inputs; first += 2 * kLanes, packed += stride) {
    TRUESTEP_UNROLL for (int i = 0; i < 2 * kLanes; i += kWidth) {
      store_rounded(packed + 2 * i, load_up_to(row + first + i, inputs - first - i));
    }
  }
}

extern const WeightFormat kRounded{"bfloat16 by bfloat16", kTileRows,    2 * kLanes,
                                   kLanes * sizeof(float), pack_rounded, multiply_floats<PairProducts>,
                                   unpack_floats<Bfloat16>};

}  // namespace truestep::TRUESTEP_ISA
