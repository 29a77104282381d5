// The GEMM for block-quantised weights (GGUF, AWQ, GPTQ), on block-scaled int8 activations.
//
// Layout: weights as in block_format.h. An activation row is a run of ActivationBlocks.
// Tile: Rows x Panels accumulators, over one superblock. A few rows (decode) unpack the codes in
// registers as they stream from memory. More rows (prefill) unpack each superblock once into the L1
// cache, so that the same few tiles serve every format.
//
// The products of each 16 or 32 inputs are summed exactly, as integers, in whatever way suits the
// instruction set (the `Dot` parameter). Those sums are scaled and added in one fixed order, so the
// bits depend on neither the instruction set nor the tile.
#pragma once

#include "kernels/gemm/block_dots.h"
#include "kernels/gemm/block_unpack.h"
#include "kernels/gemm/quantize.h"

namespace warmline {
namespace {

// Symmetric int8, with a scale for each `group` of the n floats. Both are multiples of 32.
inline void quantize_blocks(const float* x, int n, int group, ActivationBlock* y) {
  for (int first = 0; first < n; first += group) {
    const int end = std::min(first + group, n);
    Floats largest = splat(0.f), faults = splat(0.f);
    for (int i = first; i < end; i += kLanes) {
      largest = max(largest, abs(load(x + i)));
      faults = track_faults(faults, load(x + i));
    }
    const float scale = std::max(max_of(largest) / 127, 1e-18f), kept = scale + sum_of(faults);
    const Floats inverse = splat(1 / scale);
    for (int i = first; i < end; i += kLanes) {
      ActivationBlock& block = y[i / kSuperblock];
      const Ints integers = round_to_ints(load(x + i) * inverse);
      store(block.values + i % kSuperblock, integers);
      block.sums[i % kSuperblock / 16] = sum_of(to_floats(integers));
      block.scales[i % kSuperblock / 16] = kept;
    }
  }
}

// One superblock's part of a GEMM.
struct BlockTile {
  const BlockFormat* format;
  const UnpackedBlock* weights;  // one for each panel
  const uint8_t* codes;          // the first panel's, packed or unpacked
  int inputs;
  const uint8_t* x;  // the first row's ActivationBlock
  size_t x_stride;
  Floats* totals;  // [row][panel]
  // For each 32 inputs, `lines` cache lines at `ahead` are prefetched, and it moves on by `pace`.
  const uint8_t* ahead;
  int lines, pace;
};

// Unpacked codes are below 2^Bits. `Fine` activations have a scale for each 32 inputs.
template <class Dot, class Codes, int Bits, int Step, bool Fine, int Rows, int Panels>
void block_tile(BlockTile& tile) {
  const size_t x_stride = tile.x_stride;
  const auto row = [&, x = tile.x](int r) {
    return reinterpret_cast<const ActivationBlock*>(x + r * x_stride);
  };
  const UnpackedBlock* weights = tile.weights;
  const int sixteens = tile.inputs / 16;

  // A sum starts at -zero * (the sum of its activations), which takes the zero point off the codes.
  alignas(64) int32_t starts[Rows][kMostGroups];
  alignas(64) float x_sums[Rows][kMostGroups];
  const Floats minus_zero = splat(float(Dot::implied_zero(Bits) - tile.format->zero));
  UNROLL for (int r = 0; r < Rows; r++) {
    Floats sums = load(row(r)->sums);
    if (Step == 32) sums = sums + partner<1>(sums);
    store(reinterpret_cast<uint8_t*>(starts[r]), round_to_ints(sums * minus_zero));
    store(x_sums[r], Fine ? sums * load(row(r)->scales) : sums);
  }
  asm("" : : "r"(starts), "r"(x_sums) : "memory");  // broadcasts are free from memory

  Floats scaled[Rows][Panels] = {};
  if (tile.format->offsets != Offsets::none)
    for (int at = 0, step = 0; at < sixteens; at += Step / 16, step++) {
      UNROLL for (int r = 0; r < Rows; r++) {
        UNROLL for (int c = 0; c < Panels; c++) scaled[r][c] =
            fma(splat(x_sums[r][at]), load(weights[c].offsets[step]), scaled[r][c]);
      }
    }

  const uint8_t *codes = tile.codes, *ahead = tile.ahead, *table = tile.format->table.data();
  const int lines = tile.lines, pace = tile.pace;
  for (size_t at = 0; at < size_t(sixteens); at += 2, codes += Codes::kLines * 64, ahead += pace) {
    for (int line = 0; line < lines; line++) __builtin_prefetch(ahead + 64 * line, 0, 2);
    UNROLL for (int half = 0; half < 32 / Step; half++) {
      Ints sums[Rows][Panels];
      Dot::template sum<Bits, Step / 4>(
          sums, [&](int r) INLINED { return splat(starts[r][at + half]); },
          [&](int c, int quad) INLINED {
            return Codes::load(codes + c * sizeof(UnpackedBlock), 4 * half + quad, table);
          },
          [&](int r, int quad) INLINED {
            return splat(read<int32_t>(row(r)->values + 16 * (at + half) + 4 * quad));
          });
      UNROLL for (int r = 0; r < Rows; r++) {
        UNROLL for (int c = 0; c < Panels; c++) {
          Floats scale = load(weights[c].scales[Step == 16 ? at + half : at / 2]);
          if (Fine) scale = scale * splat(row(r)->scales[at]);
          scaled[r][c] = fma(to_floats(sums[r][c]), scale, scaled[r][c]);
        }
      }
    }
  }
  tile.ahead = ahead;

  Floats* totals = tile.totals;
  UNROLL for (int r = 0; r < Rows; r++) {
    UNROLL for (int c = 0; c < Panels; c++, totals++)* totals =
        Fine ? *totals + scaled[r][c] : fma(scaled[r][c], splat(row(r)->scales[0]), *totals);
  }
}

using TileKernel = void (*)(BlockTile&);

// The kernels for 1 to MostRows rows.
template <class Dot, class Codes, int Bits, int Step, bool Fine, int MostRows, int Panels>
const TileKernel* by_height() {
  static constexpr auto kernels = []<int... Less>(std::integer_sequence<int, Less...>) {
    constexpr int kBits = Dot::width_for(Bits, Step);
    return std::array{block_tile<Dot, Codes, kBits, Step, Fine, Less + 1, Panels>...};
  }
  (std::make_integer_sequence<int, MostRows>{});
  return kernels.data();
}

// Kernels that read packed codes, one panel at a time. Null for the rarer formats.
template <class Dot, int Rows>
const TileKernel* packed_kernels(const BlockFormat& f) {
  const bool fine = f.activation_group() == 32;
  if (f.expand) return nullptr;
  if (f.step() == 16) {
    if (f.bits == 2) return by_height<Dot, Planes<2>, 2, 16, false, Rows, 1>();  // Q2_K
    if (f.bits == 3) return by_height<Dot, Planes<3>, 3, 16, false, Rows, 1>();  // Q3_K
    if (f.bits == 6) return by_height<Dot, Planes<6>, 6, 16, false, Rows, 1>();  // Q6_K
  } else if (f.table_bits) {
    if (!fine) return by_height<Dot, TableIndices, 8, 32, false, Rows, 1>();            // IQ4_XS
    if (f.table_bits > 5) return by_height<Dot, TableIndices, 8, 32, true, Rows, 1>();  // IQ4_NL
    return by_height<Dot, TableIndices, 5, 32, true, Rows, 1>();                        // MXFP4
  } else if (fine) {
    if (f.bits == 4) return by_height<Dot, Planes<4>, 4, 32, true, Rows, 1>();  // Q4_0, AWQ, GPTQ
    if (f.bits == 5) return by_height<Dot, Planes<5>, 5, 32, true, Rows, 1>();  // Q5_0, Q5_1
    if (f.bits == 8) return by_height<Dot, Planes<8>, 8, 32, true, Rows, 1>();  // Q8_0, W8A8
  } else {
    if (f.bits == 4) return by_height<Dot, Planes<4>, 4, 32, false, Rows, 1>();  // Q4_K
    if (f.bits == 5) return by_height<Dot, Planes<5>, 5, 32, false, Rows, 1>();  // Q5_K
  }
  return nullptr;
}

template <class Dot, int Rows, int Panels>
const TileKernel* unpacked_kernels(const BlockFormat& f) {
  const auto of = [&]<int Step, bool Fine>() {
    const int bits = f.unpacked_bits();
    if (bits <= 4) return by_height<Dot, Planes<8>, 4, Step, Fine, Rows, Panels>();
    if (bits == 5) return by_height<Dot, Planes<8>, 5, Step, Fine, Rows, Panels>();
    if constexpr (Step == 16)
      if (bits == 6) return by_height<Dot, Planes<8>, 6, Step, Fine, Rows, Panels>();
    return by_height<Dot, Planes<8>, 8, Step, Fine, Rows, Panels>();
  };
  if (f.step() == 16) return of.template operator()<16, false>();
  if (f.activation_group() == 32) return of.template operator()<32, true>();
  return of.template operator()<32, false>();
}

// Up to PackedRows rows read the packed codes. More are cut into tiles of Rows x Panels.
template <class Dot, int PackedRows, int Rows, int Panels>
void block_gemm(const Gemm& p) {
  const BlockFormat& f = *p.matrix.blocks;
  const TileKernel* packed = nullptr;
  if constexpr (PackedRows > 0)
    if (p.rows <= PackedRows) packed = packed_kernels<Dot, PackedRows>(f);
  const TileKernel* kernels = packed ? packed : unpacked_kernels<Dot, Rows, Panels>(f);
  const int width = packed ? 1 : Panels, tiles = packed ? 1 : ceil_div(p.rows, Rows);
  const int height = p.rows / tiles, taller = p.rows % tiles;
  const size_t panel_bytes = p.matrix.panel_bytes(), block_bytes = f.superblock_bytes();
  const int inputs = p.matrix.inputs, rest = inputs % kSuperblock;
  const int codes_at = f.codes_at(kSuperblock), last_codes_at = f.codes_at(rest);

  UnpackedBlock weights[Panels];
  Floats totals[kMostGemmRows * Panels];
  BlockTile tile{.format = &f, .weights = weights, .x_stride = p.x_stride};
  // The tiles share the prefetching of the next panels, so that memory is busy all the time.
  tile.pace = ceil_div(width * panel_bytes, tiles * (inputs / 32));
  tile.lines = ceil_div(tile.pace, 64);

  for (int panel = 0; panel < p.panels(); panel += width) {
    const int count = std::min(width, p.panels() - panel);
    const uint8_t* block = p.matrix.panels + panel * panel_bytes;
    tile.ahead = block + (packed ? 4096 : width * panel_bytes);
    std::fill_n(totals, p.rows * width, splat(0.f));
    for (int first = 0; first < inputs; first += kSuperblock, block += block_bytes) {
      const int n = tile.inputs = std::min(kSuperblock, inputs - first);
      tile.codes =
          packed ? block + (n == kSuperblock ? codes_at : last_codes_at) : weights[0].codes[0][0];
      if (packed) unpack_scales(f, block, n, weights[0]);
      // A tile that overhangs the matrix repeats its last panel.
      for (int c = 0; c < width && !packed; c++)
        unpack_block(f, block + std::min(c, count - 1) * panel_bytes, n, weights[c]);
      tile.x = p.x + first / kSuperblock * sizeof(ActivationBlock);
      tile.totals = totals;
      for (int i = 0; i < tiles; i++) {
        const int rows = height + (i < taller);
        kernels[rows - 1](tile);
        tile.x += rows * p.x_stride, tile.totals += rows * width;
      }
    }
    for (int r = 0; r < p.rows; r++)
      for (int c = 0; c < count; c++) store_outputs(p, r, panel + c, totals[r * width + c]);
  }
}

}  // namespace
}  // namespace warmline
