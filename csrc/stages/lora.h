// An adapter is a patch for each module that it changes.
#pragma once

#include <optional>

#include "stages/weights.h"

namespace warmline {

constexpr int kMaxRank = 1024;
constexpr int kMaxModules = 1 << 20;

// A module, with all that a patch must agree with.
struct Site {
  enum class Kind { linear, embed, norm };

  int index;  // among the program's modules
  Kind kind;
  int inputs, outputs;  // an embedding's inputs are its rows

  bool operator==(const Site&) const = default;
};

// The module's output y, computed with `replaced` for its weights if there are any, becomes
// (y + up(down(x))) * scale + shift. Any part may be absent. Of an embedding, `replaced` and `down`
// are tables. Of a norm, `scale` and `shift` stand in for its weight and bias.
struct Patch {
  Patch(Site site, std::optional<Weights> replaced, std::optional<Weights> down,
        std::optional<Weights> up, View<const float> scale, View<const float> shift);

  int rank() const { return up ? up->matrix.inputs : 0; }
  // All that follows `down`, whose results are `low`, a row of rank() floats for each row of y.
  void finish(const Kernels&, const float* low, int rows, float* y, size_t y_stride) const;

  Site site;
  std::optional<Weights> replaced, down, up;
  View<const float> scale, shift;
};

class Adapter {
 public:
  explicit Adapter(std::vector<Patch> patches);

  const Patch* find(const Site& site) const {
    const int at = size_t(site.index) < places_.size() ? places_[site.index] : -1;
    return at >= 0 && patches_[at].site == site ? &patches_[at] : nullptr;
  }

 private:
  std::vector<Patch> patches_;
  std::vector<int> places_;  // in `patches_`, by a site's index
};

inline const Patch* patch_of(const Batch::Row& row, const Site& site) {
  return row.adapter ? row.adapter->find(site) : nullptr;
}

}  // namespace warmline
