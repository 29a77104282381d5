// The GEMM for FP8 (E4M3) weights with block or channel scales, on float32 activations (W8A32).
//
// Layout: as in block_format.h, with 8-bit codes and float32 scales.
// Tile: kTileRows rows by a few panels. Weights are widened and scaled in registers, and each
// output is one chain of fused multiply-adds, so the bits are those of the float32 GEMM.
#pragma once

#include "kernels/gemm/block_unpack.h"
#include "kernels/gemm/quantize.h"

namespace warmline {
namespace {

template <int Rows, int Panels>
void fp8_tile(const Gemm& p, int row, int panel) {
  const BlockFormat& f = *p.matrix.blocks;
  const size_t x_stride = p.x_stride / sizeof(float), panel_bytes = p.matrix.panel_bytes();
  const float* x = reinterpret_cast<const float*>(p.x) + row * x_stride;
  const uint8_t* w = p.matrix.panels + panel * panel_bytes;
  size_t apart[Panels];  // a tile that overhangs the matrix repeats its last panel
  UNROLL for (int c = 0; c < Panels; c++) apart[c] =
      std::min(c, p.panels() - 1 - panel) * panel_bytes;

  Floats sums[Rows][Panels] = {};
  for (int left = p.matrix.inputs; left > 0; left -= kSuperblock) {
    const int n = std::min(left, kSuperblock);
    const uint8_t* group_scales = w;
    w += f.codes_at(n);
    for (int first = 0; first < n; first += f.group, group_scales += 64) {
      Floats scales[Panels];
      UNROLL for (int c = 0; c < Panels; c++) scales[c] =
          load(reinterpret_cast<const float*>(group_scales + apart[c])) * splat(0x1p120f);
      for (const float* end = x + std::min(f.group, n - first); x < end; x += 4, w += 64) {
        UNROLL for (int c = 0; c < Panels; c++) __builtin_prefetch(w + apart[c] + 2048);
        UNROLL for (int j = 0; j < 4; j++) {
          Floats weights[Panels];
          UNROLL for (int c = 0; c < Panels; c++) weights[c] =
              small_fp8(shift_left(load_ints(w + apart[c]), 24 - 8 * j)) * scales[c];
          UNROLL for (int r = 0; r < Rows; r++) {
            const Floats input = splat(x[r * x_stride + j]);
            UNROLL for (int c = 0; c < Panels; c++) sums[r][c] = fma(input, weights[c], sums[r][c]);
          }
        }
      }
    }
  }
  UNROLL for (int r = 0; r < Rows; r++) {
    UNROLL for (int c = 0; c < Panels; c++) {
      if (panel + c < p.panels()) store_outputs(p, row + r, panel + c, sums[r][c]);
    }
  }
}

inline void fp8_gemm(const Gemm& p) {
  for_tiles<kTileRows>(p.rows, [&](int row, auto rows) {
    // Few rows need more panels, or each multiply-add waits for the one before.
    constexpr int kPanels = kTileColumns > 1 ? (rows <= 4 ? 4 : 2) : (rows == 1 ? 2 : 1);
    for (int panel = 0; panel < p.panels(); panel += kPanels)
      fp8_tile<rows, kPanels>(p, row, panel);
  });
}

}  // namespace
}  // namespace warmline
