// Compiled once for each instruction set. The linker keeps one copy of an inline function that several
// objects define, so code here stays in its own namespace and uses no standard containers or algorithms.
#include "kernels/attention.h"
#include "kernels/delta_net.h"
#include "kernels/linear.h"
#include "kernels/rowwise.h"

#define TRUESTEP_QUOTE(name) #name
#define TRUESTEP_NAME(name) TRUESTEP_QUOTE(name)

namespace truestep::TRUESTEP_ISA {

static_assert(kTileRows <= kMaxTileRows);

extern const Kernels kKernels{
    .name = TRUESTEP_NAME(TRUESTEP_ISA),
    .tile_rows = kTileRows,
    .pack = pack,
    .multiply = multiply,
    .unpack_row = unpack_row,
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
    .count_above = count_above,
    .exponentiate = exponentiate,
};

}  // namespace truestep::TRUESTEP_ISA
