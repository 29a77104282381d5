// A checkpoint's quantised format, and the lossless repacking of its rows into panels.
#pragma once

#include "formats/readers.h"
#include "runtime/context.h"

namespace warmline {

class StoredFormat : public BlockFormat {
 public:
  // One of GGML's types. `code_table` has the values that its codes stand for, if they are indices.
  StoredFormat(const std::string& name, const std::vector<int8_t>& code_table);
  // A GroupedFormat of weights/formats/grouped.py.
  StoredFormat(int block_inputs, int bits, bool has_zero_points, Format scale_type, bool is_fp8);
  StoredFormat(const StoredFormat&) = delete;

  bool fits(int inputs) const {
    return inputs > 0 && inputs <= kMaxQuantizedWidth && inputs % 32 == 0 &&
           inputs % stored_inputs == 0;
  }

  ReadRow read = read_grouped;

 private:
  std::vector<uint8_t> codebook_;
};

// Fills a panel for each 16 of the file's rows. Returns whether every weight is finite.
bool repack(Context&, const StoredFormat&, int inputs, View<const uint8_t> rows,
            View<uint8_t> panels);

// Dequantises one row of a matrix: the embedding lookup.
void decode_row(const Kernels&, const Matrix&, int row, float* y);

}  // namespace warmline
