// Compiled once for each tier, under the same rules as floats.cpp. The names are those of backends/formats.py
// and backends/native/weights.py.
#include "kernels/formats.h"
#include "kernels/quantized.h"

namespace truestep::TRUESTEP_ISA {

constexpr WeightFormat kInt8By16 = quantized_format<Grouped<8, 16, false>>("int8 by 16");
constexpr WeightFormat kQ8By16 = quantized_format<Q8_0<16>>("Q8_0 by 16");

extern const WeightFormat kQuantized[] = {
    quantized_format<Grouped<4, 32, false>>("int4"),
    quantized_format<Grouped<4, 32, true>>("int4 with offsets"),
    quantized_format<Grouped<4, 16, false>>("int4 by 16"),
    quantized_format<Grouped<4, 16, true>>("int4 by 16 with offsets"),
    quantized_format<Grouped<8, 32, false>>("int8", &kInt8By16),
    quantized_format<Grouped<8, 32, true>>("int8 with offsets"),
    kInt8By16,
    quantized_format<Grouped<8, 16, true>>("int8 by 16 with offsets"),
    quantized_format<Q8_0<32>>("Q8_0", &kQ8By16),
    kQ8By16,
    quantized_format<Q4_0>("Q4_0"),
    quantized_format<Q4_1>("Q4_1"),
    quantized_format<Q5_0>("Q5_0"),
    quantized_format<Q5_1>("Q5_1"),
    quantized_format<Q2_K>("Q2_K"),
    quantized_format<Q3_K>("Q3_K"),
    quantized_format<Q4_K>("Q4_K"),
    quantized_format<Q5_K>("Q5_K"),
    quantized_format<Q6_K>("Q6_K"),
    quantized_format<IQ4_NL>("IQ4_NL"),
    quantized_format<IQ4_XS>("IQ4_XS"),
    quantized_format<MXFP4>("MXFP4"),
    quantized_format<NVFP4>("NVFP4"),
    quantized_format<INT4_ZERO>("INT4_ZERO"),
    {},
};

}  // namespace truestep::TRUESTEP_ISA
