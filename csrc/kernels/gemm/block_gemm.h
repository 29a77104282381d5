// The GEMM for block-quantised weights (GGUF, AWQ, GPTQ), on block-scaled int8 activations.
//
// Layout: weights as in block_format.h. An activation row is a run of ActivationBlocks.
// Tile: see block_tiles.h. A few rows (decode) unpack the codes in registers as they stream from
// memory. More rows (prefill) unpack each superblock once into the L1 cache, so that the same few
// tiles serve every format. Only plain 4-bit codes can be cheaper to unpack again for each tile.
#pragma once

#include "kernels/gemm/block_activations.h"
#include "kernels/gemm/block_tiles.h"
#include "kernels/gemm/quantize.h"

namespace warmline {
namespace {

using TileKernel = void (*)(BlockTile&);

// In a tile this tall, masking 4-bit codes in registers costs less than storing them as bytes.
constexpr int kRowsThatHideUnpacking = 6;

// Each function gives the kernels for 1 to MostRows rows.
template <class Dot, int MostRows, int Panels>
struct Tiles {
  template <class Codes, int Bits, int Step>
  static const TileKernel* one_level() {
    static constexpr auto kernels = []<int... Less>(std::integer_sequence<int, Less...>) {
      constexpr int kBits = Dot::width_for(Bits, Step);
      return std::array{one_level_tile<Dot, Codes, kBits, Step, Less + 1, Panels>...};
    }
    (std::make_integer_sequence<int, MostRows>{});
    return kernels.data();
  }

  template <class Codes, int Bits, int Step>
  static const TileKernel* two_levels() {
    static constexpr auto kernels = []<int... Less>(std::integer_sequence<int, Less...>) {
      // By kMostSumOf16, for Q4_K and for the formats with groups of 16 and up to 6 bits.
      constexpr bool kNarrow = Bits <= (Step == 16 ? 6 : 4) && requires { Dot::kStartsPerGroup; };
      constexpr int kBits = Dot::width_for(Bits, Step);
      return std::array{two_level_tile<Dot, Codes, kBits, Step, kNarrow, Less + 1, Panels>...};
    }
    (std::make_integer_sequence<int, MostRows>{});
    return kernels.data();
  }

  // Null for the rarer formats.
  static const TileKernel* on_packed_codes(const BlockFormat& f) {
    if (f.subscale_bits) {
      if (f.table_bits) return two_levels<TableIndices, 8, 32>();  // IQ4_XS
      if (f.bits == 2) return two_levels<Planes<2>, 2, 16>();      // Q2_K, and so on
      if (f.bits == 3) return two_levels<Planes<3>, 3, 16>();
      if (f.bits == 4) return two_levels<Planes<4>, 4, 32>();
      if (f.bits == 5) return two_levels<Planes<5>, 5, 32>();
      return two_levels<Planes<6>, 6, 16>();
    }
    if (f.expand || f.step() == 16) return nullptr;
    if (f.table_bits > 5) return one_level<TableIndices, 8, 32>();  // IQ4_NL
    if (f.table_bits) return one_level<TableIndices, 5, 32>();      // MXFP4
    if (f.bits == 4) return one_level<Planes<4>, 4, 32>();          // Q4_0, Q4_1, AWQ, GPTQ
    if (f.bits == 5) return one_level<Planes<5>, 5, 32>();          // Q5_0, Q5_1
    if (f.bits == 8) return one_level<Planes<8>, 8, 32>();          // Q8_0, W8A8
    return nullptr;
  }

  // Null unless the codes are plain 4-bit ones.
  static const TileKernel* on_nibbles(const BlockFormat& f) {
    if (f.bits != 4 || f.table_bits || f.expand || f.step() == 16) return nullptr;
    return f.subscale_bits ? two_levels<Planes<4>, 4, 32>() : one_level<Planes<4>, 4, 32>();
  }

  static const TileKernel* on_bytes(const BlockFormat& f) {
    using Bytes = Planes<8>;
    const int bits = f.unpacked_bits();
    if (f.has_two_levels()) {
      if (f.step() == 16)
        return bits <= 6 ? two_levels<Bytes, 6, 16>() : two_levels<Bytes, 8, 16>();
      if (bits == 4) return two_levels<Bytes, 4, 32>();
      return bits <= 5 ? two_levels<Bytes, 5, 32>() : two_levels<Bytes, 8, 32>();
    }
    if (f.step() == 16) return one_level<Bytes, 8, 16>();
    if (bits <= 4) return one_level<Bytes, 4, 32>();
    return bits == 5 ? one_level<Bytes, 5, 32>() : one_level<Bytes, 8, 32>();
  }
};

// A few rows make one or two tiles of PackedRows by one panel, which read the packed codes. More
// are cut into tiles of Rows x Panels, which read unpacked ones unless `on_nibbles` serves.
template <class Dot, int PackedRows, int Rows, int Panels>
void block_gemm(const Gemm& p) {
  static_assert(Panels <= 2);
  const BlockFormat& f = *p.matrix.blocks;
  const TileKernel *one_panel = nullptr, *packed = nullptr;
  if constexpr (Rows >= kRowsThatHideUnpacking)
    if (p.rows > PackedRows) packed = Tiles<Dot, Rows, Panels>::on_nibbles(f);
  if constexpr (PackedRows > 0)
    if (!packed && p.rows <= 2 * PackedRows)
      packed = one_panel = Tiles<Dot, PackedRows, 1>::on_packed_codes(f);
  const TileKernel* kernels = packed ? packed : Tiles<Dot, Rows, Panels>::on_bytes(f);
  const int width = one_panel ? 1 : Panels, tiles = ceil_div(p.rows, one_panel ? PackedRows : Rows);
  const int height = p.rows / tiles, taller = p.rows % tiles;
  const size_t panel_bytes = p.matrix.panel_bytes(), block_bytes = f.superblock_bytes();
  const int inputs = p.matrix.inputs, rest = inputs % kSuperblock;
  const int codes_at = f.codes_at(kSuperblock), last_codes_at = f.codes_at(rest);
  const bool reads_in_place = packed || f.bits == 8;  // whole bytes need no unpacking

  UnpackedBlock weights[Panels];
  Floats totals[kMostGemmRows * Panels];
  // The tiles share the prefetching of the next panels.
  const int pace = ceil_div(width * panel_bytes, tiles * (inputs / 32));
  const int lines = f.bits == 8 && leaves_prefetching_to_hardware(p.rows) ? 1 : ceil_div(pace, 64);
  BlockTile tile{.format = &f, .weights = weights, .x_stride = p.x_stride};

  for (int panel = 0; panel < p.panels(); panel += width) {
    const int count = std::min(width, p.panels() - panel);
    const uint8_t* block = p.matrix.panels + panel * panel_bytes;
    // A tile that overhangs the matrix repeats its panel.
    const size_t apart = count == width ? panel_bytes : 0;
    tile.codes_stride = reads_in_place ? apart : sizeof(UnpackedBlock);
    tile.prefetcher = {block + (width == 1 ? kPrefetchBytes : width * panel_bytes), lines, pace};
    std::fill_n(totals, p.rows * width, splat(0.f));
    for (int first = 0; first < inputs; first += kSuperblock, block += block_bytes) {
      const int n = tile.inputs = std::min(kSuperblock, inputs - first);
      tile.codes = reads_in_place ? block + (n == kSuperblock ? codes_at : last_codes_at)
                                  : weights[0].codes[0][0];
      for (int c = 0; c < width; c++)
        (reads_in_place ? unpack_scales : unpack_block)(f, block + c * apart, n, weights[c]);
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
