#include "stages/lora.h"

namespace warmline {

Patch::Patch(ModuleId target, std::optional<Weights> replaced, std::optional<Weights> lora_a,
             std::optional<Weights> lora_b, View<const float> scale, View<const float> shift)
    : target(target),
      replaced(replaced),
      lora_a(lora_a),
      lora_b(lora_b),
      scale(scale),
      shift(shift) {
  const auto maps = [](const std::optional<Weights>& weights, int from, int to, bool is_table) {
    if (is_table) std::swap(from, to);
    return !weights || (!weights->matrix.is_quantized() && weights->matrix.inputs == from &&
                        weights->matrix.outputs == to);
  };
  const bool is_table = target.kind == ModuleId::Kind::embed;
  require(target.index >= 0 && target.index < kMaxModules && target.expert >= 0 &&
              target.expert < kMaxExperts && bool(lora_a) == bool(lora_b) && rank() <= kMaxRank &&
              maps(replaced, target.inputs, target.outputs, is_table) &&
              maps(lora_a, target.inputs, rank(), is_table) &&
              maps(lora_b, rank(), target.outputs, false) &&
              (!scale.data || scale.width == target.outputs) &&
              (!shift.data || shift.width == target.outputs),
          "a patch doesn't match its module");
}

void Patch::expand(const Kernels& kernels, const float* low, int rows, float* y,
                   size_t y_stride) const {
  if (lora_b)
    kernels.float_gemm(
        float_gemm_of(lora_b->matrix, rows, low, rank(), y, y_stride, /*adds_to_y=*/true));
  for (; rows; rows--, y += y_stride) {
    if (scale.data) std::transform(y, y + target.outputs, scale.data, y, std::multiplies());
    if (shift.data) kernels.add(y, shift.data, target.outputs, y);
  }
}

Adapter::Adapter(std::vector<Patch> patches) : patches_(std::move(patches)) {
  for (size_t at = 0; at < patches_.size(); at++) {
    const size_t index = patches_[at].target.index, expert = patches_[at].target.expert;
    places_.resize(std::max(places_.size(), index + 1));
    places_[index].resize(std::max(places_[index].size(), expert + 1), -1);
    places_[index][expert] = at;
  }
}

}  // namespace warmline
