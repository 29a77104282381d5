// Runtime dispatch: which kernel tables this processor can run.
#include "kernels/kernels.h"

#if defined(WARMLINE_X86)
#include <cpuid.h>
#elif defined(WARMLINE_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(WARMLINE_ARM)
#include <sys/auxv.h>
#endif

#ifdef WARMLINE_AMX
#include <sys/syscall.h>
#include <unistd.h>

#include <optional>

#include "kernels/amx/self_check.h"
#endif

namespace warmline {

#ifdef WARMLINE_AMX
// If the processor has AMX, Linux lets this process use it, and it gives the right bits.
static std::optional<Kernels> checked_amx_kernels() {
  constexpr unsigned kTilesAndInt8 = 3 << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM, XTILEDATA
  unsigned features = 0, unused;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  if ((features & kTilesAndInt8) != kTilesAndInt8) return {};
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) return {};
  const Kernels vectors = avx512_vnni_kernels(), tiles = amx_kernels();
  if (!Comparison(vectors, tiles).self_check()) return {};
  return tiles;
}
#endif

std::vector<Kernels> usable_kernels() {
  std::vector<Kernels> usable;
#if defined(WARMLINE_X86)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512bw");
  unsigned features = 0, unused;  // which older compilers have no name for
  const bool avx_vnni =
      __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features & 16;
  if (avx512 && __builtin_cpu_supports("avx512vnni")) {
#ifdef WARMLINE_AMX
    static const std::optional<Kernels> amx = checked_amx_kernels();
    if (amx) usable.push_back(*amx);
#endif
    usable.push_back(avx512_vnni_kernels());
  }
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
