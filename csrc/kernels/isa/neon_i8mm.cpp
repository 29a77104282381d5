// The int8 GEMMs on Arm's i8mm. usmmla multiplies two outputs by two rows, over eight inputs.
// Layout: as in gemm/vnni_gemm.h, with two quads zipped in registers. Tile: 4 rows by one panel.
#include "kernels/isa/neon_vectors.h"
// Over those vectors:
#include "kernels/gemm/block_gemm.h"

namespace warmline {
namespace {

// The sums of 16 outputs for a pair of rows. Each register is [output][row].
struct PairSums {
  int32x4_t part[8];

  INLINE void add(Ints first_quad, Ints second_quad, const int8_t* row, const int8_t* next_row) {
    const int8x16_t inputs = vcombine_s8(vld1_s8(row), vld1_s8(next_row));
    UNROLL for (int i = 0; i < 8; i++) {
      const int32x4_t a = first_quad.part[i / 2], b = second_quad.part[i / 2];
      const uint8x16_t weights = vreinterpretq_u8_s32(i % 2 ? vzip2q_s32(a, b) : vzip1q_s32(a, b));
      part[i] = vusmmlaq_s32(part[i], weights, inputs);
    }
  }
  INLINE Ints of_row(bool is_second) const {
    Ints sum;
    UNROLL for (int i = 0; i < 4; i++) {
      const int32x4_t a = part[2 * i], b = part[2 * i + 1];
      sum.part[i] = is_second ? vuzp2q_s32(a, b) : vuzp1q_s32(a, b);
    }
    return sum;
  }
};

INLINE Ints dot4_accumulate(Ints sum, Ints weights, Ints inputs) {
  UNROLL for (int i = 0; i < 4; i++) sum.part[i] = vusdotq_s32(
      sum.part[i], vreinterpretq_u8_s32(weights.part[i]), vreinterpretq_s8_s32(inputs.part[i]));
  return sum;
}

// For block-quantised weights; see gemm/block_dots.h. A lone row is quicker with usdot.
struct MatrixDot : QuadDot<UnsignedQuads<dot4_accumulate>> {
  template <int Bits, int Count, int Rows>
  static INLINE void sum(Ints (&sums)[Rows][1], auto start, auto codes, auto inputs) {
    if constexpr (Rows == 1) return QuadDot::sum<Bits, Count>(sums, start, codes, inputs);
    PairSums pairs[ceil_div(Rows, 2)];
    UNROLL for (int r = 0; r < Rows; r += 2) {
      const int32x4_t both = vzip1q_s32(start(r).part[0], start(std::min(r + 1, Rows - 1)).part[0]);
      UNROLL for (int32x4_t& part : pairs[r / 2].part) part = both;
    }
    UNROLL for (int quad = 0; quad < Count; quad += 2) {
      const Ints first = codes(0, quad), second = codes(0, quad + 1);
      UNROLL for (int r = 0; r < Rows; r += 2) pairs[r / 2].add(
          first, second, inputs(r, quad), inputs(std::min(r + 1, Rows - 1), quad));
    }
    UNROLL for (int r = 0; r < Rows; r++) sums[r][0] = pairs[r / 2].of_row(r % 2);
  }
};

template <Format F, int Rows>
void i8mm_tile(const Gemm& p, int row, int panel) {
  const uint8_t* w = p.matrix.panels + panel * p.matrix.panel_bytes();
  const auto* x = reinterpret_cast<const int8_t*>(p.x + row * p.x_stride + kHeaderBytes);
  const uint8_t* ahead = prefetch_start<Rows, 1>(p, w, row);
  const size_t pace = ceil_div(2 * kQuadBytes<F> * Rows, p.rows);

  PairSums pairs[ceil_div(Rows, 2)] = {};
  for (const uint8_t* end = w + p.matrix.panel_bytes(); w < end;
       w += 2 * kQuadBytes<F>, x += 8, ahead += pace) {
    UNROLL for (int at = 0; at < 2 * kQuadBytes<F>; at += 64) __builtin_prefetch(ahead + at, 0, 2);
    const Ints first = load_quad<F>(w, 0), second = load_quad<F>(w, 1);
    UNROLL for (int r = 0; r < Rows; r += 2) pairs[r / 2].add(
        first, second, x + r * p.x_stride, x + std::min(r + 1, Rows - 1) * p.x_stride);
  }
  UNROLL for (int r = 0; r < Rows; r++)
      store_sums<1, 1>(p, row + r, panel, {{pairs[r / 2].of_row(r % 2)}});
}

void i8mm_gemm(const Gemm& p) {
  for_quantized_tiles<4, 1>(p, [&](auto format, auto rows, auto, int row, int panel) {
    i8mm_tile<format, rows>(p, row, panel);
  });
}

}  // namespace

Kernels neon_i8mm_kernels() {
  return with_gemm(neon_kernels(), "neon_i8mm", arrange_in_order<128>, i8mm_gemm,
                   block_gemm<MatrixDot, 4, 4, 1>);
}

}  // namespace warmline
