// Sorts a batch's routing by expert, so that an expert's weights are read once for all its rows.
//
// Each (row, slot) of the route is a choice. A group is some choices of one expert. While it is
// computed, each of them has a record in a workspace, with its inputs and intermediate results.
#pragma once

#include <numeric>

#include "stages/row_ops.h"

namespace warmline::stages {

constexpr int kGroupRows = 96;

struct Choice {
  int row, slot;
};

struct Group {
  int expert;
  std::span<const Choice> choices;
  bool is_in_place;  // consecutive rows and one slot, so GEMMs can use the batch's own arrays
  uint8_t* records = nullptr;
  size_t record_bytes = 0;

  int rows() const { return choices.size(); }
  Group part(int first, int count) const {
    const auto some = choices.subspan(first, std::min(count, rows() - first));
    return {expert, some, is_in_place, records + first * record_bytes, record_bytes};
  }
};

// A vector for each choice: a field of its record, and perhaps a part of one of the batch's arrays.
struct Field {
  size_t offset = 0, bytes = 0;
  uint8_t* array = nullptr;
  size_t row_stride = 0, slot_stride = 0;
  std::shared_ptr<void> owner = {};

  bool is_copied(const Group& group) const { return array && !group.is_in_place; }
  uint8_t* in_array(Choice choice) const {
    return array + choice.row * row_stride + choice.slot * slot_stride;
  }
  size_t stride(const Group& group) const {
    return array && group.is_in_place ? row_stride : group.record_bytes;
  }
  uint8_t* at(const Group& group, int row = 0) const {
    uint8_t* first =
        array && group.is_in_place ? in_array(group.choices[0]) : group.records + offset;
    return first + row * stride(group);
  }
  float* floats(const Group& group, int row = 0) const {
    return reinterpret_cast<float*>(at(group, row));
  }
};

class ExpertGroups {
 public:
  // A counting sort, which keeps each expert's rows in order. An expert's groups are of even size.
  std::span<Group> sort(const Input& route, int rows, int experts, size_t record_bytes) {
    const int slots = route.width / 2;
    const auto for_each_choice = [&](const auto& f) {
      for (int row = 0; row < rows; row++)
        for (int slot = 0; slot < slots; slot++)
          f(chosen_expert(route[row], slot, experts), Choice{row, slot});
    };
    ends_.assign(experts, 0);
    for_each_choice([&](int expert, Choice) { ends_[expert]++; });
    std::exclusive_scan(ends_.begin(), ends_.end(), ends_.begin(), 0);
    choices_.resize(size_t(rows) * slots);
    for_each_choice([&](int expert, Choice choice) { choices_[ends_[expert]++] = choice; });

    const auto has_gap = [](Choice a, Choice b) { return b.row != a.row + 1 || b.slot != a.slot; };
    groups_.clear();
    for (int expert = 0, first = 0; expert < experts; expert++)
      while (const int left = ends_[expert] - first) {
        const std::span<const Choice> own(&choices_[first],
                                          ceil_div(left, ceil_div(left, kGroupRows)));
        const bool is_in_place = std::adjacent_find(own.begin(), own.end(), has_gap) == own.end();
        groups_.push_back({expert, own, is_in_place, nullptr, record_bytes});
        first += own.size();
      }
    return groups_;
  }

 private:
  // Kept, so that a round allocates nothing.
  std::vector<int> ends_;  // of each expert's choices
  std::vector<Choice> choices_;
  std::vector<Group> groups_;
};

}  // namespace warmline::stages
