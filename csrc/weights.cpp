#include "weights.h"

#include <cstring>

namespace warmline {

Weights::Weights(Format format, int inputs, int outputs, View<const uint8_t> panels,
                 View<const float> scales, View<const float> bias)
    : matrix{format, inputs, outputs, panels.data, scales.data, bias.data},
      owners{panels.owner, scales.owner, bias.owner} {
  require(inputs > 0 && outputs > 0 && std::max(inputs, outputs) < 1 << 24, "odd matrix size");
  require(panels.rows == ceil_div(outputs, kPanel) &&
              size_t(panels.width) == matrix.panel_bytes() && panels.stride == size_t(panels.width),
          "panels don't match the matrix");
  require(!bias.data || bias.width == outputs, "the bias doesn't match the matrix");
  if (format != Format::int8) return;
  require(scales.width == panels.rows * kPanel, "scales don't match the matrix");
  require(inputs <= 1 << 19, "an int8 sum over so many inputs could pass 32 bits");
}

void pack_int8(Context& context, View<const float> rows, View<const float> factors,
               View<uint8_t> panels, View<float> scales) {
  const int padded = padded_width(rows.width);
  require(factors.width == rows.width && rows.rows == panels.rows * kPanel &&
              panels.width == padded * kPanel && scales.width == rows.rows,
          "the arrays to pack don't match");
  context.reserve_scratch(padded + padded / 4);
  context.pool.run(panels.rows, [&](int panel, int thread) {
    float* scratch = context.scratch(thread);
    auto* integers = reinterpret_cast<int8_t*>(scratch + padded);
    for (int lane = 0; lane < kPanel; lane++) {
      const int row = panel * kPanel + lane;
      const float scale =
          context.kernels.quantize(rows[row], factors.data, rows.width, scratch, integers);
      // The two rotations, of weights and of activations, together multiply by their width.
      scales.data[row] = scale / rotation_width(padded);
      for (int i = 0; i < padded; i += 4) {
        uint32_t quad;
        std::memcpy(&quad, integers + i, 4);
        quad ^= 0x80808080;
        std::memcpy(panels[panel] + i * kPanel + 4 * lane, &quad, 4);
      }
    }
  });
}

}  // namespace warmline
