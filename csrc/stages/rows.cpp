#include "stages/stages.h"

namespace warmline {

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
  return {limits, [ops](Context& context, const Batch& batch) {
            context.pool.run(int(batch.rows.size()), [&](int row, int thread) {
              for (const RowOp& op : ops)
                op.run(context.kernels, batch.rows[row], row, context.scratch(thread));
            });
          }};
}

}  // namespace warmline
