#include "runtime/communicator.h"

#include "runtime/spin.h"

namespace warmline {

Communicator::Communicator(int rank, View<uint8_t> memory, Transport transport)
    : rank_(rank), memory_(memory), transport_(transport) {
  require(0 <= rank && rank < memory.rows && memory.width >= 2 * kCountBytes &&
              (uintptr_t(memory.data) | memory.stride) % 8 == 0,
          "a communicator's memory doesn't match its ranks");
}

void Communicator::exchange(size_t floats) {
  const size_t offset = reinterpret_cast<uint8_t*>(outbox()) - memory_[rank_];
  count(rank_).store(++exchanges_, std::memory_order_release);
  if (transport_) return transport_(offset, floats * sizeof(float));
  for (int rank = 0; rank < size(); rank++)
    wait_until([&] { return count(rank).load(std::memory_order_acquire) >= exchanges_; });
}

bool Communicator::any(bool vote) {
  *outbox() = vote;
  exchange(1);
  for (int rank = 0; rank < size(); rank++)
    if (*inbox(rank)) return true;
  return false;
}

}  // namespace warmline
