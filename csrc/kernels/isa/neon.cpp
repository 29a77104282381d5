// NEON with dot products: the sdot GEMM, in tiles of 6 rows by one panel.
#include "kernels/isa/neon_vectors.h"

namespace warmline {
namespace {

// The instruction takes signed bytes on both sides, so the weights lose their offset here.
INLINE Ints dot4_accumulate(Ints sum, Ints weights, Ints inputs) {
  UNROLL for (int i = 0; i < 4; i++) {
    const int8x16_t centred = veorq_s8(vreinterpretq_s8_s32(weights.part[i]), vdupq_n_s8(-128));
    sum.part[i] = vdotq_s32(sum.part[i], centred, vreinterpretq_s8_s32(inputs.part[i]));
  }
  return sum;
}

// For block-quantised weights: codes below 128 are signed bytes as they are.
struct SignedQuads {
  static constexpr int width_for(int bits, int) { return bits < 8 ? 7 : 8; }
  static constexpr int implied_zero(int bits) { return bits < 8 ? 0 : 128; }
  template <int Bits>
  static INLINE Ints add(Ints sum, Ints codes, Ints inputs) {
    if (Bits == 8) return dot4_accumulate(sum, codes, inputs);
    UNROLL for (int i = 0; i < 4; i++) sum.part[i] = vdotq_s32(
        sum.part[i], vreinterpretq_s8_s32(codes.part[i]), vreinterpretq_s8_s32(inputs.part[i]));
    return sum;
  }
};

}  // namespace
}  // namespace warmline

#include "kernels/gemm/vnni_gemm.h"
#include "kernels/isa/shared.h"

namespace warmline {

Kernels neon_kernels() {
  return kernels_with("neon", 2, arrange_in_order<0>, vnni_gemm<6, 1>,
                      block_gemm<QuadDot<SignedQuads>, 4, 4, 1>);
}

}  // namespace warmline
