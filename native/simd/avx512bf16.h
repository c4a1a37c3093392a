// AVX-512 with products of bfloat16 pairs: Zen 4, Sapphire Rapids and later. Only rounded.cpp uses them.
#pragma once

#include "simd/vectors512.h"
