// NEON with dot products: the sdot GEMM, in tiles of 6 rows by one panel.
#include "kernels/isa/neon_vectors.h"

namespace warmline {
namespace {

// The instruction takes signed bytes on both sides, so the weights lose their offset here.
INLINE Ints add_quad_products(Ints sum, Ints weights, Ints inputs) {
  UNROLL for (int i = 0; i < 4; i++) {
    const int8x16_t centred = veorq_s8(vreinterpretq_s8_s32(weights.part[i]), vdupq_n_s8(-128));
    sum.part[i] = vdotq_s32(sum.part[i], centred, vreinterpretq_s8_s32(inputs.part[i]));
  }
  return sum;
}

}  // namespace
}  // namespace warmline

#include "kernels/gemm/vnni_gemm.h"
#include "kernels/isa/shared.h"

namespace warmline {

Kernels neon_kernels() { return kernels_with("neon", 2, arrange_in_order<0>, vnni_gemm<6, 1>); }

}  // namespace warmline
