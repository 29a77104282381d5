// A stage is work that the pool shares out, with a barrier after it.
#pragma once

#include "row_ops.h"

namespace warmline {

struct Stage {
  Limits limits;
  std::function<void(Context&, const Batch&)> run;
};

// Int8 weights read `quantized`. Float weights and adapters read `x`.
struct Linear {
  Linear(int module, Weights weights, Input x, View<const uint8_t> quantized, Output y);

  Site site;
  Weights weights;
  Input x;
  View<const uint8_t> quantized;
  Output y;
};

Limits combine(Limits a, const Limits& b);

namespace stages {

Stage rows(std::vector<RowOp> ops);
// None of them may write what another reads.
Stage linears(std::vector<Linear> linears);
// Stores the batch's keys and values in `cache`, a row a block, then attends over what is stored.
// Positions below `lag` are left out, and the rest are stored that much earlier.
Stage attention(Input queries, Input keys, Input values, int head_size, float scale, int lag,
                View<uint8_t> cache, bool float32_cache, Output y);

}  // namespace stages
}  // namespace warmline
