// What happens to one vector between two GEMMs. Row ops and the experts' stage share these.
#pragma once

#include "runtime/context.h"

namespace warmline {

// activation(gate / limit) * limit * up, where `up` may be null. With a bound it is gpt-oss's
// clamped SwiGLU, which takes min(gate, bound) and clamp(up, -bound, bound) + 1.
struct Glu {
  Activation kind;
  float limit, bound;

  // `y` may be `gate`. `scratch` has room for n floats.
  void apply(const Kernels& kernels, const float* gate, const float* up, int n, float* y,
             float* scratch) const {
    if (const float most = bound) {
      for (int i = 0; i < n; i++) scratch[i] = std::min(std::max(up[i], -most), most) + 1;
      for (int i = 0; i < n; i++) y[i] = std::min(gate[i], most);
      gate = y, up = scratch;
    }
    kernels.activate(kind, gate, 1 / limit, limit, up, n, y);
  }
};

// Quantises n activations to int8. For Warmline's own formats they are smoothed by `factors` and
// rotated. For block-quantised weights they are put in `orders`, if any, and get a scale for each
// `group`. Either array has a row for each expert, or one for all.
struct Quantizer {
  int n, group;
  View<const float> factors;
  View<const int32_t> orders;

  int scratch_floats() const { return padded_width(n) / 4 * 5; }

  void apply(const Kernels& kernels, const float* x, int expert, uint8_t* y, float* scratch) const {
    if (group) return quantize_blocks(kernels, x, expert, y, scratch);
    const int padded = padded_width(n);
    auto* integers = reinterpret_cast<int8_t*>(scratch + padded);
    const float* own = factors[expert < factors.rows ? expert : 0];
    const bool has_outliers = kernels.hadamard_rotate(x, own, n, scratch);
    for (int part = 0; part <= has_outliers; part++) {
      const bool keeps_error = part < has_outliers;  // for the next part to round
      const float scale = kernels.round_to_int8(scratch, padded, keeps_error, integers);
      kernels.arrange(integers, padded, scale, y + part * layout_bytes(n));
    }
    reinterpret_cast<QuantizedHeader*>(y)->has_remainder = has_outliers;
  }

 private:
  void quantize_blocks(const Kernels& kernels, const float* x, int expert, uint8_t* y,
                       float* ordered) const {
    if (orders.data) {
      const int32_t* order = orders[expert < orders.rows ? expert : 0];
      std::transform(order, order + n, ordered, [&](uint32_t i) { return x[std::min(i, n - 1u)]; });
    }
    kernels.quantize_blocks(orders.data ? ordered : x, n, group,
                            reinterpret_cast<ActivationBlock*>(y));
  }
};

}  // namespace warmline
