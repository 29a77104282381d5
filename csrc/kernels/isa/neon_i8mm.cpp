// The int8 GEMM on Arm's i8mm. usmmla multiplies two outputs by two rows, over eight inputs.
// Layout: as in gemm/vnni_gemm.h, with two quads zipped in registers. Tile: 4 rows by one panel.
#include "kernels/isa/neon_vectors.h"
// Over those vectors:
#include "kernels/gemm/quantize.h"

namespace warmline {
namespace {

template <Format F, int Rows>
void i8mm_tile(const Gemm& p, int row, int panel) {
  constexpr int kPairs = ceil_div(Rows, 2);
  const uint8_t* w = p.matrix.panels + panel * p.matrix.panel_bytes();
  const auto* x = reinterpret_cast<const int8_t*>(p.x + row * p.x_stride + kHeaderBytes);
  const uint8_t* ahead = prefetch_start<Rows, 1>(p, w, row);
  const size_t pace = ceil_div(2 * kQuadBytes<F> * Rows, p.rows);

  int32x4_t sums[kPairs][8] = {};  // each is [output][row]
  for (const uint8_t* end = w + p.matrix.panel_bytes(); w < end;
       w += 2 * kQuadBytes<F>, x += 8, ahead += pace) {
    UNROLL for (int at = 0; at < 2 * kQuadBytes<F>; at += 64) __builtin_prefetch(ahead + at, 0, 2);
    const Ints first = load_quad<F>(w, 0), second = load_quad<F>(w, 1);
    UNROLL for (int pair = 0; pair < kPairs; pair++) {
      const int8x16_t inputs =
          vcombine_s8(vld1_s8(x + 2 * pair * p.x_stride),
                      vld1_s8(x + std::min(2 * pair + 1, Rows - 1) * p.x_stride));
      UNROLL for (int i = 0; i < 8; i++) {
        const int32x4_t a = first.part[i / 2], b = second.part[i / 2];
        const uint8x16_t weights =
            vreinterpretq_u8_s32(i % 2 ? vzip2q_s32(a, b) : vzip1q_s32(a, b));
        sums[pair][i] = vusmmlaq_s32(sums[pair][i], weights, inputs);
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; r++) {
    Ints sum;
    UNROLL for (int i = 0; i < 4; i++) {
      const int32x4_t a = sums[r / 2][2 * i], b = sums[r / 2][2 * i + 1];
      sum.part[i] = r % 2 ? vuzp2q_s32(a, b) : vuzp1q_s32(a, b);
    }
    store_sums<1, 1>(p, row + r, panel, {{sum}});
  }
}

void i8mm_gemm(const Gemm& p) {
  for_quantized_tiles<4, 1>(p, [&](auto format, auto rows, auto, int row, int panel) {
    i8mm_tile<format, rows>(p, row, panel);
  });
}

}  // namespace

Kernels neon_i8mm_kernels() {
  const Kernels neon = neon_kernels();
  return with_gemm(neon, "neon_i8mm", arrange_in_order<128>, i8mm_gemm, neon.block_gemm);
}

}  // namespace warmline
