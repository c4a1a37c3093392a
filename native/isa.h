#pragma once

#include <vector>

#include "kernels.h"

namespace truestep {

// The kernels that this CPU can run, fastest first.
std::vector<const Kernels*> supported_kernels();

}  // namespace truestep
