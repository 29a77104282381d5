// The exchange of activations between tensor-parallel ranks, through shared memory or a callback.
#pragma once

#include <atomic>
#include <functional>

#include "runtime/context.h"

namespace warmline {

// `memory` has a row for each rank: a count of its exchanges, then two buffers that alternate, so
// that a rank can fill one while a slower rank still reads the other.
class Communicator {
 public:
  static constexpr int kCountBytes = 128;
  // All-gathers that range of every row between hosts. Null if the ranks share the memory.
  using Transport = std::function<void(size_t offset, size_t bytes)>;

  Communicator(int rank, View<uint8_t> memory, Transport transport);

  int rank() const { return rank_; }
  int size() const { return memory_.rows; }
  size_t capacity() const { return (memory_.width - kCountBytes) / 2 / sizeof(float); }

  float* outbox() const { return box(rank_, exchanges_ + 1); }
  // Publishes the outbox, and waits until every rank has published its own.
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
  Transport transport_;
  uint64_t exchanges_ = 0;
};

}  // namespace warmline
