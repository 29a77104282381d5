#include "stages.h"

namespace warmline {

Linear::Linear(int module, Weights weights, Input x, View<const uint8_t> quantized, Output y)
    : site{module, Site::Kind::linear, x.width, y.width},
      weights(weights),
      x(x),
      quantized(quantized),
      y(y) {
  const Matrix& matrix = weights.matrix;
  require(x.width == matrix.inputs && y.width == matrix.outputs, "a linear's arrays don't match");
  require(matrix.format != Format::int8 || quantized.width == quantized_row_bytes(x.width),
          "an int8 linear needs its input quantised");
}

Limits combine(Limits a, const Limits& b) {
  for (int Limits::*most :
       {&Limits::rows, &Limits::sources, &Limits::tokens, &Limits::positions, &Limits::blocks})
    a.*most = std::min(a.*most, b.*most);
  a.first_position = std::max(a.first_position, b.first_position);
  a.need_scratch(b.scratch_floats);
  return a;
}

namespace stages {
namespace {

// A task's rows stay in the second-level cache while panels stream past them.
constexpr int kTaskRows = 96;

constexpr int kPatchRows = 20;  // in one task

void multiply(const Kernels& kernels, const Linear& linear, const Matrix& matrix, int first_panel,
              int first_row, int end_row) {
  const bool int8 = matrix.format == Format::int8;
  (int8 ? kernels.int8_linear : kernels.float_linear)({
      .matrix = matrix,
      .first_panel = first_panel,
      .end_panel = std::min(first_panel + kernels.task_panels, ceil_div(matrix.outputs, kPanel)),
      .rows = end_row - first_row,
      .x = int8 ? linear.quantized[first_row]
                : reinterpret_cast<const uint8_t*>(linear.x[first_row]),
      .x_stride = int8 ? linear.quantized.stride : linear.x.stride * sizeof(float),
      .y = linear.y[first_row],
      .y_stride = linear.y.stride,
  });
}

struct Linears {
  // Consecutive rows that have the same patch for a linear.
  struct Run {
    const Linear* linear;
    const Patch* patch;
    int first_row, end_row;
  };

  std::vector<Linear> linears;
  std::vector<Run> runs = {};  // kept, so that a round allocates nothing

  static int tasks_of(const Kernels& kernels, const Linear& linear) {
    return ceil_div(linear.y.width, kernels.task_panels * kPanel);
  }

  void multiply_all(Context& context, int rows) const {
    const Kernels& kernels = context.kernels;
    int tasks = 0;
    for (const Linear& linear : linears) tasks += tasks_of(kernels, linear);
    // Even bands, in multiples of every instruction set's tile.
    const int band = round_up(ceil_div(rows, ceil_div(rows, kTaskRows)), 12);
    context.pool.run(tasks * ceil_div(rows, band), [&](int task, int) {
      const int first_row = task / tasks * band;
      const Linear* linear = linears.data();
      for (task %= tasks; task >= tasks_of(kernels, *linear);) task -= tasks_of(kernels, *linear++);
      multiply(kernels, *linear, linear->weights.matrix, task * kernels.task_panels, first_row,
               std::min(first_row + band, rows));
    });
  }

  // A row's runs are neighbours, as their weights are in memory.
  void find_runs(const std::vector<Batch::Row>& rows) {
    runs.clear();
    for (int first = 0, end = 0, count = rows.size(); first < count; first = end) {
      const int most = std::min(count, first + kPatchRows);
      while (end < most && rows[end].adapter == rows[first].adapter) end++;
      for (const Linear& linear : linears)
        if (const Patch* patch = patch_of(rows[first], linear.site))
          runs.push_back({&linear, patch, first, end});
    }
  }

  void patch_runs(Context& context) const {
    const Kernels& kernels = context.kernels;
    for (const Run& run : runs)
      if (run.patch->replaced)
        context.pool.run(tasks_of(kernels, *run.linear), [&](int task, int) {
          multiply(kernels, *run.linear, run.patch->replaced->matrix, task * kernels.task_panels,
                   run.first_row, run.end_row);
        });
    context.pool.run(int(runs.size()), [&](int task, int thread) {
      const auto& [linear, patch, first_row, end_row] = runs[task];
      const int rows = end_row - first_row;
      float* low = context.scratch(thread);
      if (patch->down)
        kernels.float_linear(whole_product(patch->down->matrix, rows, linear->x[first_row],
                                           linear->x.stride, low, patch->rank()));
      patch->finish(kernels, low, rows, linear->y[first_row], linear->y.stride);
    });
  }

