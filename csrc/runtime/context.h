// What stages work on, and with.
#pragma once

#include <algorithm>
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

class Adapter;
class Link;

// The rows of one round.
struct Batch {
  // Consecutive rows of one sequence.
  struct Span {
    int first_row, rows;
  };
  struct Row {
    int token, position;
    int source;              // in the tail: the row of the whole batch that this one continues
    const Adapter* adapter;  // or null
    const int32_t *blocks, *passing_blocks;
  };
  std::vector<Row> rows;
  std::vector<Span> spans;
};

// What a batch must stay within for its stages to stay within their memory.
struct Limits {
  int rows = INT_MAX, sources = INT_MAX, tokens = INT_MAX, positions = INT_MAX, blocks = INT_MAX;
  int passing_blocks = INT_MAX;
  int first_position = 0;
  int scratch_floats = 0;  // needed by each thread

  template <class... Views>
  void fit_rows(const Views&... views) {
    ((rows = views.data ? std::min(rows, views.rows) : rows), ...);
  }
  void need_scratch(int floats) { scratch_floats = std::max(scratch_floats, floats); }
};

// One layer's state: a row a block, of the lasting kind or of the passing kind.
struct State {
  View<uint8_t> blocks;
  bool is_passing;

  const int32_t* table(const Batch::Row& row) const {
    return is_passing ? row.passing_blocks : row.blocks;
  }
  uint8_t* at(const Batch::Row& row, int position) const {
    return blocks[table(row)[position / kBlockTokens]];
  }
  Limits limits() const {
    return is_passing ? Limits{.passing_blocks = blocks.rows} : Limits{.blocks = blocks.rows};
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
  std::shared_ptr<Link> link;  // to the other ranks, if there are any

 private:
  struct alignas(64) Line {
    float lanes[kLanes];
  };
  std::vector<Line> scratch_;
  size_t lines_per_thread_ = 0;
};

}  // namespace warmline
