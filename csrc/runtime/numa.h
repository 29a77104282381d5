// Placing memory on NUMA nodes.
#pragma once

#include <cstddef>
#include <vector>

namespace warmline {

// Moves the pages that hold these bytes to a node, or interleaves them over several. Pages that
// another process has mapped stay where they are. False if the system declines.
bool move_to_nodes(const void* data, size_t bytes, const std::vector<int>& nodes);

}  // namespace warmline
