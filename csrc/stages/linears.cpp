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

// Where there would be fewer, tasks are made narrower, so that no thread ends long after the rest.
constexpr int kTasksPerThread = 4;

constexpr int kSegmentRows = 20;  // per LoRA task

// Of the linear's input for some rows, with its own weights or an adapter's.
Gemm gemm_of(const Linear& linear, const Matrix& matrix, int first_row, int end_row) {
  const int rows = end_row - first_row;
  float* y = linear.y[first_row];
  if (!quantized_input_bytes(matrix))
    return float_gemm_of(matrix, rows, linear.x[first_row], linear.x.stride, y, linear.y.stride);
  return {matrix, rows, linear.quantized[first_row], linear.quantized.stride, y, linear.y.stride};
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

  static int tasks_of(const Linear& linear, int panels) {
    return ceil_div(linear.y.width, panels * kPanel);
  }
  int tasks_per_band(int panels) const {
    int tasks = 0;
    for (const Linear& linear : linears) tasks += tasks_of(linear, panels);
    return tasks;
  }

  void multiply_base(Context& context, int rows) const {
    // Even bands, in multiples of every instruction set's tile.
    const int band = round_up(ceil_div(rows, ceil_div(rows, kTaskRows)), 12);
    const int bands = ceil_div(rows, band);
    int panels = context.kernels.task_panels;
    while (panels > 1 && tasks_per_band(panels) * bands < kTasksPerThread * context.pool.size())
      panels /= 2;
    const int tasks = tasks_per_band(panels);
    context.pool.run(tasks * bands, [&](int task, int thread) {
      const int first_row = task / tasks * band, end_row = std::min(first_row + band, rows);
      const Linear* linear = linears.data();
      for (task %= tasks; task >= tasks_of(*linear, panels);) task -= tasks_of(*linear++, panels);
      const Gemm whole = gemm_of(*linear, linear->weights.matrix, first_row, end_row);
      gemm(context.kernels, columns_of(whole, task * panels, panels), context.scratch(thread));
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
    for (const auto& [linear, patch, first_row, end_row] : segments) {
      if (!patch->replaced) continue;
      const Gemm whole = gemm_of(*linear, patch->replaced->matrix, first_row, end_row);
      const int panels = kernels.task_panels;
      context.pool.run(tasks_of(*linear, panels), [&](int task, int thread) {
        gemm(kernels, columns_of(whole, task * panels, panels), context.scratch(thread));
      });
    }
    context.pool.run(int(segments.size()), [&](int task, int thread) {
      const auto& [linear, patch, first_row, end_row] = segments[task];
      const int rows = end_row - first_row;
      float* low = context.scratch(thread);
      if (patch->lora_a)
        kernels.float_gemm(float_gemm_of(patch->lora_a->matrix, rows, linear->x[first_row],
                                         linear->x.stride, low, patch->rank()));
      patch->expand(kernels, low, rows, linear->y[first_row], linear->y.stride);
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
