// Ops in which a row depends on that row alone, so that a run of them needs no barrier.
#pragma once

#include <functional>

#include "stages/activations.h"
#include "stages/lora.h"

namespace warmline {

struct RowOp {
  Limits limits;
  std::function<void(const Kernels&, const Batch::Row&, int index, float* scratch)> run;
  // Of an op whose superblocks of 256 columns are independent too: its width, and a run of some.
  int columns = 0;
  std::function<void(const Kernels&, int index, int first, int count)> run_columns = {};
};

using Input = View<const float>;
using Output = View<float>;

// As `Routing` in program/ops.py.
struct Routing {
  bool is_sigmoid, normalize;
  float epsilon, scale;
  int groups, top_groups, group_top_k;
};

enum class EmbedBy { token, position, token_type };

inline int chosen_expert(const float* route, int slot, int experts) {
  return route[slot] >= 0 && route[slot] < experts ? int(route[slot]) : 0;
}

// `module` is the index that adapters know it by. Rope, add and activate may write over their first
// input.
namespace row_ops {

// An int8 table is a linear's matrix, and `smoothing` is that linear's smoothing factors.
RowOp embed(int module, Weights table, Input smoothing, EmbedBy, Output y);
// The cosines, then the sines, of the position times each frequency, all times `factor`.
// With `axes`, each frequency has the position on its own axis (M-RoPE).
RowOp angles(Input frequencies, float factor, Output y, std::vector<int> axes);
// For an image token, its embedding from `column` on replaces x, or is added to it.
RowOp image_embedding(Input x, int column, bool is_added, Output y);
RowOp clamp(Input x, Input low, Input high, Output y);
// Llama 4's factor on the queries: 1 + beta * ln(1 + position / period), in whole periods.
RowOp attention_temperature(float beta, int period, Output y);
// RoPE on the first angles.width dimensions of each head.
// Interleaved pairs (2i, 2i + 1) come out at (i, i + half), in queries and keys alike.
RowOp rope(Input x, Input angles, int head_size, bool interleaved, Output y);
RowOp add(Input a, Input b, Output y);
// Of each part of x that is as wide as the weight.
RowOp norm(int module, Input x, Input weight, Input bias, bool centre, float epsilon, Output y);
// activation(x / limit) * limit * times. `times` may be absent, or one number for the row.
RowOp activate(Activation, Input x, Input times, float limit, Output y);
// gpt-oss's: silu(min(gate, bound) / limit) * limit * (clamp(up, -bound, bound) + 1).
RowOp clamped_swiglu(Input gate, Input up, float limit, float bound, Output y);
// Per-token activation quantisation: smoothing by `factors`, a Hadamard rotation, then int8.
// With a route, x has a part for each chosen expert, and `factors` a row for each expert.
RowOp quantize(Input x, Input factors, Input route, View<uint8_t> y);
// The same for block-quantised weights: int8, with a scale for each `group` of a part's n inputs.
// `orders` may say in what order the weights want them. With a route it has a row for each expert,
// and y has a part for each chosen one, even if they share x.
RowOp quantize_blocks(Input x, int n, int group, View<const int32_t> orders, Input route,
                      View<uint8_t> y);
// The same columns of each `period`, from `offset` on.
RowOp pick(Input x, int period, int offset, Output y);
// The top k experts' indices, then their weights; see router.cpp. Either vector may be absent.
RowOp route(Input logits, Routing, Input correction_bias, Input expert_scales, Output y);
// The sum of the chosen experts' parts of x, by the route's weights.
RowOp mix(Input x, Input route, Output y);
// Gathers the rows that need logits: y[i] = x[the row's source].
RowOp select(Input x, Output y);
// The inputs side by side, times `factor`.
RowOp join(std::vector<Input> parts, float factor, Output y);
// y[ids[j]] = x[j], and a logit that is never sampled elsewhere.
RowOp spread(Input x, std::vector<int32_t> ids, Output y);

// Saves hidden states for a draft head. A store has a row per KV cache block, and in it a vector
// for each position, as float32 or bfloat16.
RowOp keep(Input x, View<uint8_t> store);
// What was kept `lag` positions before.
RowOp recall(View<const uint8_t> store, int lag, Output y);

}  // namespace row_ops
}  // namespace warmline
