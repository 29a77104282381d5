// How the ranks of a group show each other their floats.
#pragma once

#include <atomic>
#include <functional>

#include "runtime/context.h"

namespace warmline {

// `memory` has a row for each rank: a count of its exchanges, then two boxes that are used in turn,
// so that a rank can fill one while a slower rank still reads the other.
class Link {
 public:
  static constexpr int kCountBytes = 128;
  // Brings those bytes of every row up to date. With none, the ranks share the memory.
  using Carrier = std::function<void(size_t offset, size_t bytes)>;

  Link(int rank, View<uint8_t> memory, Carrier carrier);

  int rank() const { return rank_; }
  int size() const { return memory_.rows; }
  size_t capacity() const { return (memory_.width - kCountBytes) / 2 / sizeof(float); }

  float* outbox() const { return box(rank_, exchanges_ + 1); }
  // Waits for every rank to do the same.
  void exchange(size_t floats);
  const float* inbox(int rank) const { return box(rank, exchanges_); }
  // Whether any rank said yes.
  bool any(bool vote);

 private:
  float* box(int rank, uint64_t exchange) const {
    return reinterpret_cast<float*>(memory_[rank] + kCountBytes) + exchange % 2 * capacity();
  }
  std::atomic<uint64_t>& count(int rank) const {
    return *reinterpret_cast<std::atomic<uint64_t>*>(memory_[rank]);
  }

  int rank_;
  View<uint8_t> memory_;
  Carrier carrier_;
  uint64_t exchanges_ = 0;
};

}  // namespace warmline
