#include "runtime/numa.h"

#include <algorithm>
#include <cstdint>

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace warmline {

bool move_to_nodes(const void* data, size_t bytes, const std::vector<int>& nodes) {
#ifdef __linux__
  // Unlike mbind, move_pages does not split the mapping, of which a process may have only 65,530.
  constexpr int kMoveOwnPages = 2;          // MPOL_MF_MOVE
  constexpr uintptr_t kHugePage = 2 << 20;  // which moves whole
  constexpr size_t kPagesPerCall = 16 << 10;
  if (nodes.empty()) return false;
  const uintptr_t page = sysconf(_SC_PAGESIZE), end = uintptr_t(data) + bytes;
  for (uintptr_t at = uintptr_t(data) / page * page; at < end;) {
    std::vector<uintptr_t> pages;
    std::vector<int> targets;
    for (; at < end && pages.size() < kPagesPerCall; at += page) {
      pages.push_back(at);
      targets.push_back(nodes[at / kHugePage % nodes.size()]);
    }
    std::vector<int> results(pages.size());
    if (syscall(SYS_move_pages, 0, pages.size(), pages.data(), targets.data(), results.data(),
                kMoveOwnPages) < 0)
      return false;
  }
  return true;
#else
  return false;
#endif
}

}  // namespace warmline
