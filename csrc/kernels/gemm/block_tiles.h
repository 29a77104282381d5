// The microkernels of block_gemm.h.
//
// Layout: codes are packed or unpacked (the `Codes` parameter); scales are in UnpackedBlocks.
// Tile: Rows x Panels accumulators, over one superblock.
//
// Products are summed exactly, as integers, in whatever way suits the instruction set (the `Dot`
// parameter): over each group, or with two levels over the whole superblock. Floats then scale and
// add those sums in one fixed order, so the bits depend on neither instruction set nor tile.
#pragma once

#include "kernels/gemm/block_dots.h"
#include "kernels/gemm/block_unpack.h"
#include "kernels/gemm/prefetch.h"

namespace warmline {
namespace {

// Fetches the weights that come next, a little for each 32 inputs, so that memory is always busy.
struct Prefetcher {
  const uint8_t* ahead;
  int lines, pace;
  bool to_l1 = prefetches_to_l1();

  // In a short tile, a loop over `lines` costs too much. The count is then fixed, at the packed
  // codes' lines and one more for their scales.
  template <class Codes, int Rows, int Panels>
  INLINE void advance() {
    if constexpr (Codes::kLines < 8 && Rows <= 4 && Panels == 1) {
      UNROLL for (int line = 0; line <= Codes::kLines; line++) fetch(line);
    } else {
      NO_UNROLL for (int line = 0; line < lines; line++) fetch(line);
    }
    ahead += pace;
  }
  INLINE void fetch(int line) const { prefetch_line(ahead + 64 * line, to_l1); }
};

struct BlockTile {
  const BlockFormat* format;
  const UnpackedBlock* weights;  // one for each panel
  const uint8_t* codes;          // the first panel's
  size_t codes_stride;           // to the next panel's
  int inputs;
  const uint8_t* x;  // the first row's ActivationBlock
  size_t x_stride;
  Floats* totals;  // [row][panel]
  Prefetcher prefetcher;

