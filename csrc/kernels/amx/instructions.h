// AMX's instructions. There are eight tile registers, each of up to 16 rows of 64 bytes.
//
// They are assembly because GCC's intrinsics don't tell it which memory they read and write.
// tests/csrc/amx_model.h has the same functions in plain C++.
#pragma once

#include "kernels/isa/prelude.h"

namespace warmline {
namespace {
namespace tile {

INLINE void configure(const void* config) {
  asm volatile("ldtilecfg (%0)" ::"r"(config) : "memory");
}
INLINE void release() { asm volatile("tilerelease"); }

template <int T>
INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(T));
}

template <int T>
INLINE void load(const void* rows, size_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(rows), "r"(stride), "i"(T) : "memory");
}

template <int T>
INLINE void store(void* rows, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(rows), "r"(stride), "i"(T) : "memory");
}

// C[row][16] += A[row][input] * B[input / 4][16][4], in int32, from bytes of the two types.
template <int C, int A, class AByte, int B, class BByte>
INLINE void multiply() {
  if constexpr (std::is_signed_v<AByte> && std::is_signed_v<BByte>)
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
  else if constexpr (std::is_signed_v<AByte>)
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
  else if constexpr (std::is_signed_v<BByte>)
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
  else
    asm volatile("tdpbuud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
}

}  // namespace tile
}  // namespace
}  // namespace warmline
