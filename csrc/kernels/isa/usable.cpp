// Runtime dispatch: which kernel tables this processor can run.
#include "kernels/kernels.h"

#if defined(WARMLINE_X86)
#include <cpuid.h>
#elif defined(WARMLINE_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(WARMLINE_ARM)
#include <sys/auxv.h>
#endif

namespace warmline {

std::vector<Kernels> usable_kernels() {
  std::vector<Kernels> usable;
#if defined(WARMLINE_X86)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512bw");
  unsigned features = 0, unused;  // which older compilers have no name for
  const bool avx_vnni =
      __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features & 16;
  if (avx512 && __builtin_cpu_supports("avx512vnni")) usable.push_back(avx512_vnni_kernels());
  if (avx512) usable.push_back(avx512_kernels());
  if (avx2 && avx_vnni) usable.push_back(avx_vnni_kernels());
  if (avx2) usable.push_back(avx2_kernels());
#elif defined(WARMLINE_ARM)
#ifdef __APPLE__
  int i8mm = 0;
  size_t size = sizeof i8mm;
  sysctlbyname("hw.optional.arm.FEAT_I8MM", &i8mm, &size, nullptr, 0);
  const bool dot_product = true;
#else
  const bool dot_product = getauxval(AT_HWCAP) & 1 << 20, i8mm = getauxval(AT_HWCAP2) & 1 << 13;
#endif
  if (dot_product && i8mm) usable.push_back(neon_i8mm_kernels());
  if (dot_product) usable.push_back(neon_kernels());
#endif
  usable.push_back(portable_kernels());
  return usable;
}

}  // namespace warmline
