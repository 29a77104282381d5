// The int8 GEMM (W8A8 and W4A8) for 4-way byte dot products: vpdpbusd in VNNI, sdot on Arm.
//
// Layout: a panel is [input / 4][16 outputs][4], so one vector holds a quad (four consecutive
// inputs) of 16 outputs. An activation row is its int8 values in order; each quad is broadcast.
// Tile: Rows x Panels int32 accumulators stay in registers over all inputs, and are scaled once.
// int4 weights are expanded to bytes in registers, by a table lookup.
#pragma once

#include "kernels/gemm/quantize.h"

namespace warmline {
namespace {

template <Format F, int Rows, int Panels>
void vnni_tile(const Gemm& p, int row, int panel) {
  const size_t panel_bytes = p.matrix.panel_bytes(), x_stride = p.x_stride;
  const uint8_t* w = p.matrix.panels + panel * panel_bytes;
  const uint8_t* x = p.x + row * x_stride + kHeaderBytes;
  const bool to_l1 = prefetches_to_l1();
  const uint8_t* ahead = prefetch_start<Rows, Panels>(p, w, row, /*in_order=*/to_l1);
  const size_t pace = ceil_div(64 * Rows * (to_l1 ? Panels : 1), p.rows);
  constexpr int kQuads = 64 / kQuadBytes<F>;  // in a cache line
  const bool is_sparse =
      F == Format::int8 && Rows <= 2 && Panels == 1 && leaves_prefetching_to_hardware(p.rows);
  const uintptr_t skipped_lines = is_sparse ? 7 * 64 : 0;  // as bits of an address

  UNROLL for (int r = 0; r < Rows; r++) {
    UNROLL for (int c = 0; c < Panels; c++)
        __builtin_prefetch(p.y + (row + r) * p.y_stride + (panel + c) * kPanel, 1);
  }
  constexpr bool kTakesTurns = kQuads > 1 && Rows * Panels <= kMostSumsThatStall;
  Ints sums[Rows][Panels] = {}, odd_sums[Rows][Panels] = {};
  for (const uint8_t* end = w + panel_bytes; w < end; w += 64, x += 4 * kQuads, ahead += pace) {
    if (!(uintptr_t(w) & skipped_lines)) {
      UNROLL for (int c = 0; c < Panels; c++)
          prefetch_line(ahead + c * (to_l1 ? 64 : panel_bytes), to_l1);
    }
    UNROLL for (int quad = 0; quad < kQuads; quad++) {
      auto& own = kTakesTurns && quad % 2 ? odd_sums : sums;
      Ints weights[Panels];
      UNROLL for (int c = 0; c < Panels; c++) weights[c] = load_quad<F>(w + c * panel_bytes, quad);
      UNROLL for (int r = 0; r < Rows; r++) {
        const Ints inputs = splat(read<int32_t>(x + r * x_stride + 4 * quad));
        UNROLL for (int c = 0; c < Panels; c++) own[r][c] =
            dot4_accumulate(own[r][c], weights[c], inputs);
      }
    }
  }
  if constexpr (kTakesTurns) add_tile(sums, odd_sums);
  store_sums(p, row, panel, sums);
}

template <int MostRows, int MostPanels>
void vnni_gemm(const Gemm& p) {
  const auto tile = [&](auto format, auto rows, auto panels, int row, int panel) {
    vnni_tile<format, rows, panels>(p, row, panel);
  };
  if (streams_one_panel(p)) return for_quantized_tiles<MostRows, 1>(p, tile);
  for_quantized_tiles<MostRows, MostPanels>(p, tile);
}

}  // namespace
}  // namespace warmline
