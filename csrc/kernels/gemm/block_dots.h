// The integer inner loops of block_tiles.h, one `Dot` for each kind of instruction. All are exact.
// The layout and the tile are that file's.
//
// `sum` sets sums[r][c] to start(r) plus the dot product of codes(c, quad) and the bytes at
// inputs(r, quad), over one group's Count quads (four inputs each). Codes are unsigned and below
// 2^Bits; inputs are within 127 of zero.
//
// `add_group`, where a Dot has it, serves two-level formats whose groups' sums fit in 16 bits. It
// adds such a sum, times subscale(c), to totals[r][c]. Only groups of 16 have a zero point, and
// their starts are the int16 values that `find_starts` has found for the row.
#pragma once

#include "kernels/gemm/quantize.h"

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
    // Groups of four quads are short enough to overlap one another.
    constexpr bool kTakesTurns = Count > 4 && Rows * Panels <= kMostSumsThatStall;
    Ints odd_sums[Rows][Panels] = {};
    UNROLL for (int quad = 0; quad < Count; quad++) {
      auto& own = kTakesTurns && quad % 2 ? odd_sums : sums;
      Ints weights[Panels];
      UNROLL for (int c = 0; c < Panels; c++) weights[c] = codes(c, quad);
      UNROLL for (int r = 0; r < Rows; r++) {
        const Ints x = splat(read<int32_t>(inputs(r, quad)));
        UNROLL for (int c = 0; c < Panels; c++) own[r][c] =
            Quads::template add<Bits>(own[r][c], weights[c], x);
      }
    }
    if constexpr (kTakesTurns) add_tile(sums, odd_sums);
  }
};

// For instruction sets whose dot4_accumulate takes unsigned weights, as vpdpbusd does.
template <auto Dot4Accumulate>
struct UnsignedQuads {
  // The Bits to compile for, so that widths that need the same code share it.
  static constexpr int width_for(int, int) { return 8; }
  // What the instruction takes off each code by itself.
  static constexpr int implied_zero(int) { return 0; }
  template <int>
  static INLINE Ints add(Ints sum, Ints codes, Ints inputs) {
    return Dot4Accumulate(sum, codes, inputs);
  }
};

#ifdef __AVX2__
// For vpdpbusd. A group's sum is the low half of its lane, so one vpdpwssd scales and adds it.
template <auto Dot4Accumulate>
struct VnniDot : QuadDot<UnsignedQuads<Dot4Accumulate>> {
  static constexpr int kStartsPerGroup = 1;

  static INLINE Ints find_starts(const ActivationBlock& x, int zero) {
    return multiply_halves(load_ints(x.coarse.of_16), -zero);
  }

  template <int Count, int Rows, int Panels>
  static INLINE void add_group(Ints (&totals)[Rows][Panels], auto start, auto codes, auto inputs,
                               auto subscale) {
    Ints sums[Rows][Panels];
    VnniDot::template sum<8, Count>(sums, start, codes, inputs);
    UNROLL for (int c = 0; c < Panels; c++) {
      const Ints factor = subscale(c) & splat(0xFFFF);
      UNROLL for (int r = 0; r < Rows; r++) totals[r][c] =
          add_pair_products(totals[r][c], sums[r][c], factor);
    }
  }
};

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
          const Ints x = splat(read<int32_t>(inputs(r, quad)));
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

  // The sub-scale takes the place of the ones that widen a sum. A lane may wrap on the way.
  static constexpr int kStartsPerGroup = 2;

  static INLINE Ints find_starts(const ActivationBlock& x, int zero) {
    return multiply_halves(load_ints(x.coarse.of_halves), -zero);
  }

  template <int Count, int Rows, int Panels>
  static INLINE void add_group(Ints (&totals)[Rows][Panels], auto start, auto codes, auto inputs,
                               auto subscale) {
    Ints sums16[Rows][Panels];
    UNROLL for (int quad = 0; quad < Count; quad++) {
      Ints weights[Panels];
      UNROLL for (int c = 0; c < Panels; c++) weights[c] = codes(c, quad);
      UNROLL for (int r = 0; r < Rows; r++) {
        const Ints x = splat(read<int32_t>(inputs(r, quad)));
        UNROLL for (int c = 0; c < Panels; c++) {
          const Ints products = byte_products(weights[c], x);
          sums16[r][c] = quad         ? add_halves(sums16[r][c], products)
                         : Count == 4 ? add_halves(products, start(r))
                                      : products;
        }
      }
    }
    UNROLL for (int c = 0; c < Panels; c++) {
      UNROLL for (int r = 0; r < Rows; r++) totals[r][c] =
          add_pair_products(totals[r][c], sums16[r][c], subscale(c));
    }
  }
};
#endif

}  // namespace
}  // namespace warmline
