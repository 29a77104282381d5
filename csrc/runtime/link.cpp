#include "runtime/link.h"

#include "runtime/spin.h"

namespace warmline {

Link::Link(int rank, View<uint8_t> memory, Carrier carrier)
    : rank_(rank), memory_(memory), carrier_(carrier) {
  require(0 <= rank && rank < memory.rows && memory.width >= 2 * kCountBytes &&
              (uintptr_t(memory.data) | memory.stride) % 8 == 0,
          "a link's memory doesn't match its ranks");
}

void Link::exchange(size_t floats) {
  const size_t offset = reinterpret_cast<uint8_t*>(outbox()) - memory_[rank_];
  count(rank_).store(++exchanges_, std::memory_order_release);
  if (carrier_) return carrier_(offset, floats * sizeof(float));
  for (int rank = 0; rank < size(); rank++)
    wait_until([&] { return count(rank).load(std::memory_order_acquire) >= exchanges_; });
}

bool Link::any(bool vote) {
  *outbox() = vote;
  exchange(1);
  for (int rank = 0; rank < size(); rank++)
    if (*inbox(rank)) return true;
  return false;
}

}  // namespace warmline
