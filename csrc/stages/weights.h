// A packed matrix with the memory that it points to, and GEMM dispatch by format.
#pragma once

#include "formats/stored_format.h"

namespace warmline {

struct Weights {
  // `panels` has one row a panel, and `scales` one entry for each of their outputs.
  Weights(Format format, int inputs, int outputs, View<const uint8_t> panels,
          View<const float> scales, View<const float> bias);
  Weights(std::shared_ptr<StoredFormat>, int inputs, int outputs, View<const uint8_t> panels,
          View<const float> bias);

  Matrix matrix;
  std::shared_ptr<void> owners[3];
};

inline Gemm float_gemm_of(const Matrix& floats, int rows, const float* x, size_t x_stride, float* y,
                          size_t y_stride, bool adds_to_y = false) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(x);
  return {floats, rows, bytes, x_stride * sizeof(float), y, y_stride, adds_to_y};
}

// The part of a GEMM that some panels compute.
inline Gemm columns_of(Gemm p, int first_panel, int count) {
  p.matrix = p.matrix.part(first_panel, count), p.y += first_panel * kPanel;
  return p;
}

// A GEMM in any format, of any size.
void gemm(const Kernels&, Gemm, float* scratch);

constexpr int gemm_scratch_floats(const Matrix& matrix) {
  return matrix.format == Format::int4 ? kMostTaskPanels * matrix.panel_bytes() / 2 : 0;
}

}  // namespace warmline
