// Stages that read a whole sequence from the batch, and keep nothing: attention, and pooling.
#include <cmath>

#include "stages/stages.h"

namespace warmline::stages {
namespace {

struct EncoderAttention {
  // Some queries of one sequence.
  struct Block {
    Batch::Span span;
    int first_query;
  };

  Input queries, keys, values;
  int head_size;
  float scale;
  int before, after;
  Input bias;
  std::vector<int32_t> buckets;
  bool is_float32;
  Output y;
  std::vector<Block> blocks = {};  // kept, so that a round allocates nothing

  void operator()(Context& context, const Batch& batch) {
    blocks.clear();
    for (const Batch::Span& span : batch.spans)
      for (int first = 0; first < span.rows; first += kEncoderQueries)
        blocks.push_back({span, first});
    const int heads = queries.width / head_size, group = queries.width / keys.width;
    context.pool.run(int(blocks.size()) * heads, [&](int task, int thread) {
      const auto& [span, first] = blocks[task / heads];
      const int head = task % heads, row = span.first_row;
      const int column = head * head_size, kv_column = head / group * head_size;
      context.kernels.encoder_attention[is_float32](
          {.queries = {queries[row] + column, queries.stride},
           .keys = {keys[row] + kv_column, keys.stride},
           .values = {values[row] + kv_column, values.stride},
           .y = {y[row] + column, y.stride},
           .head_size = head_size,
           .length = span.rows,
           .first_query = first,
           .end_query = std::min(first + kEncoderQueries, span.rows),
           .before = before,
           .after = after,
           .scale = scale,
           .bias = bias.data ? bias.data + head * (bias.width / heads) : nullptr,
           .buckets = buckets.data(),
           .bucket_reach = int(buckets.size() / 2)},
          context.scratch(thread));
    });
  }
};

void pool_rows(const Kernels& kernels, PoolingMode mode, const Input& x, const Batch& batch,
               int first, int end, float* y) {
  const int n = x.width;
  if (mode == PoolingMode::lasttoken) return void(std::copy_n(x[end - 1], n, y));
  if (mode == PoolingMode::max) {
    std::copy_n(x[first], n, y);
    for (int row = first + 1; row < end; row++)
      std::transform(y, y + n, x[row], y, [](float a, float b) { return std::max(b, a); });
    return;
  }
  float total = 0;
  std::fill_n(y, n, 0.f);
  for (int row = first; row < end; row++) {
    const float weight = mode == PoolingMode::weightedmean ? batch.rows[row].position + 1 : 1;
    kernels.add_scaled(x[row], weight, n, y);
    total += weight;
  }
  const float divisor = mode == PoolingMode::mean_sqrt_len_tokens ? std::sqrt(total) : total;
  std::transform(y, y + n, y, [=](float sum) { return sum / divisor; });
}

}  // namespace

Stage encoder_attention(Input queries, Input keys, Input values, int head_size, float scale,
                        int before, int after, Input bias, std::vector<int32_t> buckets,
                        CacheFormat format, Output y) {
  require(head_size > 0 && head_size <= 4096 && scale > 0 && before >= 0 && after >= 0,
          "odd attention");
  require(keys.width > 0 && keys.width % head_size == 0 && values.width == keys.width &&
              queries.width > 0 && queries.width % keys.width == 0 && y.width == queries.width,
          "attention's arrays don't match");
  const int per_head = bias.width / (queries.width / head_size);
  const auto is_bucket = [=](int32_t bucket) { return 0 <= bucket && bucket < per_head; };
  require(!bias.data || (buckets.size() % 2 && std::ranges::all_of(buckets, is_bucket)),
          "a position bias doesn't match its buckets");
  Limits limits;
  limits.fit_rows(queries, keys, values, y);
  limits.need_scratch(encoder_scratch_floats(head_size));
  return {limits, EncoderAttention{queries, keys, values, head_size, scale, before, after, bias,
                                   buckets, format == CacheFormat::float32, y}};
}

Stage pool(PoolingMode mode, Input x, Output y) {
  require(x.width > 0 && x.width == y.width, "an op's arrays differ in width");
  Limits limits;
  limits.fit_rows(x, y);
  return {limits, [=](Context& context, const Batch& batch) {
            context.pool.run(int(batch.spans.size()), [&](int task, int) {
              int first = batch.spans[task].first_row;
              const int end = first + batch.spans[task].rows;
              while (first + 1 < end && !batch.rows[first].is_pooled) first++;
              pool_rows(context.kernels, mode, x, batch, first, end, y[first]);
            });
          }};
}

}  // namespace warmline::stages
