#pragma once

#include <vector>

#include "kernels.h"

namespace truestep {

// The kernels that this CPU can run, fastest first.
std::vector<const Kernels*> supported_kernels();

// Of the files that this was built from.
const char* source_hash();

}  // namespace truestep
