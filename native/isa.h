#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace truestep {

// The tiers that this CPU can run, fastest first.
std::vector<Tier> supported_tiers();

// This CPU's instructions for matrix products that no tier uses.
std::vector<std::string> unused_features();

}  // namespace truestep
