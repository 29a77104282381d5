// How checkpoints lay out their quantised blocks: one reader for each format.
#pragma once

#include <string_view>

#include "kernels/block_format.h"

namespace warmline {

// One output's superblock, with every field on its own. Floats keep their stored bits.
struct RowBlock {
  uint8_t codes[kSuperblock];
  uint32_t scales[kMostGroups];
  uint16_t offsets[kMostGroups];
  uint8_t subscales[2 * kMostGroups];  // and then the sub-offsets
};

// Reads n inputs of a row, from `first` on.
using ReadRow = void (*)(const BlockFormat&, const uint8_t* row, int first, int n, RowBlock&);

struct Reader {
  std::string_view name;
  BlockFormat format;
  ReadRow read;         // null if the blocks are kept as they are
  int table_bytes = 0;  // of its code table or codebook
};

// By GGML's name for the type. Null if unknown.
const Reader* find_ggml_reader(std::string_view name);

// For the blocks of weights/formats/grouped.py.
void read_grouped(const BlockFormat&, const uint8_t* row, int first, int n, RowBlock&);

}  // namespace warmline
