// Ops in which a row depends on that row alone, so that a run of them needs no barrier.
#pragma once

#include <functional>

#include "adapter.h"

namespace warmline {

struct RowOp {
  Limits limits;
  std::function<void(const Kernels&, const Batch::Row&, int index, float* scratch)> run;
};

using Input = View<const float>;
using Output = View<float>;

// `module` is the index that adapters know it by.
namespace row_ops {

RowOp embed(int module, Weights table, bool by_position, Output y);
// The cosines, then the sines, of the position times each frequency, all times `factor`.
RowOp angles(Input frequencies, float factor, Output y);
RowOp rope(Input x, Input angles, Output y);
RowOp add(Input a, Input b, Output y);
RowOp norm(int module, Input x, Input weight, Input bias, bool centre, float epsilon, Output y);
RowOp activate(Activation, Input x, Input times, Output y);
RowOp quantize(Input x, Input factors, View<uint8_t> y);
// Copies each row's source.
RowOp select(Input x, Output y);
// The inputs side by side, times `factor`.
RowOp join(std::vector<Input> parts, float factor, Output y);
// y[ids[j]] = x[j], and a logit that is never sampled elsewhere.
RowOp spread(Input x, std::vector<int32_t> ids, Output y);

// A store has a row a block, and in it a vector for each position, as float32 or bfloat16.
RowOp keep(Input x, View<uint8_t> store);
// What was kept `lag` positions before.
RowOp recall(View<const uint8_t> store, int lag, Output y);

}  // namespace row_ops
}  // namespace warmline