  INLINE const ActivationBlock& row(int r) const {
    return *reinterpret_cast<const ActivationBlock*>(x + r * x_stride);
  }
};

// For formats with a float scale for each group. Unpacked codes are below 2^Bits.
template <class Dot, class Codes, int Bits, int Step, int Rows, int Panels>
void one_level_tile(BlockTile& shared) {
  BlockTile tile = shared;  // which no store can alias
  const UnpackedBlock* weights = tile.weights;
  const size_t steps = tile.inputs / Step;
  constexpr int kApart = Step / 16;  // activations have a sum and a scale for each 16

  // A sum starts at -zero * (the sum of its activations), which takes the zero point off the codes.
  alignas(64) int32_t starts[Rows][kMostGroups];
  alignas(64) float x_sums[Rows][kMostGroups];
  const bool has_offsets = tile.format->offsets != Offsets::none;
  const Floats minus_zero = splat(float(Dot::implied_zero(Bits) - tile.format->zero));
  UNROLL for (int r = 0; r < Rows; r++) {
    Floats sums = load(tile.row(r).fine.sums);
    if (Step == 32) sums = sums + partner<1>(sums);
    store(reinterpret_cast<uint8_t*>(starts[r]), round_to_ints(sums * minus_zero));
    if (has_offsets) store(x_sums[r], sums * load(tile.row(r).fine.scales));
  }
  asm("" : : "r"(starts), "r"(x_sums) : "memory");  // broadcasts are free from memory

  Floats totals[Rows][Panels];
  UNROLL for (int i = 0; i < Rows * Panels; i++) totals[i / Panels][i % Panels] = tile.totals[i];
  if (has_offsets) {
    NO_UNROLL for (size_t at = 0; at < steps; at++) {
      UNROLL for (int r = 0; r < Rows; r++) {
        UNROLL for (int c = 0; c < Panels; c++) totals[r][c] =
            fma(splat(x_sums[r][at * kApart]), load(weights[c].offsets[at]), totals[r][c]);
      }
    }
  }

  const uint8_t* table = tile.format->table.data();
  NO_UNROLL for (size_t at = 0; at < steps; tile.codes += Codes::kLines * 64) {
    tile.prefetcher.advance<Codes, Rows, Panels>();
    UNROLL for (int half = 0; half < 32 / Step; half++, at++) {
      Ints sums[Rows][Panels];
      Dot::template sum<Bits, Step / 4>(
          sums, [&](int r) INLINED { return splat(starts[r][at * kApart]); },
          [&](int c, int quad) INLINED {
            return Codes::load(tile.codes + c * tile.codes_stride, 4 * half + quad, table);
          },
          [&](int r, int quad) INLINED { return tile.row(r).values + Step * at + 4 * quad; });
      UNROLL for (int r = 0; r < Rows; r++) {
        const Floats x_scale = splat(tile.row(r).fine.scales[at * kApart]);
        UNROLL for (int c = 0; c < Panels; c++) totals[r][c] =
            fma(to_floats(sums[r][c]), load(weights[c].scales[at]) * x_scale, totals[r][c]);
      }
    }
  }
  UNROLL for (int i = 0; i < Rows * Panels; i++) tile.totals[i] = totals[i / Panels][i % Panels];
  shared.prefetcher.ahead = tile.prefetcher.ahead;
}

// The sum over a superblock of subscale * (code - zero) * activation. `Narrow` groups' sums fit in
// 16 bits.
template <class Dot, class Codes, int Bits, int Step, bool Narrow, int Rows, int Panels>
INLINE void sum_superblock(BlockTile& tile, Ints (&totals)[Rows][Panels]) {
  constexpr bool kHasZero = !Narrow || Step == 16;  // Q4_K has no zero point
  alignas(64) uint8_t starts[Rows][2][64];          // unless Narrow, of even groups and of odd ones
  const int zero = tile.format->zero - Dot::implied_zero(Bits);
  UNROLL for (int r = 0; kHasZero && r < Rows; r++) {
    if constexpr (Narrow) {
      store(starts[r][0], Dot::find_starts(tile.row(r), zero));
    } else {
      const Ints sums = load_ints(tile.row(r).coarse.of_each(Step));
      store(starts[r][0], add_pair_products(splat(0), sums, splat(-zero & 0xFFFF)));
      store(starts[r][1], add_pair_products(splat(0), sums, splat(-zero * 0x10000)));
    }
  }
  if (kHasZero) asm("" : : "r"(starts) : "memory");  // broadcasts are free from memory

  const uint8_t* table = tile.format->table.data();
  NO_UNROLL for (size_t at = 0; at < kSuperblock / Step; tile.codes += Codes::kLines * 64) {
    tile.prefetcher.advance<Codes, Rows, Panels>();
    UNROLL for (int half = 0; half < 32 / Step; half++, at++) {
      const auto codes = [&](int c, int quad) INLINED {
        return Codes::load(tile.codes + c * tile.codes_stride, 4 * half + quad, table);
      };
      const auto inputs = [&](int r, int quad)
                              INLINED { return tile.row(r).values + Step * at + 4 * quad; };
      const auto subscale = [&](int c) INLINED { return load_ints(tile.weights[c].subscales[at]); };
      if constexpr (Narrow) {
        const auto start = [&](int r) INLINED {
          return splat(kHasZero ? read<int32_t>(starts[r][0] + 2 * Dot::kStartsPerGroup * at) : 0);
        };
        Dot::template add_group<Step / 4>(totals, start, codes, inputs, subscale);
      } else {
        const auto start = [&](int r) INLINED {
          return splat(read<int32_t>(starts[r][at % 2] + at / 2 * 4));
        };
        Ints sums[Rows][Panels];
        Dot::template sum<Bits, Step / 4>(sums, start, codes, inputs);
        UNROLL for (int c = 0; c < Panels; c++) {
          const Ints factor = shift_right_signed(subscale(c), 16);
          UNROLL for (int r = 0; r < Rows; r++) totals[r][c] =
              add_products(totals[r][c], sums[r][c], factor);
        }
      }
    }
  }
}

// For formats with integer sub-scales, and one float scale for the superblock.
template <class Dot, class Codes, int Bits, int Step, bool Narrow, int Rows, int Panels>
void two_level_tile(BlockTile& shared) {
  BlockTile tile = shared;  // which no store can alias
  const UnpackedBlock* weights = tile.weights;
  Ints sums[Rows][Panels] = {};
  sum_superblock<Dot, Codes, Bits, Step, Narrow>(tile, sums);
  shared.prefetcher.ahead = tile.prefetcher.ahead;

  Floats scaled[Rows][Panels];
  UNROLL for (int c = 0; c < Panels; c++) {
    const Floats scale = load(weights[c].scales[0]);
    UNROLL for (int r = 0; r < Rows; r++) scaled[r][c] = to_floats(sums[r][c]) * scale;
  }
  if (tile.format->offsets != Offsets::none) {
    Ints offsets[Rows][Panels] = {};
    UNROLL for (int pair = 0; pair < kSuperblock / Step / 2; pair++) {
      UNROLL for (int r = 0; r < Rows; r++) {
        const Ints x_sums = splat(read<int32_t>(tile.row(r).coarse.of_each(Step) + 2 * pair));
        UNROLL for (int c = 0; c < Panels; c++) offsets[r][c] =
            add_pair_products(offsets[r][c], x_sums, load_ints(weights[c].suboffsets[pair]));
      }
    }
    UNROLL for (int c = 0; c < Panels; c++) {
      const Floats scale = load(weights[c].offsets[0]);
      UNROLL for (int r = 0; r < Rows; r++) scaled[r][c] =
          fma(to_floats(offsets[r][c]), scale, scaled[r][c]);
    }
  }
  UNROLL for (int r = 0; r < Rows; r++) {
    const Floats x_scale = splat(tile.row(r).coarse.scale);
    UNROLL for (int c = 0; c < Panels; c++) tile.totals[r * Panels + c] =
        fma(scaled[r][c], x_scale, tile.totals[r * Panels + c]);
  }
}

}  // namespace
}  // namespace warmline
