// A LoRA adapter as the kernels see it: a Patch for each module that it changes. linears.cpp
// and experts.cpp apply them to a batch whose rows have different adapters.
#pragma once

#include <optional>

#include "stages/weights.h"

namespace warmline {

constexpr int kMaxRank = 1024;
constexpr int kMaxModules = 1 << 20, kMaxExperts = 4096;

// Identifies a module that an adapter may target, with the shape that its patch must have.
struct ModuleId {
  enum class Kind { linear, embed, norm };

  int index;  // among the program's modules
  Kind kind;
  int inputs, outputs;  // an embedding's inputs are its rows
  int expert = 0;       // each of a mixture's experts is a linear with a patch of its own

  bool operator==(const ModuleId&) const = default;
};

// The module's output y, computed with `replaced` for its weights if there are any, becomes
// (y + lora_b(lora_a(x))) * scale + shift. `scale` serves DoRA.
// Any part may be absent. For an embedding, `replaced` and `lora_a` are tables. For a norm, `scale`
// and `shift` stand in for its weight and bias.
struct Patch {
  Patch(ModuleId target, std::optional<Weights> replaced, std::optional<Weights> lora_a,
        std::optional<Weights> lora_b, View<const float> scale, View<const float> shift);

  int rank() const { return lora_b ? lora_b->matrix.inputs : 0; }
  // The expand GEMM, scale and shift. `low` is lora_a(x): rank() floats for each row of y.
  void expand(const Kernels&, const float* low, int rows, float* y, size_t y_stride) const;

  ModuleId target;
  std::optional<Weights> replaced, lora_a, lora_b;
  View<const float> scale, shift;
};

class Adapter {
 public:
  explicit Adapter(std::vector<Patch> patches);

  const Patch* find(const ModuleId& target) const {
    if (size_t(target.index) >= places_.size()) return nullptr;
    const std::vector<int>& places = places_[target.index];
    const int at = size_t(target.expert) < places.size() ? places[target.expert] : -1;
    return at >= 0 && patches_[at].target == target ? &patches_[at] : nullptr;
  }

 private:
  std::vector<Patch> patches_;
  std::vector<std::vector<int>> places_;  // in `patches_`, by a target's index and expert
};

inline const Patch* patch_of(const Batch::Row& row, const ModuleId& target) {
  return row.adapter ? row.adapter->find(target) : nullptr;
}

}  // namespace warmline
