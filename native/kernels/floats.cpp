// Compiled once for each width of vector. The linker keeps one copy of an inline function that several
// objects define, so code here stays in its own namespace and uses no standard containers or algorithms.
#include "kernels/attention.h"
#include "kernels/delta_net.h"
#include "kernels/fp8.h"
#include "kernels/linear.h"
#include "kernels/rowwise.h"

namespace truestep::TRUESTEP_ISA {

static_assert(kTileRows <= kMaxTileRows);

constexpr WeightFormat kFloatFormats[] = {float_format<Float32>("float32"),
                                          float_format<Float16>("float16"),
                                          float_format<Bfloat16>("bfloat16"),
                                          fp8_format(),
                                          {}};

extern const Kernels kKernels{
    .tile_rows = kTileRows,
    .formats = kFloatFormats,
    .add = add,
    .rms_norm = rms_norm,
    .layer_norm = layer_norm,
    .activate = activate,
    .rotate = rotate,
    .write_cache = write_cache,
    .attend = attend,
    .merge = merge,
    .finish = finish,
    .recur = recur,
    .soft_cap = soft_cap,
    .mask = mask,
    .all_finite = all_finite,
    .maximum = maximum,
    .find_above = find_above,
    .count_above = count_above,
    .exponentiate = exponentiate,
};

}  // namespace truestep::TRUESTEP_ISA
