#include "formats/float_rows.h"

#include <bit>
#include <cmath>
#include <cstring>

namespace warmline {
namespace {

// With masks for branches, so that a loop of these is vectorised.
float from_float16(uint32_t half) {
  const uint32_t magnitude = half & 0x7FFF;
  const uint32_t is_subnormal = -uint32_t(magnitude < 0x400);
  const uint32_t is_special = -uint32_t(magnitude >= 0x7C00);
  const uint32_t normal = ((magnitude << 13) + (112 << 23)) | (is_special & 0x7F800000);
  const uint32_t subnormal = std::bit_cast<uint32_t>(int32_t(magnitude) * 0x1p-24f);
  return std::bit_cast<float>((subnormal & is_subnormal) | (normal & ~is_subnormal) |
                              (half & 0x8000) << 16);
}

bool widen(const Kernels& kernels, const FloatRows& x, int row, float* __restrict y) {
  const uint8_t* from = x.data + row * x.stride;
  const auto half = [=](size_t i) {
    uint16_t bits;
    std::memcpy(&bits, from + 2 * i, 2);
    return uint32_t(bits);
  };
  const size_t n = x.width;
  if (x.format == Format::bfloat16)
    for (size_t i = 0; i < n; i++) y[i] = std::bit_cast<float>(half(i) << 16);
  else if (x.format == Format::float16)
    for (size_t i = 0; i < n; i++) y[i] = from_float16(half(i));
  else
    std::memcpy(y, from, 4 * n);
  return !std::isnan(kernels.peak(y, n));
}

}  // namespace

bool column_squares(Context& context, const FloatRows& x, View<float> sums) {
  require(sums.width == x.width, "the sums don't match the rows");
  context.reserve_scratch(x.width);
  std::atomic<bool> is_finite = true;
  context.pool.run(sums.rows, [&](int64_t run, int thread) {
    float *values = context.scratch(thread), *own = sums[run];
    std::fill_n(own, x.width, 0.f);
    for (int row = x.rows * run / sums.rows; row < x.rows * (run + 1) / sums.rows; row++) {
      if (!widen(context.kernels, x, row, values)) is_finite = false;
      for (int i = 0, n = x.width; i < n; i++) own[i] += values[i] * values[i];
    }
  });
  return is_finite;
}

bool pack(Context& context, Format format, const FloatRows& x, View<const float> factors,
          View<uint8_t> panels, View<float> scales) {
  require(x.width <= kMaxQuantizedWidth, "a row is too wide to quantise");
  const Matrix matrix{format, x.width};
  const int padded = padded_width(x.width), quads = padded / 4;
  require(matrix.is_quantized() && factors.width == x.width &&
              panels.rows == ceil_div(x.rows, kPanel) &&
              size_t(panels.width) == matrix.panel_bytes() &&
              scales.width == int64_t(panels.rows) * kPanel,
          "the arrays to pack don't match");
  const int lane_stride = quads | kLanes;  // keeps the lanes out of each other's cache sets
  context.reserve_scratch(2 * padded + kPanel * lane_stride);
  std::atomic<bool> is_finite = true;
  context.pool.run(panels.rows, [&](int panel, int thread) {
    const Kernels& kernels = context.kernels;
    float *values = context.scratch(thread), *rotated = values + padded;
    auto* lanes = reinterpret_cast<uint32_t*>(rotated + padded);
    const bool is_int4 = format == Format::int4;
    for (int lane = 0; lane < kPanel; lane++) {
      const int row = panel * kPanel + lane;
      if (row >= x.rows)
        std::fill_n(values, x.width, 0.f);
      else if (!widen(kernels, x, row, values))
        is_finite = false;
      kernels.hadamard_rotate(values, factors.data, x.width, rotated);
      auto* integers = reinterpret_cast<int8_t*>(lanes + lane * lane_stride);
      const float scale = is_int4 ? kernels.round_to_int4(rotated, padded, integers)
                                  : kernels.round_to_int8(rotated, padded, false, integers);
      // The two rotations, of weights and of activations, together multiply by their width.
      scales.data[row] = scale / hadamard_width(padded);
    }
    auto* to = reinterpret_cast<uint32_t*>(panels[panel]);
    for (size_t line = 0, lines = panels.width / 64, apart = lane_stride; line < lines; line++)
      for (size_t lane = 0; lane < kPanel; lane++) {
        const uint32_t* own = lanes + lane * apart;
        *to++ = is_int4 ? own[2 * line] | own[2 * line + 1] << 4 : own[line] ^ 0x80808080;
      }
  });
  return is_finite;
}

}  // namespace warmline
