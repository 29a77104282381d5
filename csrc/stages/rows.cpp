// Runs of row ops: a task for each row, or with few rows and many threads, for each part of a row.
#include "stages/stages.h"

namespace warmline {
namespace {

// Smaller parts, or fewer, would not repay a barrier.
constexpr int kPartColumns = 2 * kSuperblock, kLeastParts = 8;

struct Rows {
  std::vector<RowOp> ops;

  // Runs the leading ops that can be cut into columns, such as an MLP's activation, if it pays.
  // Returns how many it ran.
  size_t run_in_parts(Context& context, int rows) const {
    const int width = ops.empty() ? 0 : ops[0].columns, parts = ceil_div(width, kPartColumns);
    if (std::min(parts, context.pool.size() / rows) < kLeastParts) return 0;
    size_t count = 1;
    while (count < ops.size() && ops[count].columns == width) count++;
    context.pool.run(rows * parts, [&](int task, int) {
      const int first = task % parts * kPartColumns;
      for (const RowOp& op : std::span(ops).first(count))
        op.run_columns(context.kernels, task / parts, first, std::min(kPartColumns, width - first));
    });
    return count;
  }

  void operator()(Context& context, const Batch& batch) const {
    const int rows = batch.rows.size();
    const auto rest = std::span(ops).subspan(run_in_parts(context, rows));
    if (rest.empty()) return;
    context.pool.run(rows, [&](int row, int thread) {
      for (const RowOp& op : rest)
        op.run(context.kernels, batch.rows[row], row, context.scratch(thread));
    });
  }
};

}  // namespace

Limits combine(Limits a, const Limits& b) {
  for (int Limits::*most : {&Limits::rows, &Limits::sources, &Limits::tokens, &Limits::positions})
    a.*most = std::min(a.*most, b.*most);
  for (int group = 0; group < kCacheGroups; group++)
    a.blocks[group] = std::min(a.blocks[group], b.blocks[group]);
  a.first_position = std::max(a.first_position, b.first_position);
  a.need_scratch(b.scratch_floats);
  return a;
}

Stage stages::rows(std::vector<RowOp> ops) {
  Limits limits;
  for (const RowOp& op : ops) limits = combine(limits, op.limits);
  return {limits, Rows{ops}};
}

}  // namespace warmline
