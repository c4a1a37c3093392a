#include "isa.h"

#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#define TRUESTEP_DECLARE(tier)            \
  namespace tier {                        \
  extern const Kernels kKernels;          \
  extern const WeightFormat kQuantized[]; \
  extern const WeightFormat kRounded;     \
  }

namespace truestep {

TRUESTEP_DECLARE(portable)
TRUESTEP_DECLARE(avx2)
TRUESTEP_DECLARE(avxvnni)
TRUESTEP_DECLARE(avx512bw)
TRUESTEP_DECLARE(avx512)
TRUESTEP_DECLARE(avx512bf16)
TRUESTEP_DECLARE(neon)
TRUESTEP_DECLARE(i8mm)

namespace {

struct Cpu {
  std::vector<Tier> tiers;
  std::vector<std::string> runnable, unused;
};

// TRUESTEP_BUILT has the tiers' names, each between spaces.
constexpr bool is_built(std::string_view name) {
  return std::string_view(TRUESTEP_BUILT).find(name) != std::string_view::npos;
}

// A macro, because the kernels of a tier that was left out must not be named outside a discarded statement.
#define TRUESTEP_OFFER(cpu, tier, floats, rounded)                               \
  do {                                                                           \
    cpu.runnable.push_back(#tier);                                               \
    if constexpr (is_built(" " #tier " ")) {                                     \
      cpu.tiers.push_back({#tier, floats::kKernels, tier::kQuantized, rounded}); \
    }                                                                            \
  } while (false)

#if defined(__x86_64__)

Cpu detect() {
#if defined(TRUESTEP_EMULATE)
  constexpr bool kEmulated = true;
#else
  constexpr bool kEmulated = false;
#endif
  // Not every compiler knows the newer features by name.
  unsigned leaf_edx = 0, subleaf_eax = 0, ignored;
  __get_cpuid_count(7, 0, &ignored, &ignored, &ignored, &leaf_edx);
  __get_cpuid_count(7, 1, &subleaf_eax, &ignored, &ignored, &ignored);
  // Every CPU with these two has F16C as well.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512vl");
  Cpu cpu;
  if (kEmulated || (has_avx512 && __builtin_cpu_supports("avx512vnni"))) {
    const bool has_bf16 = kEmulated || subleaf_eax >> 5 & 1;
    TRUESTEP_OFFER(cpu, avx512, avx512bw, has_bf16 ? &avx512bf16::kRounded : nullptr);
  }
  if (kEmulated || has_avx512) TRUESTEP_OFFER(cpu, avx512bw, avx512bw, nullptr);
  if (kEmulated || (has_avx2 && subleaf_eax >> 4 & 1)) TRUESTEP_OFFER(cpu, avxvnni, avx2, nullptr);
  if (has_avx2) TRUESTEP_OFFER(cpu, avx2, avx2, nullptr);
  if (!has_avx2 && __builtin_cpu_supports("avx")) cpu.unused.push_back("AVX");
  if (leaf_edx >> 25 & 1) cpu.unused.push_back("AMX");
  return cpu;
}

#elif defined(__aarch64__)

Cpu detect() {
#if defined(__linux__)
  const unsigned long first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);
  const bool has_sdot = first >> 20 & 1, has_sve = first >> 22 & 1;
  const bool has_i8mm = second >> 13 & 1, has_bf16 = second >> 14 & 1, has_sme = second >> 23 & 1;
#elif defined(__APPLE__)
  const auto has = [](const std::string& name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(("hw.optional.arm.FEAT_" + name).c_str(), &value, &size, nullptr, 0) == 0 && value;
  };
  const bool has_sdot = true, has_sve = false, has_i8mm = has("I8MM"), has_bf16 = has("BF16"),
             has_sme = has("SME");
#else
  const bool has_sdot = false, has_sve = false, has_i8mm = false, has_bf16 = false, has_sme = false;
#endif
  Cpu cpu;
  if (has_sdot && has_i8mm) TRUESTEP_OFFER(cpu, i8mm, neon, nullptr);
  if (has_sdot) TRUESTEP_OFFER(cpu, neon, neon, nullptr);
  if (!has_sdot) cpu.unused.push_back("NEON");
  if (has_bf16) cpu.unused.push_back("BF16");
  if (has_sve) cpu.unused.push_back("SVE");
  if (has_sme) cpu.unused.push_back("SME");
  return cpu;
}

#else

Cpu detect() { return {}; }

#endif

}  // namespace

std::vector<Tier> supported_tiers() {
  std::vector<Tier> tiers = detect().tiers;
  tiers.push_back({"portable", portable::kKernels, portable::kQuantized, &portable::kRounded});
  return tiers;
}

std::vector<std::string> runnable_tiers() {
  std::vector<std::string> names = detect().runnable;
  names.push_back("portable");
  return names;
}

std::vector<std::string> unused_features() { return detect().unused; }

}  // namespace truestep
