// A stage is one step of a forward pass: one or more parallel jobs, each ending in a barrier.
#pragma once

#include "stages/row_ops.h"

namespace warmline {

struct Stage {
  Limits limits;
  std::function<void(Context&, const Batch&)> run;
};

// Quantised weights read `quantized`. Float weights and adapters read `x`.
struct Linear {
  Linear(int module, Weights weights, Input x, View<const uint8_t> quantized, Output y);

  ModuleId target;
  Weights weights;
  Input x;
  View<const uint8_t> quantized;
  Output y;
};

// The same for each of a row's chosen experts, whose outputs lie side by side. So do their inputs,
// unless they share one.
struct Experts {
  int module;
  std::vector<Weights> weights;
  Input x;
  View<const uint8_t> quantized;
  Output y;
};

// As `PoolingMode` in program/ops.py.
enum class PoolingMode { mean, mean_sqrt_len_tokens, weightedmean, max, lasttoken };

Limits combine(Limits a, const Limits& b);

namespace stages {

Stage rows(std::vector<RowOp> ops);
// None of them may write what another reads.
Stage linears(std::vector<Linear> linears);
Stage experts(Input route, std::vector<Experts> projections);
// Each chosen expert's whole MLP: gate and up, or up alone, which have no `y`; then `down`, which
// has no `x`. Its input is quantised by a Quantizer with these `factors` or `orders`.
Stage expert_mlps(Input route, std::vector<Experts> projections, Glu, Experts down, Input factors,
                  View<const int32_t> orders);
// Stores the batch's keys and values, if there are any, then attends over what is stored.
// Positions below `lag` are left out, and the rest are stored that much earlier.
// A `soft_cap` of 0 is none. `sinks` has a logit for each query head, or is absent.
Stage attention(Input queries, Input keys, Input values, int head_size, float scale, int window,
                int lag, State cache, CacheFormat format, Output y, float soft_cap, Input sinks,
                bool sees_images);
// The same for multi-head latent attention. Queries and outputs have a latent's width per head.
Stage latent_attention(Input queries, Input rope_queries, Input latents, Input rope_keys,
                       float scale, int lag, State cache, CacheFormat format, Output y);
// Attention within each of the batch's sequences, with no cache; see EncoderHead in kernels.h.
// `bias` is [head][bucket], or absent. It works in int16, unless the format is float32.
Stage encoder_attention(Input queries, Input keys, Input values, int head_size, float scale,
                        int before, int after, Input bias, std::vector<int32_t> buckets,
                        CacheFormat format, Output y);
// Reduces each sequence's pooled rows to one, which it writes at the first of them.
Stage pool(PoolingMode, Input x, Output y);
// A causal depthwise convolution. `weights` is [channel][tap], and the last tap is the present.
Stage convolve(Input x, Input weights, Input bias, int head_size, State recent, Output y);
// `decays` and `rates` have an entry for each value head. The first is exp(-exp(decay_logs) *
// softplus(decays + decay_shifts)), and the second is its sigmoid.
Stage delta_rule(Input queries, Input keys, Input values, Input decays, Input rates,
                 Input decay_logs, Input decay_shifts, int key_size, State state, Output y);
// Mamba-2's selective scan, with the time step softplus(dt + dt_bias), clamped. `skip` is D. Groups
// of heads share `b` and `c`.
Stage mamba2(Input x, Input dt, Input a_log, Input dt_bias, Input skip, Input b, Input c,
             int state_size, float dt_min, float dt_max, State state, Output y);
// All-gather: every rank's x, side by side. A row is `slots` vectors, of which each rank has its
// own width.
Stage gather(Input x, std::vector<int> widths, int slots, Output y);

}  // namespace stages
}  // namespace warmline
