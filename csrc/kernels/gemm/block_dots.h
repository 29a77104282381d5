// The integer inner loops of block_gemm.h: sums[r][c] = start(r) + the exact dot product of
// codes(c, quad) and inputs(r, quad) over one group's quads (four consecutive inputs each).
// Codes are unsigned and below 2^Bits; inputs are within 127 of zero.
#pragma once

#include "kernels/isa/prelude.h"

namespace warmline {
namespace {

// For 4-way byte dot products. `Quads::add<Bits>(sum, codes, inputs)` is the instruction.
template <class Quads>
struct QuadDot : Quads {
  template <int Bits, int Count, int Rows, int Panels>
  static INLINE void sum(Ints (&sums)[Rows][Panels], auto start, auto codes, auto inputs) {
    UNROLL for (int r = 0; r < Rows; r++) {
      UNROLL for (int c = 0; c < Panels; c++) sums[r][c] = start(r);
    }
    UNROLL for (int quad = 0; quad < Count; quad++) {
      Ints weights[Panels];
      UNROLL for (int c = 0; c < Panels; c++) weights[c] = codes(c, quad);
      UNROLL for (int r = 0; r < Rows; r++) {
        const Ints x = inputs(r, quad);
        UNROLL for (int c = 0; c < Panels; c++) sums[r][c] =
            Quads::template add<Bits>(sums[r][c], weights[c], x);
      }
    }
  }
};

// For instruction sets whose add_quad_products takes unsigned weights, as vpdpbusd does.
template <auto AddQuadProducts>
struct UnsignedQuads {
  // The Bits to compile for, so that widths that need the same code share it.
  static constexpr int width_for(int, int) { return 8; }
  // What the instruction takes off each code by itself.
  static constexpr int implied_zero(int) { return 0; }
  template <int>
  static INLINE Ints add(Ints sum, Ints codes, Ints inputs) {
    return AddQuadProducts(sum, codes, inputs);
  }
};

#ifdef __AVX2__
// For vpmaddubsw, whose int16 lanes can sum 2^(7 - Bits) quads before they must be widened. Whole
// bytes could saturate at once, so their two halves are multiplied separately.
struct MaddubsDot {
  static constexpr int width_for(int bits, int step) { return std::max(bits, step == 16 ? 5 : 4); }
  static constexpr int implied_zero(int) { return 0; }

  template <int Bits, int Count, int Rows, int Panels>
  static INLINE void sum(Ints (&sums)[Rows][Panels], auto start, auto codes, auto inputs) {
    constexpr bool kHalves = Bits > 7;
    constexpr int kSpan = kHalves ? Count : std::min(Count, 128 >> Bits);
    UNROLL for (int pass = 0; pass < (kHalves ? 2 : Count / kSpan); pass++) {
      Ints sums16[Rows][Panels];
      UNROLL for (int i = 0; i < kSpan; i++) {
        const int quad = kHalves ? i : pass * kSpan + i;
        Ints weights[Panels];
        UNROLL for (int c = 0; c < Panels; c++) {
          weights[c] = codes(c, quad);
          if (kHalves) weights[c] = shift_right(weights[c], 4 * pass) & splat(0x0F0F0F0F);
        }
        UNROLL for (int r = 0; r < Rows; r++) {
          const Ints x = inputs(r, quad);
          UNROLL for (int c = 0; c < Panels; c++) {
            const Ints products = byte_products(weights[c], x);
            sums16[r][c] = i ? add_halves(sums16[r][c], products) : products;
          }
        }
      }
      const Ints factor = splat(kHalves && pass ? 0x00100010 : 0x00010001);
      UNROLL for (int r = 0; r < Rows; r++) {
        UNROLL for (int c = 0; c < Panels; c++) sums[r][c] =
            add_pair_products(pass ? sums[r][c] : start(r), sums16[r][c], factor);
      }
      if (kHalves) asm("" ::: "memory");  // loading the inputs again beats spilling them
    }
  }
};
#endif

}  // namespace
}  // namespace warmline
