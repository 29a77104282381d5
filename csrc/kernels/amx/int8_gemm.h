// The int8 GEMM (W8A8, and W4A8 once unpacked) on AMX.
//
// Layout: as in gemm/vnni_gemm.h. 64 inputs of a panel are a B tile as they lie.
// Tile: 2 x 2 tiles of sums, which is 32 rows by 32 outputs, stay in registers over all inputs.
#pragma once

#include "kernels/amx/tiles.h"
#include "kernels/gemm/quantize.h"

namespace warmline {
namespace {

constexpr int kLeastInt8Rows = 8;  // fewer are bound by memory, where vectors do as well

// `sums` is [row][Panels]. The lines from `ahead` on are prefetched, `lines` for each 64 inputs.
template <int Tiles, int Panels>
void int8_tiles(const Gemm& p, const int (&rows)[2], const uint8_t* w, Ints* sums,
                const uint8_t*& ahead, int lines) {
  const size_t panel_bytes = p.matrix.panel_bytes(), stride = p.x_stride;
  const uint8_t* x = p.x + kHeaderBytes;
  tile::zero<0>(), tile::zero<1>(), tile::zero<2>(), tile::zero<3>();
  for (const uint8_t* end = w + panel_bytes; w < end; w += kTileInputs * kPanel, x += kTileInputs) {
    tile::load<4>(x + rows[0] * stride, stride);
    tile::load<6>(w, 64);
    tile::multiply<0, 4, int8_t, 6, uint8_t>();
    if (Panels > 1) tile::load<7>(w + panel_bytes, 64), tile::multiply<1, 4, int8_t, 7, uint8_t>();
    if (Tiles > 1) {
      tile::load<5>(x + rows[1] * stride, stride);
      tile::multiply<2, 5, int8_t, 6, uint8_t>();
      if (Panels > 1) tile::multiply<3, 5, int8_t, 7, uint8_t>();
    }
    for (int line = 0; line < lines; line++, ahead += 64) __builtin_prefetch(ahead, 0, 2);
  }
  constexpr size_t kStride = Panels * sizeof(Ints);
  tile::store<0>(sums + rows[0] * Panels, kStride);
  if (Panels > 1) tile::store<1>(sums + rows[0] * Panels + 1, kStride);
  if (Tiles > 1) tile::store<2>(sums + rows[1] * Panels, kStride);
  if (Tiles > 1 && Panels > 1) tile::store<3>(sums + rows[1] * Panels + 1, kStride);
}

// Of up to kMostGemmRows rows.
void int8_band(const Gemm& p) {
  const RowTiles tiles{p.rows};
  const TileShape shape(tiles.height, kTileInputs);
  const size_t panel_bytes = p.matrix.panel_bytes();
  // The passes over two panels share the fetching of the next two, or of their int4 originals.
  const int shrink = p.origin ? 2 : 1, lines = ceil_div(32 / shrink, ceil_div(tiles.count, 2));
  Ints sums[kMostGemmRows * 2];
  for (int panel = 0; panel < p.panels(); panel += 2) {
    const int panels = std::min(2, p.panels() - panel);
    const uint8_t* w = p.matrix.panels + panel * panel_bytes;
    const uint8_t* ahead =
        p.origin ? p.origin + (p.panels() + panel) * panel_bytes / 2 : w + 2 * panel_bytes;
    for (int t = 0; t < tiles.count; t += 2)
      with_constant<2>(tiles.count - t, [&](auto height) {
        with_constant<2>(panels, [&](auto width) {
          int8_tiles<decltype(height)::value, width>(p, {tiles.first(t), tiles.first(t + 1)}, w,
                                                     sums, ahead, lines);
        });
      });
    store_sums_slow_path(p, 0, panel, p.rows, panels, sums);
  }
}

void amx_int8_gemm(const Gemm& whole) {
  if (whole.rows < kLeastInt8Rows || whole.matrix.format != Format::int8)
    return vector_kernels.int8_gemm(whole);
  Gemm p = whole;
  for (int left = whole.rows; left > 0; left -= p.rows) {
    p.rows = ceil_div(left, ceil_div(left, kMostGemmRows));
    int8_band(p);
    p.x += p.rows * p.x_stride, p.y += p.rows * p.y_stride;
  }
}

}  // namespace
}  // namespace warmline