  void operator()(Context& context, const Batch& batch) {
    multiply_all(context, int(batch.rows.size()));
    find_runs(batch.rows);
    if (!runs.empty()) patch_runs(context);
  }
};

struct Attention {
  Input queries, keys, values;
  int head_size;
  float scale;
  int lag;
  View<uint8_t> cache;
  bool float32_cache;
  Output y;

  int key_heads() const { return keys.width / head_size; }
  int group() const { return queries.width / keys.width; }
  int head_bytes() const { return head_cache_bytes(head_size, float32_cache ? 4 : 2); }

  const AttentionKernels& kernels(const Context& context) const {
    return float32_cache ? context.kernels.float32_attention : context.kernels.int16_attention;
  }
  HeadCache head_cache(const Batch::Span& span, int head) const {
    return {cache.data + head * head_bytes(), cache.stride, span.blocks, head_size};
  }
  // Whether one task attends for all of a span's queries of a key head. It then stores their keys
  // too, which saves decoding a barrier and a trip through another core's cache.
  bool is_short(const Batch::Span& span) const { return span.rows * group() <= kQueryRows; }

  void store(Context& context, const Batch& batch, const Batch::Span& span, int head,
             int thread) const {
    for (int row = span.first_row; row < span.first_row + span.rows; row++)
      kernels(context).store(head_cache(span, head), batch.rows[row].position - lag,
                             keys[row] + head * head_size, values[row] + head * head_size,
                             context.scratch(thread));
  }

  void attend(Context& context, const Batch& batch, const Batch::Span& span, int head, int tile,
              int thread) const {
    const int column = head * group() * head_size;
    const Queries tile_queries{
        .x = queries[span.first_row] + column,
        .x_stride = queries.stride,
        .y = y[span.first_row] + column,
        .y_stride = y.stride,
        .group = group(),
        .first_row = tile * kQueryRows,
        .end_row = std::min((tile + 1) * kQueryRows, span.rows * group()),
        .first_position = batch.rows[span.first_row].position - lag,
        .scale = scale,
    };
    kernels(context).attend(head_cache(span, head), tile_queries, context.scratch(thread));
  }

  void operator()(Context& context, const Batch& batch) const {
    const int heads = key_heads();
    context.pool.run(int(batch.spans.size()) * heads, [&](int task, int thread) {
      const Batch::Span& span = batch.spans[task / heads];
      store(context, batch, span, task % heads, thread);
      if (is_short(span)) attend(context, batch, span, task % heads, 0, thread);
    });

    const auto tiles_of = [&](const Batch::Span& span) {
      return is_short(span) ? 0 : ceil_div(span.rows * group(), kQueryRows);
    };
    int tiles = 0;
    for (const Batch::Span& span : batch.spans) tiles += tiles_of(span);
    if (!tiles) return;
    context.pool.run(heads * tiles, [&](int task, int thread) {
      const Batch::Span* span = batch.spans.data();
      int tile = task % tiles;
      while (tile >= tiles_of(*span)) tile -= tiles_of(*span++);
      attend(context, batch, *span, task / tiles, tile, thread);
    });
  }
};

}  // namespace

Stage rows(std::vector<RowOp> ops) {
  Limits limits;
  for (const RowOp& op : ops) limits = combine(limits, op.limits);
  return {limits, [ops](Context& context, const Batch& batch) {
            context.pool.run(int(batch.rows.size()), [&](int row, int thread) {
              for (const RowOp& op : ops)
                op.run(context.kernels, batch.rows[row], row, context.scratch(thread));
            });
          }};
}

Stage linears(std::vector<Linear> linears) {
  Limits limits{.scratch_floats = kPatchRows * kMaxRank};
  for (const Linear& linear : linears) limits.fit_rows(linear.x, linear.quantized, linear.y);
  return {limits, Linears{linears}};
}

Stage attention(Input queries, Input keys, Input values, int head_size, float scale, int lag,
                View<uint8_t> cache, bool float32_cache, Output y) {
  const Attention attention{queries, keys, values, head_size, scale, lag, cache, float32_cache, y};
  require(head_size > 0 && keys.width > 0 && keys.width % head_size == 0 &&
              values.width == keys.width && queries.width > 0 && queries.width % keys.width == 0 &&
              y.width == queries.width && scale > 0 && lag >= 0,
          "attention's arrays don't match");
  require(cache.width == attention.key_heads() * attention.head_bytes(),
          "the cache doesn't match the heads");
  Limits limits{.blocks = cache.rows,
                .first_position = lag,
                .scratch_floats = attention_scratch_floats(head_size)};
  limits.fit_rows(queries, keys, values, y);
  return {limits, attention};
}

}  // namespace stages
}  // namespace warmline
