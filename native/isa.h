#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace truestep {

// The tiers that this CPU can run and this build holds, fastest first.
std::vector<Tier> supported_tiers();

// The names of the tiers that this CPU could run, built or not, fastest first.
std::vector<std::string> runnable_tiers();

// This CPU's instructions for matrix products that no tier uses.
std::vector<std::string> unused_features();

}  // namespace truestep
