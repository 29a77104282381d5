// The router of a mixture of experts: softmax or sigmoid scores, DeepSeek's correction bias and
// group-limited choice, then the top k. Among equal scores, the lowest index wins.
#include <cmath>
#include <numeric>

#include "stages/row_ops.h"

namespace warmline::row_ops {
namespace {

// Returns the index of the largest value, which it takes out of the running.
int take_largest(float* values, int n) {
  float* largest = std::max_element(values, values + n);
  *largest = -INFINITY;
  return largest - values;
}

// Rules out the experts of all but the best groups. `scratch` has room for experts + groups floats.
void keep_top_groups(const Routing& routing, int experts, float* ranks, float* scratch) {
  const int size = experts / routing.groups;
  float *totals = scratch + experts, *all = scratch;
  for (int group = 0; group < routing.groups; group++) {
    const float* own = ranks + group * size;
    std::copy_n(own, size, scratch);
    totals[group] = 0;
    for (int k = 0; k < routing.group_top_k; k++) totals[group] += own[take_largest(scratch, size)];
  }
  std::copy_n(ranks, experts, all);
  std::fill_n(ranks, experts, -INFINITY);
  for (int k = 0; k < routing.top_groups; k++) {
    const int first = take_largest(totals, routing.groups) * size;
    std::copy_n(all + first, size, ranks + first);
  }
}

}  // namespace

RowOp route(Input logits, Routing routing, Input correction_bias, Input expert_scales, Output y) {
  const int experts = logits.width, top_k = y.width / 2;
  require(top_k > 0 && top_k <= experts, "a route has too many experts");
  require((!correction_bias.data || correction_bias.width == experts) &&
              (!expert_scales.data || expert_scales.width == experts),
          "a router's arrays differ in width");
  require(routing.top_groups > 0 && routing.top_groups <= routing.groups &&
              experts % routing.groups == 0,
          "the experts don't divide into these groups");
  const bool has_groups = routing.top_groups < routing.groups;
  require(!has_groups || routing.group_top_k <= experts / routing.groups, "a group is too small");
  Limits limits;
  limits.fit_rows(logits, y);
  limits.need_scratch(4 * experts);

  const auto run = [=](const Kernels& kernels, const Batch::Row&, int i, float* scores) {
    float total = 1;  // the softmax's denominator, by which `scores` are not yet divided
    if (routing.is_sigmoid)
      kernels.activate(Activation::sigmoid, logits[i], 1, 1, nullptr, experts, scores);
    else
      total = kernels.exponentiate(logits[i], kernels.peak(logits[i], experts), 1, experts, scores);

    float* ranks = scores + experts;  // what experts are chosen by
    std::copy_n(correction_bias.data ? correction_bias.data : scores, experts, ranks);
    if (correction_bias.data) kernels.add_scaled(scores, 1 / total, experts, ranks);
    if (has_groups) keep_top_groups(routing, experts, ranks, ranks + experts);

    float *chosen = y[i], *weights = y[i] + top_k;
    for (int k = 0; k < top_k; k++) {
      const int expert = take_largest(ranks, experts);
      chosen[k] = expert, weights[k] = scores[expert];
    }
    if (routing.normalize)
      total = std::accumulate(weights, weights + top_k, 0.f) + routing.epsilon * total;
    for (int k = 0; k < top_k; k++) {
      const float own = expert_scales.data ? expert_scales.data[int(chosen[k])] : 1;
      weights[k] *= own * routing.scale / total;
    }
  };
  return {limits, run};
}

}  // namespace warmline::row_ops
