// AVX-VNNI: AVX2's kernels, with the vpdpbusd GEMM in tiles of 6 rows by one panel.
#include "kernels/isa/avx2_vectors.h"

namespace warmline {
namespace {

// Assembly, because GCC copies the accumulator around the intrinsic.
INLINE Ints dot4_accumulate(Ints sum, Ints weights, Ints inputs) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.low) : "x"(weights.low), "x"(inputs.low));
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.high) : "x"(weights.high), "x"(inputs.high));
  return sum;
}

}  // namespace
}  // namespace warmline

#include "kernels/gemm/block_gemm.h"
#include "kernels/gemm/vnni_gemm.h"

namespace warmline {

Kernels avx_vnni_kernels() {
  return with_gemm(avx2_kernels(), "avx_vnni", arrange_in_order<128>, vnni_gemm<6, 1>,
                   block_gemm<VnniDot<dot4_accumulate>, 5, 5, 1>);
}

}  // namespace warmline
