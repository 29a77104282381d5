// What an instruction set's vectors need.
//
// Each set defines, in an unnamed namespace, `Floats` and `Ints` of 16 lanes and the operations
// that portable.cpp spells out. Its source file then includes shared.h, the kernels written over
// those, and one of the int8 GEMMs.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels/kernels.h"

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))  // for lambdas
#ifndef UNROLL
#define UNROLL _Pragma("GCC unroll 32")
#endif
#define NO_UNROLL _Pragma("GCC unroll 1")

namespace warmline {
namespace {

template <class T>
INLINE T read(const void* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

// The levels as an int8 panel would hold them.
constexpr auto kLevelBytes = [] {
  std::array<uint8_t, 16> bytes;
  for (int i = 0; i < 16; i++) bytes[i] = kLevels[i] + 128;
  return bytes;
}();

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
