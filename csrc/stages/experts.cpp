// The grouped GEMM of a mixture of experts.
#include <cstring>

#include "stages/stages.h"

namespace warmline::stages {
namespace {

constexpr int kGroupRows = 48;

int input_bytes(const Matrix& matrix) {
  const int quantized = quantized_input_bytes(matrix);
  return quantized ? quantized : round_up(matrix.inputs, kLanes) * 4;
}

// Rows are grouped by expert, so that an expert's weights are read once for all that chose it.
struct Mixture {
  struct Choice {
    int expert, row, slot;
    auto operator<=>(const Choice&) const = default;
  };

  Input route;
  std::vector<Experts> projections;
  // Kept, so that a round allocates nothing.
  std::vector<Choice> choices = {};
  std::vector<std::span<const Choice>> groups = {};

  void find_groups(int rows) {
    choices.clear(), groups.clear();
    for (int row = 0; row < rows; row++)
      for (int slot = 0; slot < route.width / 2; slot++)
        choices.push_back(
            {chosen_expert(route[row], slot, projections[0].weights.size()), row, slot});
    std::sort(choices.begin(), choices.end());
    for (size_t first = 0, end = 0; first < choices.size(); first = end) {
      const size_t most = std::min(choices.size(), first + kGroupRows);
      while (end < most && choices[end].expert == choices[first].expert) end++;
      groups.emplace_back(&choices[first], end - first);
    }
  }

  static void copy_input(const Experts& projection, const Choice& choice, uint8_t* to) {
    const Matrix& matrix = projection.weights[0].matrix;
    const bool is_quantized = quantized_input_bytes(matrix);
    const bool is_shared = is_quantized ? projection.quantized.width == input_bytes(matrix)
                                        : projection.x.width == matrix.inputs;
    const size_t slot = is_shared ? 0 : choice.slot;
    if (!is_quantized)
      return void(
          std::memcpy(to, projection.x[choice.row] + slot * matrix.inputs, 4 * matrix.inputs));
    const uint8_t* from = projection.quantized[choice.row] + slot * input_bytes(matrix);
    if (matrix.blocks) return void(std::memcpy(to, from, input_bytes(matrix)));
    const bool has_two = reinterpret_cast<const QuantizedHeader*>(from)->has_remainder;
    std::memcpy(to, from, layout_bytes(matrix.inputs) << has_two);
  }

  static void multiply(const Kernels& kernels, const Experts& projection,
                       std::span<const Choice> group, int piece, int pieces, float* scratch) {
    const Matrix& matrix = projection.weights[group[0].expert].matrix;
    const int rows = group.size(), width = kernels.task_panels * kPanel;
    const size_t stride = input_bytes(matrix);
    float* y = scratch + gemm_scratch_floats(matrix);
    auto* x = reinterpret_cast<uint8_t*>(y + kGroupRows * kMostTaskPanels * kPanel);
    for (int r = 0; r < rows; r++) copy_input(projection, group[r], x + r * stride);

    const int tasks = ceil_div(matrix.outputs, width);
    for (int task = tasks * piece / pieces; task < tasks * (piece + 1) / pieces; task++) {
      const Matrix part = matrix.part(task * kernels.task_panels, kernels.task_panels);
      gemm(kernels, {part, rows, x, stride, y, size_t(width)}, scratch);
      for (int r = 0; r < rows; r++)
        std::copy_n(y + r * width, part.outputs,
                    projection.y[group[r].row] + group[r].slot * matrix.outputs + task * width);
    }
  }

  static void apply_lora(const Kernels& kernels, const Experts& projection, const Choice& choice,
                         const Batch::Row& row, float* low) {
    const Matrix& matrix = projection.weights[0].matrix;
    const Patch* patch = patch_of(row, {projection.module, ModuleId::Kind::linear, matrix.inputs,
                                        matrix.outputs, choice.expert});
    if (!patch) return;
    const size_t slot = projection.x.width == matrix.inputs ? 0 : choice.slot;
    const float* x = projection.x[choice.row] + slot * matrix.inputs;
    if (patch->down) kernels.float_gemm(float_gemm_of(patch->down->matrix, 1, x, 0, low, 0));
    patch->finish(kernels, low, 1, projection.y[choice.row] + choice.slot * matrix.outputs, 0);
  }

  void operator()(Context& context, const Batch& batch) {
    find_groups(batch.rows.size());
    const int count = groups.size(), gemms = count * projections.size();
    const int pieces = ceil_div(16 * context.pool.size(), gemms);
    context.pool.run(gemms * pieces, [&](int task, int thread) {
      const int index = task / pieces;
      multiply(context.kernels, projections[index / count], groups[index % count], task % pieces,
               pieces, context.scratch(thread));
    });
    if (std::ranges::none_of(batch.rows, &Batch::Row::adapter)) return;
    context.pool.run(gemms, [&](int task, int thread) {
      for (const Choice& choice : groups[task % count])
        apply_lora(context.kernels, projections[task / count], choice, batch.rows[choice.row],
                   context.scratch(thread));
    });
  }
};

}  // namespace

Stage experts(Input route, std::vector<Experts> projections) {
  const int64_t slots = route.width / 2;
  require(slots > 0 && !projections.empty() && !projections[0].weights.empty(),
          "there are no experts");
  Limits limits{.scratch_floats = kMaxRank};
  for (const auto& [module, weights, x, quantized, y] : projections) {
    require(weights.size() == projections[0].weights.size(), "projections differ in their experts");
    const Matrix& first = weights[0].matrix;
    const int64_t inputs = x.width == first.inputs ? 1 : slots;
    for (const Weights& each : weights)
      require(each.matrix.format == first.format && each.matrix.blocks == first.blocks &&
                  each.matrix.inputs * inputs == x.width &&
                  each.matrix.outputs * slots == y.width &&
                  (!quantized_input_bytes(first) ||
                   quantized.width == inputs * quantized_input_bytes(first) ||
                   quantized.width == slots * quantized_input_bytes(first)),
              "an expert's arrays don't match");
    require(first.inputs <= kMaxQuantizedWidth, "an expert is too wide");
    limits.fit_rows(route, x, quantized, y);
    limits.need_scratch(gemm_scratch_floats(first) +
                        kGroupRows * (kMostTaskPanels * kPanel + input_bytes(first) / 4));
  }
  return {limits, Mixture{route, projections}};
}

}  // namespace warmline::stages
