// The stages of recurrent layers, which go through a sequence in order. A sequence's consecutive
// cache blocks may be the same memory, when no snapshot of its state is kept.
#include <cmath>

#include "stages/stages.h"

namespace warmline::stages {
namespace {

// Calls f(span, head, thread) for each of both.
template <class F>
void for_heads(Context& context, const Batch& batch, int heads, const F& f) {
  context.pool.run(int(batch.spans.size()) * heads, [&](int task, int thread) {
    f(batch.spans[task % batch.spans.size()], task / int(batch.spans.size()), thread);
  });
}

// -exp(A_log) for each head. In doubles, which every library rounds to the same float.
std::vector<float> negated_exponentials(Input logs) {
  std::vector<float> a(logs.width);
  for (int head = 0; head < logs.width; head++) a[head] = -std::exp(double(logs.data[head]));
  return a;
}

// What the delta rule and Mamba-2 share: a state matrix per value head, kept as in delta_rule.h.
struct LinearAttention {
  Input queries, keys, values;
  int heads, key_size;
  State state;
  Output y;

  Limits checked_limits() const {
    require(key_size > 0 && key_size <= 4096 && heads > 0 && keys.width >= key_size &&
                keys.width % key_size == 0 && heads % (keys.width / key_size) == 0 &&
                queries.width == keys.width && values.width > 0 && values.width % heads == 0 &&
                values.width / heads <= 4096 && y.width == values.width,
            "a recurrent layer's arrays don't match");
    const int value_size = values.width / heads;
    require(state.blocks.width == int64_t(4) * heads * delta_block_floats(key_size, value_size),
            "the state doesn't match the heads");
    Limits limits = state.limits();
    limits.need_scratch(delta_scratch_floats(key_size, value_size));
    limits.fit_rows(queries, keys, values, y);
    return limits;
  }

  // Runs the kernel on each head and block, after set_gates(rows, r, batch row, head) for each row.
  template <class SetGates>
  void run(Context& context, const Batch& batch, decltype(Kernels::delta_rule) kernel,
           const SetGates& set_gates) const {
    const int value_size = values.width / heads, group = heads / (keys.width / key_size);
    const size_t floats = delta_block_floats(key_size, value_size);
    for_heads(context, batch, heads, [&](const Batch::Span& span, int head, int thread) {
      for (int i = span.first_row, end = i + span.rows; i < end;) {
        const Batch::Row& row = batch.rows[i];
        const auto block_at = [&](int position) {
          return reinterpret_cast<float*>(state.at(row, position)) + head * floats;
        };
        const int first = row.position % kBlockTokens, column = head / group * key_size;
        DeltaRows d{
            .key_size = key_size,
            .value_size = value_size,
            .first = first,
            .rows = std::min(kBlockTokens - first, end - i),
            .previous = row.position ? block_at(row.position - 1) : nullptr,
            .block = block_at(row.position),
            .queries = queries[i] + column,
            .keys = keys[i] + column,
            .values = values[i] + head * value_size,
            .query_stride = queries.stride,
            .key_stride = keys.stride,
            .value_stride = values.stride,
            .y = y[i] + head * value_size,
            .y_stride = y.stride,
        };
        for (int r = 0; r < d.rows; r++, i++) set_gates(d, r, i, head);
        kernel(d, context.scratch(thread));
      }
    });
  }
};

}  // namespace

Stage convolve(Input x, Input weights, Input bias, int head_size, State recent, Output y) {
  require(head_size > 0 && x.width > 0 && x.width % head_size == 0 && y.width == x.width &&
              weights.width % x.width == 0 && weights.width > 0 &&
              (!bias.data || bias.width == x.width) && weights.width / x.width <= kBlockTokens &&
              recent.blocks.width == int64_t(x.width) * kBlockTokens * 4,
          "a convolution's arrays don't match");
  const int count = weights.width / x.width;
  std::vector<float> by_tap(weights.width);
  for (int i = 0; i < weights.width; i++) by_tap[i % count * x.width + i / count] = weights.data[i];
  Limits limits = recent.limits();
  limits.fit_rows(x, y);

  return {
      limits, [=](Context& context, const Batch& batch) {
        for_heads(context, batch, x.width / head_size, [&](const Batch::Span& span, int head, int) {
          const int column = head * head_size;
          for (int i = span.first_row, end = i + span.rows; i < end; i++) {
            const Batch::Row& row = batch.rows[i];
            const int ahead = std::min(i + 4, end - 1);
            prefetch_floats(x[ahead] + column, head_size);
            prefetch_floats(y[ahead] + column, head_size);
            const int used = std::min(count, row.position + 1);
            float* taps[kBlockTokens];
            for (int k = 0, position = row.position + 1 - used; k < used; k++, position++)
              taps[k] = reinterpret_cast<float*>(recent.at(row, position)) + column * kBlockTokens +
                        position % kBlockTokens * head_size;
            std::copy_n(x[i] + column, head_size, taps[used - 1]);
            context.kernels.convolve(taps, used, &by_tap[(count - used) * x.width + column],
                                     x.width, head_size, y[i] + column);
            if (bias.data)
              context.kernels.add(y[i] + column, bias.data + column, head_size, y[i] + column);
          }
        });
      }};
}

Stage delta_rule(Input queries, Input keys, Input values, Input decays, Input rates,
                 Input decay_logs, Input decay_shifts, int key_size, State state, Output y) {
  const int heads = decays.width;
  require(rates.width == heads && decay_logs.width == heads && decay_shifts.width == heads,
          "a delta rule's gates don't match");
  const LinearAttention layer{queries, keys, values, heads, key_size, state, y};
  Limits limits = layer.checked_limits();
  limits.fit_rows(decays, rates);
  const std::vector<float> a = negated_exponentials(decay_logs);
  const auto set_gates = [=](DeltaRows& d, int r, int row, int head) {
    d.steps[r] = decays[row][head] + decay_shifts.data[head];
    d.rates[r] = rates[row][head];
    d.a = a[head];
  };
  return {limits, [=](Context& context, const Batch& batch) {
            layer.run(context, batch, context.kernels.delta_rule, set_gates);
          }};
}

Stage mamba2(Input x, Input dt, Input a_log, Input dt_bias, Input skip, Input b, Input c,
             int state_size, float dt_min, float dt_max, State state, Output y) {
  const int heads = dt.width;
  require(a_log.width == heads && dt_bias.width == heads && skip.width == heads && dt_min <= dt_max,
          "Mamba-2's gates don't match");
  const LinearAttention layer{c, b, x, heads, state_size, state, y};
  Limits limits = layer.checked_limits();
  limits.fit_rows(dt);
  const std::vector<float> a = negated_exponentials(a_log);
  const auto set_gates = [=](DeltaRows& d, int r, int row, int head) {
    d.steps[r] = dt[row][head] + dt_bias.data[head];
    d.a = a[head], d.skip = skip.data[head], d.least_step = dt_min, d.most_step = dt_max;
  };
  return {limits, [=](Context& context, const Batch& batch) {
            layer.run(context, batch, context.kernels.mamba2, set_gates);
          }};
}

}  // namespace warmline::stages
