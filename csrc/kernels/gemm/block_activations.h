// Rounds activations to symmetric int8 for block-quantised weights, as llama.cpp's Q8_0 and Q8_K
// do. Layout: a run of ActivationBlocks (block_format.h). Tile: one vector, which is 16 inputs.
#pragma once

#include "kernels/vector_math.h"

namespace warmline {
namespace {

// The scale that takes the largest of n floats to 127. NaN if any is not finite.
INLINE float scale_for(const float* x, int n) {
  Floats largest = splat(0.f), faults = splat(0.f);
  for (int i = 0; i < n; i += kLanes) {
    largest = max(largest, abs(load(x + i)));
    faults = track_faults(faults, load(x + i));
  }
  return std::max(max_of(largest) / 127, 1e-18f) + sum_of(faults);
}

INLINE Ints rounded(Floats v, float scale) {
  return std::isnan(scale) ? splat(0) : round_to_ints(v * splat(1 / scale));
}

inline void quantize_in_32s(const float* x, int n, ActivationBlock& y) {
  for (int i = 0; i < n; i += 32) {
    const float scale = scale_for(x + i, 32);
    for (int at = i; at < i + 32; at += kLanes) {
      const Ints integers = rounded(load(x + at), scale);
      store(y.values + at, integers);
      y.fine.sums[at / 16] = sum_of(to_floats(integers));
      y.fine.scales[at / 16] = scale;
    }
  }
}

inline void quantize_superblock(const float* x, ActivationBlock& y) {
  float scale = scale_for(x, kSuperblock);
  for (int at = 0; at < kSuperblock; at += kLanes)  // rounding adds 8 at most
    scale = std::max(scale, sum_of(abs(load(x + at))) * (1.f / (kMostSumOf16 - 8)));
  auto& sums = y.coarse;
  sums.scale = scale;
  for (int group = 0; group < kMostGroups; group++) {
    const Ints integers = rounded(load(x + 16 * group), scale);
    store(y.values + 16 * group, integers);
    Floats v = to_floats(integers);
    v = v + partner<8>(v), v = v + partner<4>(v), v = v + partner<1>(v);
    const int first = first_lane(v), second = first_lane(partner<2>(v));
    sums.of_halves[2 * group] = first, sums.of_halves[2 * group + 1] = second;
    sums.of_16[group] = first + second;
  }
  for (int i = 0; i < kMostGroups / 2; i++)
    sums.of_32[i] = sums.of_16[2 * i] + sums.of_16[2 * i + 1];
}

// With a scale for each `group` of the n floats: 32, or a superblock.
inline void quantize_blocks(const float* x, int n, int group, ActivationBlock* y) {
  for (; n > 0; n -= kSuperblock, x += kSuperblock, y++)
    group == 32 ? quantize_in_32s(x, std::min(n, kSuperblock), *y) : quantize_superblock(x, *y);
}

}  // namespace
}  // namespace warmline
