// What an instruction set's source file needs before it defines its vectors.
//
// Such a file defines, in an unnamed namespace, `Floats` and `Ints` of 16 lanes and the operations
// that portable.cpp spells out. It then includes shared.h, the kernels written over those, and adds
// its own int8 product.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "kernels.h"

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace warmline {
namespace {

template <class T>
INLINE T read(const void* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

// Calls f with n, from 1 to Most, as a compile-time constant.
template <int Most, class F>
INLINE void with_constant(int n, F&& f) {
  if constexpr (Most > 1)
    if (n < Most) return with_constant<Most - 1>(n, f);
  f(std::integral_constant<int, Most>{});
}

// Cuts rows into the fewest tiles of at most Most, as even as can be. Calls f(first, height).
template <int Most, class F>
INLINE void for_tiles(int rows, F&& f) {
  for (int first = 0, left = ceil_div(rows, Most); left; left--) {
    const int height = ceil_div(rows - first, left);
    with_constant<Most>(height, [&](auto constant) { f(first, constant); });
    first += height;
  }
}

}  // namespace
}  // namespace warmline
