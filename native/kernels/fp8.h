// FP8 weights. They are not linear in their codes, so the integer kernels cannot take them. A few inputs'
// weights at a time are widened into the L1 cache, where the float32 kernel multiplies every tile by them.
#pragma once

#include "kernels/e4m3.h"
#include "kernels/linear.h"

namespace truestep::TRUESTEP_ISA {

// A block is the inputs that share a scale: that float32, then words of four codes. Writes [16][16] floats.
TRUESTEP_INLINE void widen_fp8(const std::byte* block, int first_in_block, float* out) {
  const std::byte* const codes = block + (sizeof(float) + first_in_block) * kLanes;
  TRUESTEP_UNROLL for (int lane = 0; lane < kLanes; lane += kWidth) {
    const Vec scale = load(block + lane * sizeof(float));
    TRUESTEP_UNROLL for (int k = 0; k < kLanes; ++k) {
      const Bits words = load<Bits>(codes + (k / 4 * kLanes + lane) * sizeof(uint32_t));
      store(out + k * kLanes + lane, scaled_e4m3(words, k % 4, scale));
    }
  }
}

inline void multiply_fp8(const Product& product) {
  constexpr int kInputs = 64;  // their widened weights take 16 KB
  const Matrix& weight = *product.weight;
  alignas(64) float widened[kProductPanels][kInputs * kLanes];
  // One block spans all the inputs, so the float32 kernel starts at `widened` whatever its first input.
  Matrix floats = weight;
  floats.data = reinterpret_cast<const std::byte*>(widened);
  floats.panel_bytes = sizeof widened[0], floats.block_inputs = weight.inputs;
  Product part = product;
  part.weight = &floats, part.first_panel = 0, part.next = floats.data;
  part.first_next_input = part.last_next_input = 0;

  const std::byte* next = product.next;
  for (; part.first_input < product.last_input; part.first_input += kInputs) {
    part.last_input = min(part.first_input + kInputs, product.last_input);
    for (int k = part.first_input; k < part.last_input; k += kLanes, next += kLanes * kLanes) {
      const std::byte* const block = weight.block(product.first_panel, k);
      for (int p = 0; p < product.panels; ++p) {
        const size_t panel = p * weight.panel_bytes;
        for (int line = 0; line < kLanes * kLanes; line += 64) prefetch(next + panel + line);
        widen_fp8(block + panel, k % weight.block_inputs, widened[p] + (k - part.first_input) * kLanes);
      }
    }
    multiply_floats<Float32>(part);
  }
}

inline void unpack_fp8(const Matrix& weight, int row, float* out) {
  float widened[kLanes * kLanes];
  for (int k = 0; k < weight.inputs; ++k) {
    if (k % kLanes == 0) widen_fp8(weight.block(row / kLanes, k), k % weight.block_inputs, widened);
    out[k] = widened[k % kLanes * kLanes + row % kLanes];
  }
}

constexpr WeightFormat fp8_format() {
  WeightFormat format = float_format<Float32>("fp8");
  format.multiply = multiply_fp8, format.unpack_row = unpack_fp8;
  return format;
}

}  // namespace truestep::TRUESTEP_ISA
