// Linear layers: one GEMM over the whole batch for the base weights, then batched LoRA. Consecutive
// rows with the same adapter form a segment (as in Punica's SGMV), whose task runs the shrink GEMM
// (LoRA's A) and then the expand GEMM (its B), adding to the base output.
#include "stages/stages.h"

namespace warmline {

Linear::Linear(int module, Weights weights, Input x, View<const uint8_t> quantized, Output y)
    : target{module, ModuleId::Kind::linear, x.width, y.width},
      weights(weights),
      x(x),
      quantized(quantized),
      y(y) {
  const Matrix& matrix = weights.matrix;
  require(x.width == matrix.inputs && y.width == matrix.outputs, "a linear's arrays don't match");
  require(!quantized_input_bytes(matrix) || quantized.width == quantized_input_bytes(matrix),
          "a quantised linear needs its input quantised");
}

namespace stages {
namespace {

// A task's rows stay in the second-level cache while panels stream past them.
constexpr int kTaskRows = 96;

constexpr int kSegmentRows = 20;  // per LoRA task

void multiply(Context& context, int thread, const Linear& linear, const Matrix& matrix, int task,
              int first_row, int end_row) {
  const int panels = context.kernels.task_panels;
  const bool is_quantized = quantized_input_bytes(matrix);
  const Gemm task_gemm{
      .matrix = matrix.part(task * panels, panels),
      .rows = end_row - first_row,
      .x = is_quantized ? linear.quantized[first_row]
                        : reinterpret_cast<const uint8_t*>(linear.x[first_row]),
      .x_stride = is_quantized ? linear.quantized.stride : linear.x.stride * sizeof(float),
      .y = linear.y[first_row] + task * panels * kPanel,
      .y_stride = linear.y.stride,
  };
  gemm(context.kernels, task_gemm, context.scratch(thread));
}

struct Linears {
  // Consecutive rows that have the same patch for a linear.
  struct Segment {
    const Linear* linear;
    const Patch* patch;
    int first_row, end_row;
  };

  std::vector<Linear> linears;
  std::vector<Segment> segments = {};  // kept, so that a round allocates nothing

  static int tasks_of(const Kernels& kernels, const Linear& linear) {
    return ceil_div(linear.y.width, kernels.task_panels * kPanel);
  }

  void multiply_base(Context& context, int rows) const {
    const Kernels& kernels = context.kernels;
    int tasks = 0;
    for (const Linear& linear : linears) tasks += tasks_of(kernels, linear);
    // Even bands, in multiples of every instruction set's tile.
    const int band = round_up(ceil_div(rows, ceil_div(rows, kTaskRows)), 12);
    context.pool.run(tasks * ceil_div(rows, band), [&](int task, int thread) {
      const int first_row = task / tasks * band;
      const Linear* linear = linears.data();
      for (task %= tasks; task >= tasks_of(kernels, *linear);) task -= tasks_of(kernels, *linear++);
      multiply(context, thread, *linear, linear->weights.matrix, task, first_row,
               std::min(first_row + band, rows));
    });
  }

  // Segments are ordered by rows and then by linear, as an adapter's weights are in memory.
  void find_segments(const std::vector<Batch::Row>& rows) {
    segments.clear();
    for (int first = 0, end = 0, count = rows.size(); first < count; first = end) {
      const int most = std::min(count, first + kSegmentRows);
      while (end < most && rows[end].adapter == rows[first].adapter) end++;
      for (const Linear& linear : linears)
        if (const Patch* patch = patch_of(rows[first], linear.target))
          segments.push_back({&linear, patch, first, end});
    }
  }

  void apply_lora(Context& context) const {
    const Kernels& kernels = context.kernels;
    for (const Segment& segment : segments)
      if (segment.patch->replaced)
        context.pool.run(tasks_of(kernels, *segment.linear), [&](int task, int thread) {
          multiply(context, thread, *segment.linear, segment.patch->replaced->matrix, task,
                   segment.first_row, segment.end_row);
        });
    context.pool.run(int(segments.size()), [&](int task, int thread) {
      const auto& [linear, patch, first_row, end_row] = segments[task];
      const int rows = end_row - first_row;
      float* low = context.scratch(thread);
      if (patch->down)
        kernels.float_gemm(float_gemm_of(patch->down->matrix, rows, linear->x[first_row],
                                         linear->x.stride, low, patch->rank()));
      patch->finish(kernels, low, rows, linear->y[first_row], linear->y.stride);
    });
  }

  void operator()(Context& context, const Batch& batch) {
    multiply_base(context, int(batch.rows.size()));
    find_segments(batch.rows);
    if (!segments.empty()) apply_lora(context);
  }
};

}  // namespace

Stage linears(std::vector<Linear> linears) {
  Limits limits{.scratch_floats = kSegmentRows * kMaxRank};
  for (const Linear& linear : linears) {
    limits.fit_rows(linear.x, linear.quantized, linear.y);
    limits.need_scratch(gemm_scratch_floats(linear.weights.matrix));
  }
  return {limits, Linears{linears}};
}

}  // namespace stages
}  // namespace warmline
