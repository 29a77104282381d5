// Passes over a float checkpoint's rows, where they lie in its file: column statistics, and
// quantising to int8 and int4. Each returns whether every value was finite.
#pragma once

#include "runtime/context.h"

namespace warmline {

struct FloatRows {
  Format format;        // bfloat16, float16 or float32
  const uint8_t* data;  // at any address
  int rows, width;
  int64_t stride;  // bytes
};

// The sum of squares of each column. The rows are cut into as many even runs as `sums` has rows.
bool column_squares(Context&, const FloatRows&, View<float> sums);

// Quantises rows * factors into panels and scales. Zeros fill the last panel.
bool pack(Context&, Format, const FloatRows&, View<const float> factors, View<uint8_t> panels,
          View<float> scales);

}  // namespace warmline
