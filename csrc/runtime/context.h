// What stages work on and with: views of arrays, the batch, its bounds, and the thread pool.
#pragma once

#include <algorithm>
#include <array>
#include <climits>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

#include "kernels/kernels.h"
#include "runtime/pool.h"

namespace warmline {

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

// Rows of memory that Python allocated. A vector is one row; an absent one has no data. The stride
// is 0 where every row is the same.
template <class T>
struct View {
  T* data = nullptr;
  int rows = 0, width = 0;
  size_t stride = 0;
  std::shared_ptr<void> owner;

  T* operator[](size_t row) const { return data + row * stride; }
};

// KV cache groups, numbered as `CacheGroup` in program/ops.py.
constexpr int kCacheGroups = 3, kFullAttention = 0;
template <class T>
using ByGroup = std::array<T, kCacheGroups>;

class Adapter;
class Communicator;

// How a position in a prompt with images differs from text. See `ImageRows` in engine/step.py.
struct Placement {
  int32_t embedding, token, axes[3], last_seen;
};

// The rows (tokens) of one forward pass.
struct Batch {
  // Consecutive rows of one sequence.
  struct Span {
    int first_row, rows;
  };
  struct Row {
    int token, position;
    int source;              // in the tail: the row of the whole batch that this one continues
    const Adapter* adapter;  // or null
    ByGroup<const int32_t*> block_tables;
    int token_type = 0;                     // 1 in the second text of a pair
    bool is_pooled = true;                  // false in a prompt that pooling leaves out
    std::span<const float> embedding = {};  // from the vision tower, if it is an image token
    std::array<int, 3> axes = {};           // M-RoPE's positions: time, height and width
    int seen_ahead = 0;                     // later positions that it sees, within its image
  };
  std::vector<Row> rows;
  std::vector<Span> spans;
};

// What a batch must stay within for its stages to stay within their memory.
struct Limits {
  int rows = INT_MAX, sources = INT_MAX, tokens = INT_MAX, positions = INT_MAX;
  ByGroup<int> blocks = {INT_MAX, INT_MAX, INT_MAX};  // INT_MAX for a group that is not used
  int first_position = 0;
  int scratch_floats = 0;  // needed by each thread

  template <class... Views>
  void fit_rows(const Views&... views) {
    ((rows = views.data ? std::min(rows, views.rows) : rows), ...);
  }
  void need_scratch(int floats) { scratch_floats = std::max(scratch_floats, floats); }
};

// One layer's part of a KV cache group, with a row for each block.
struct State {
  State(View<uint8_t> blocks, int group) : blocks(blocks), group(group) {
    require(0 <= group && group < kCacheGroups, "there is no such KV cache group");
  }

  View<uint8_t> blocks;
  int group;

  const int32_t* table(const Batch::Row& row) const { return row.block_tables[group]; }
  uint8_t* at(const Batch::Row& row, int position) const {
    return blocks[table(row)[position / kBlockTokens]];
  }
  Limits limits() const {
    Limits limits;
    limits.blocks[group] = blocks.rows;
    return limits;
  }
};

class Context {
 public:
  Context(const Kernels& kernels, int threads) : kernels(kernels), pool(threads) {}

  void reserve_scratch(int floats) {
    lines_per_thread_ = std::max<size_t>(lines_per_thread_, ceil_div(floats, kLanes));
    scratch_.resize(lines_per_thread_ * pool.size());
  }
  float* scratch(int thread) {
    return reinterpret_cast<float*>(scratch_.data() + thread * lines_per_thread_);
  }

  const Kernels kernels;
  Pool pool;
  std::vector<float> shared_scratch;
  std::shared_ptr<Communicator> communicator;  // to the other ranks, if there are any

 private:
  struct alignas(64) Line {
    float lanes[kLanes];
  };
  std::vector<Line> scratch_;
  size_t lines_per_thread_ = 0;
};

}  // namespace warmline
