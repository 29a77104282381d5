// The GEMM for block-quantised weights (GGUF, AWQ, GPTQ) on AMX. The sums, and the order of the
// floats, are those of gemm/block_tiles.h.
//
// Layout: each superblock of a panel is unpacked into the L1 cache, where its codes are B tiles.
// Tile: 16 rows by one panel. With one level of scales, sums are stored after each group. With two,
// the sub-scales are folded into int16 weights, and sums are stored once for each superblock.
#pragma once

#include "kernels/amx/tiles.h"
#include "kernels/gemm/quantize.h"

namespace warmline {
namespace {

constexpr int kLeastBlockRows = 16;  // fewer don't repay the unpacking

// One superblock of one panel, and every row's activations for it.
struct Superblock {
  const BlockFormat& format;
  const UnpackedBlock& weights;
  int inputs;
  const uint8_t* x;
  size_t x_stride;

  const ActivationBlock& row(int r) const {
    return *reinterpret_cast<const ActivationBlock*>(x + r * x_stride);
  }
};

template <int C, int A, int B>
INLINE void sum_group(const Superblock& s, int row, int first, Ints* sums) {
  tile::zero<C>();
  tile::load<A>(s.row(row).values + first, s.x_stride);
  tile::load<B>(s.weights.codes[first / 4], 64);
  tile::multiply<C, A, int8_t, B, uint8_t>();
  tile::store<C>(sums, sizeof(Ints));
}

void add_one_level(const Superblock& s, const RowTiles& tiles, Floats* totals) {
  const int step = s.format.step(), steps = s.inputs / step, apart = step / 16;
  Ints sums[kMostGroups][kTileHeight];
  for (int t = 0, r = 0; t < tiles.count; t++) {
    const int first = tiles.first(t);
    for (int at = 0; at < steps; at++) {  // in alternate registers, so that groups overlap
      if (at % 2) sum_group<1, 5, 7>(s, first, at * step, sums[at]);
      if (at % 2 == 0) sum_group<0, 4, 6>(s, first, at * step, sums[at]);
    }
    for (; r < first + tiles.height; r++) {
      const auto& x = s.row(r).fine;
      Floats group_sums = load(x.sums), total = totals[r];
      if (step == 32) group_sums = group_sums + partner<1>(group_sums);
      int32_t zeros[kMostGroups];
      float x_sums[kMostGroups];
      store(reinterpret_cast<uint8_t*>(zeros),
            round_to_ints(group_sums * splat(float(s.format.zero))));
      store(x_sums, group_sums * load(x.scales));
      if (s.format.offsets != Offsets::none)
        for (int at = 0; at < steps; at++)
          total = fma(splat(x_sums[at * apart]), load(s.weights.offsets[at]), total);
      for (int at = 0; at < steps; at++)
        total = fma(to_floats(sums[at][r - first] - splat(zeros[at * apart])),
                    load(s.weights.scales[at]) * splat(x.scales[at * apart]), total);
      totals[r] = total;
    }
  }
}

// subscale * (code - zero), as two planes of bytes.
struct alignas(64) FoldedWeights {
  uint8_t low[kSuperblock / 4][64], high[kSuperblock / 4][64];

  explicit FoldedWeights(const Superblock& s) {
    using Halves = uint16_t __attribute__((vector_size(64)));
    const uint16_t zero = s.format.zero;
    const int shift = s.format.step() == 16 ? 2 : 3;
    for (int quad = 0; quad < kSuperblock / 4; quad++) {
      Halves codes, subscales;
      std::memcpy(&codes, s.weights.codes[quad], 64);
      std::memcpy(&subscales, s.weights.subscales[quad >> shift], 64);
      const Halves even = ((codes & 255) - zero) * subscales,
                   odd = ((codes >> 8) - zero) * subscales;
      split_bytes(load_ints(&even), load_ints(&odd), low[quad], high[quad]);
    }
  }
};

void add_two_levels(const Superblock& s, const RowTiles& tiles, Floats* totals) {
  const FoldedWeights folded(s);
  Ints low[kMostGemmRows], high[kMostGemmRows];
  for (int t = 0; t < tiles.count; t++) {
    const int first = tiles.first(t);
    tile::zero<0>(), tile::zero<1>();
    for (int at = 0; at < kSuperblock; at += kTileInputs) {
      tile::load<4>(s.row(first).values + at, s.x_stride);
      tile::load<6>(folded.low[at / 4], 64), tile::multiply<0, 4, int8_t, 6, uint8_t>();
      tile::load<7>(folded.high[at / 4], 64), tile::multiply<1, 4, int8_t, 7, int8_t>();
    }
    tile::store<0>(low + first, sizeof(Ints)), tile::store<1>(high + first, sizeof(Ints));
  }
  const int step = s.format.step(), pairs = kSuperblock / step / 2;
  for (int r = 0; r < tiles.rows; r++) {
    const auto& x = s.row(r).coarse;
    Floats scaled = to_floats(low[r] + shift_left(high[r], 8)) * load(s.weights.scales[0]);
    if (s.format.offsets != Offsets::none) {
      Ints offsets = splat(0);
      for (int pair = 0; pair < pairs; pair++)
        offsets = add_pair_products(offsets, splat(read<int32_t>(x.of_each(step) + 2 * pair)),
                                    load_ints(s.weights.suboffsets[pair]));
      scaled = fma(to_floats(offsets), load(s.weights.offsets[0]), scaled);
    }
    totals[r] = fma(scaled, splat(x.scale), totals[r]);
  }
}

void amx_block_gemm(const Gemm& p) {
  if (p.rows < kLeastBlockRows) return vector_kernels.block_gemm(p);
  const BlockFormat& f = *p.matrix.blocks;
  const RowTiles tiles{p.rows};
  const TileShape shape(tiles.height, f.has_two_levels() ? kTileInputs : f.step());
  const size_t block_bytes = f.superblock_bytes();
  UnpackedBlock weights;
  Floats totals[kMostGemmRows];
  for (int panel = 0; panel < p.panels(); panel++) {
    const uint8_t *block = p.matrix.panels + panel * p.matrix.panel_bytes(), *x = p.x;
    std::fill_n(totals, p.rows, splat(0.f));
    for (int left = p.matrix.inputs; left > 0; left -= kSuperblock, x += sizeof(ActivationBlock)) {
      const Superblock s{f, weights, std::min(left, kSuperblock), x, p.x_stride};
      vector_kernels.unpack_block(f, block, s.inputs, weights);
      block += block_bytes;
      for (size_t at = 0; at < block_bytes; at += 64) __builtin_prefetch(block + at, 0, 2);
      (f.has_two_levels() ? add_two_levels : add_one_level)(s, tiles, totals);
    }
    for (int r = 0; r < p.rows; r++) store_outputs(p, r, panel, totals[r]);
  }
}

}  // namespace
}  // namespace warmline
