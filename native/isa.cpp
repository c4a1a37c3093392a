#include "isa.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace truestep {

namespace portable {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(TRUESTEP_EMULATE_AVX512)
  found = {&avx512::kKernels, &avx2::kKernels};
#elif defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
    found.push_back(&avx512::kKernels);
  }
  // Every CPU with these two has F16C as well.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&avx2::kKernels);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon::kKernels);
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back(&neon::kKernels);  // every Apple CPU that runs macOS has sdot
#endif
  found.push_back(&portable::kKernels);
  return found;
}

const char* source_hash() { return TRUESTEP_SOURCE_HASH; }

}  // namespace truestep
