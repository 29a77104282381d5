#include "stages/weights.h"

namespace warmline {
namespace {

void check(const Matrix& matrix, const View<const uint8_t>& panels, const View<const float>& bias) {
  const int inputs = matrix.inputs, outputs = matrix.outputs;
  require(inputs > 0 && outputs > 0 && std::max(inputs, outputs) < kMaxOutputs, "odd matrix size");
  require(panels.rows == ceil_div(outputs, kPanel) &&
              size_t(panels.width) == matrix.panel_bytes() && panels.stride == size_t(panels.width),
          "panels don't match the matrix");
  require(!bias.data || bias.width == outputs, "the bias doesn't match the matrix");
}

}  // namespace

Weights::Weights(Format format, int inputs, int outputs, View<const uint8_t> panels,
                 View<const float> scales, View<const float> bias)
    : matrix{format, inputs, outputs, panels.data, scales.data, bias.data},
      owners{panels.owner, scales.owner, bias.owner} {
  require(format != Format::blocks, "block-quantised weights need their format");
  check(matrix, panels, bias);
  if (!matrix.is_quantized()) return;
  require(scales.width == panels.rows * kPanel, "scales don't match the matrix");
  require(inputs <= kMaxQuantizedWidth, "a row is too wide to quantise");
}

Weights::Weights(std::shared_ptr<StoredFormat> format, int inputs, int outputs,
                 View<const uint8_t> panels, View<const float> bias)
    : matrix{Format::blocks, inputs, outputs, panels.data, nullptr, bias.data, format.get()},
      owners{panels.owner, format, bias.owner} {
  require(format->fits(inputs), "a row is not whole blocks");
  check(matrix, panels, bias);
}

void gemm(const Kernels& kernels, Gemm p, float* scratch) {
  if (p.matrix.blocks && p.matrix.blocks->is_fp8) return kernels.fp8_gemm(p);
  if (p.matrix.blocks) {
    for (int left = p.rows; left > 0; left -= p.rows) {
      p.rows = ceil_div(left, ceil_div(left, kMostGemmRows));
      kernels.block_gemm(p);
      p.x += p.rows * p.x_stride, p.y += p.rows * p.y_stride;
    }
    return;
  }
  if (!p.matrix.is_quantized()) return kernels.float_gemm(p);
  if (p.matrix.format == Format::int4 && p.rows >= kernels.rows_worth_unpacking) {
    if (p.panels() > kMostTaskPanels) {  // which is all that the scratch memory holds
      for (int panel = 0; panel < p.panels(); panel += kMostTaskPanels)
        gemm(kernels, columns_of(p, panel, kMostTaskPanels), scratch);
      return;
    }
    kernels.unpack(p.matrix, reinterpret_cast<uint8_t*>(scratch));
    p.origin = p.matrix.panels;
    p.matrix.format = Format::int8, p.matrix.panels = reinterpret_cast<uint8_t*>(scratch);
  }
  kernels.int8_gemm(p);

  p.matrix.bias = nullptr;
  for (int row = 0; row < p.rows; row++, p.x += p.x_stride, p.y += p.y_stride)
    if (reinterpret_cast<const QuantizedHeader*>(p.x)->has_remainder)
      kernels.int8_gemm(
          {p.matrix, 1, p.x + layout_bytes(p.matrix.inputs), 0, p.y, 0, /*adds_to_y=*/true});
}

}  // namespace warmline
