// Software prefetching of the weights that a quantised GEMM streams from memory. Decoding is bound
// by that stream, and what keeps it fullest differs between processors.
#pragma once

#include "kernels/isa/prelude.h"

namespace warmline {
namespace {

// How far ahead of its reads a kernel prefetches one run of weights. On a server, 2 or 4 KB is too
// little to cover the memory's latency.
constexpr int kPrefetchBytes = 8192;

enum class Processor { other, up_to_zen4, from_zen5 };

INLINE Processor this_processor() {
#ifdef __x86_64__
  // Compilers that are older than Zen 5 have no name for its family.
  if (__builtin_cpu_is("amdfam15h") || __builtin_cpu_is("amdfam17h") ||
      __builtin_cpu_is("amdfam19h"))
    return Processor::up_to_zen4;
  if (__builtin_cpu_is("amd")) return Processor::from_zen5;
#endif
  return Processor::other;
}

// A few rows use up weights as fast as memory gives them. AMD's processors then read one run of
// addresses faster than several. Zen 5 multiplies fast enough for that to hold on more rows.
INLINE bool streams_one_panel(const Gemm& p) {
  const bool is_quick = this_processor() == Processor::from_zen5 && p.matrix.format == Format::int8;
  return p.rows <= (is_quick ? 6 : 2) && this_processor() != Processor::other;
}

// For one or two rows of 8-bit weights, Zen 4's hardware prefetcher does best with only a line in
// eight prefetched for it. That costs Zen 5 up to a third of its rate.
INLINE bool leaves_prefetching_to_hardware(int rows) {
  return rows <= 2 && this_processor() == Processor::up_to_zen4;
}

// Zen 5 does best when lines are prefetched into the L1 cache, in the order of their addresses.
INLINE bool prefetches_to_l1() { return this_processor() == Processor::from_zen5; }

INLINE void prefetch_line(const uint8_t* at, bool to_l1) {
  to_l1 ? __builtin_prefetch(at, 0, 3) : __builtin_prefetch(at, 0, 2);
}

// Where a tile starts to prefetch. Tiles share the fetching of the next panels, so that memory is
// busy all the time and not only during the first. If one tile has all the rows and only one panel,
// it prefetches the weights kPrefetchBytes after those that it reads. The next panels are fetched
// side by side, or `in_order` as one run of addresses.
template <int Rows, int Panels>
INLINE const uint8_t* prefetch_start(const Gemm& p, const uint8_t* w, int row,
                                     bool in_order = false) {
  const size_t bytes = p.matrix.panel_bytes();
  if (p.origin)
    return p.origin + p.panels() * bytes / 2 + (w - p.matrix.panels) + row * bytes / p.rows;
  if (Panels == 1 && Rows == p.rows) return w + kPrefetchBytes;
  return w + Panels * bytes + row * (in_order ? Panels : 1) * bytes / p.rows;
}

}  // namespace
}  // namespace warmline
