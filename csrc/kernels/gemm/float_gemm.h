// The float GEMM: float32 activations times float32, bfloat16 or float16 weights.
//
// Layout: weights are packed in panels of 16 outputs, [input][16], and widened as they are loaded.
// Tile: an outer-product microkernel of kTileRows rows by kTileColumns panels, held in registers.
// Each output is one chain of fused multiply-adds in input order, whatever the tile.
#pragma once

#include "kernels/gemm/quantize.h"

namespace warmline {
namespace {

template <Format F>
INLINE Floats load_weights(const uint8_t* panel, size_t input) {
  if constexpr (F == Format::bfloat16) return load_bfloat16(panel + input * kPanel * 2);
  if constexpr (F == Format::float16) return load_float16(panel + input * kPanel * 2);
  return load(reinterpret_cast<const float*>(panel) + input * kPanel);
}

template <class Body>
INLINE void with_float_format(Format format, Body&& body) {
  if (format == Format::bfloat16) return body(std::integral_constant<Format, Format::bfloat16>{});
  if (format == Format::float16) return body(std::integral_constant<Format, Format::float16>{});
  body(std::integral_constant<Format, Format::float32>{});
}

template <Format F, int Rows, int Panels>
void float_tile(const Gemm& p, int row, int panel) {
  const size_t panel_bytes = p.matrix.panel_bytes(), x_stride = p.x_stride / sizeof(float);
  const uint8_t* w = p.matrix.panels + panel * panel_bytes;
  const float* x = reinterpret_cast<const float*>(p.x) + row * x_stride;
  Floats sums[Rows][Panels] = {};
  if (p.adds_to_y) {
    UNROLL for (int r = 0; r < Rows; r++) {
      UNROLL for (int c = 0; c < Panels; c++) {
        const int first = (panel + c) * kPanel;
        sums[r][c] = load(p.y + (row + r) * p.y_stride + first, p.matrix.outputs - first);
      }
    }
  }
  for (size_t i = 0, inputs = p.matrix.inputs; i < inputs; i++) {
    Floats weights[Panels];
    UNROLL for (int c = 0; c < Panels; c++) {
      weights[c] = load_weights<F>(w + c * panel_bytes, i);
      __builtin_prefetch(w + c * panel_bytes + i * kPanel * (F == Format::float32 ? 4 : 2) + 2048);
    }
    UNROLL for (int r = 0; r < Rows; r++) {
      const Floats input = splat(x[r * x_stride + i]);
      UNROLL for (int c = 0; c < Panels; c++) sums[r][c] = fma(input, weights[c], sums[r][c]);
    }
  }
  UNROLL for (int r = 0; r < Rows; r++) {
    UNROLL for (int c = 0; c < Panels; c++) store_outputs(p, row + r, panel + c, sums[r][c]);
  }
}

void float_gemm(const Gemm& p) {
  with_float_format(p.matrix.format, [&](auto format) {
    for_tiles<kTileRows>(p.rows, [&](int row, auto rows) {
      // Few rows need more panels, or each multiply-add waits for the one before.
      constexpr int kMost = std::max(kTileColumns, rows <= 2 ? 2 : 1);
      for (int panel = 0; panel < p.panels(); panel += kMost)
        with_constant<kMost>(p.panels() - panel, [&](auto panels) {
          float_tile<decltype(format)::value, decltype(rows)::value, panels>(p, row, panel);
        });
    });
  });
}

// Embedding lookup. An int8 row has its Hadamard rotation undone, and fills padded_width(inputs).
void lookup(const Matrix& table, int row, float* y) {
  const uint8_t* panel = table.panels + row / kPanel * table.panel_bytes();
  if (table.format == Format::int8) {
    for (int i = 0; i < padded_width(table.inputs); i++)
      y[i] = (panel[i / 4 * 64 + row % kPanel * 4 + i % 4] - 128) * table.scales[row];
    return hadamard(y, padded_width(table.inputs), hadamard_width(padded_width(table.inputs)));
  }
  if (table.format == Format::float32) {
    for (int i = 0, n = table.inputs; i < n; i++)
      y[i] = read<float>(panel + (i * kPanel + row % kPanel) * sizeof(float));
    return;
  }
  with_float_format(table.format, [&](auto format) {
    for (int i = 0; i < table.inputs; i++) {
      float lanes[kLanes];
      store(lanes, load_weights<format>(panel, i));
      y[i] = lanes[row % kPanel];
    }
  });
}

}  // namespace
}  // namespace warmline
