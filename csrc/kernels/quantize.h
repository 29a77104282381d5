// Floats to int8 with one scale a row, and int32 sums back to floats.
#pragma once

#include "vector_math.h"

namespace warmline {
namespace {

// Of each 16 integers, those at 0, 1, 4, 5, 8, 9, 12, 13 form one strand and the rest another. The
// scale keeps a strand's Euclidean norm within this bound, which rounding raises by 1.42 at most.
// The dot product of two strands then fits in 16 bits, where AVX2 sums twice as fast as in 32.
// Rotated rows are near normal, so the bound costs them almost no precision.
constexpr float kStrandNorm = 179;

template <int Distance>
INLINE Floats butterfly(Floats v) {
  float signs[kLanes];
  UNROLL for (int lane = 0; lane < kLanes; lane++) signs[lane] = lane & Distance ? -1 : 1;
  return fma(v, load(signs), partner<Distance>(v));
}

float quantize(const float* x, const float* factors, int n, float* rotated, int8_t* y) {
  // A Walsh-Hadamard transform, not normalised: first inside each vector, then across vectors.
  const int padded = padded_width(n), width = rotation_width(padded);
  for (int i = 0; i < n; i += kLanes) {
    const Floats v = load(x + i, n - i) * load(factors + i, n - i);
    store(rotated + i, butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(v)))));
  }
  for (int i = round_up(n, kLanes); i < padded; i += kLanes) store(rotated + i, splat(0.f));
  for (int distance = kLanes; distance < width; distance *= 2)
    for (int start = 0; start < padded; start += 2 * distance)
      for (int i = start; i < start + distance; i += kLanes) {
        const Floats a = load(rotated + i), b = load(rotated + i + distance);
        store(rotated + i, a + b);
        store(rotated + i + distance, a - b);
      }

  Floats largest = splat(0.f), heaviest = splat(0.f), faults = splat(0.f);
  for (int i = 0; i < padded; i += kLanes) {
    const Floats v = load(rotated + i), square = v * v;
    Floats strand = square + partner<8>(square);
    strand = strand + partner<4>(strand);
    largest = max(largest, square);
    heaviest = max(heaviest, strand + partner<1>(strand));
    faults = track_faults(faults, v);
  }
  const float scale = std::max(
      {std::sqrt(max_of(largest)) / 127, std::sqrt(max_of(heaviest)) / kStrandNorm, 1e-18f});
  const Floats inverse = splat(1 / scale);
  for (int i = 0; i < padded; i += kLanes) store(y + i, round_to_ints(load(rotated + i) * inverse));
  return scale + sum_of(faults);
}

// The layout for instructions that take four signed bytes as they are.
[[maybe_unused]] void arrange_in_order(const int8_t* x, int padded, float scale, uint8_t* row) {
  int32_t sum = 0;
  for (int i = 0; i < padded; i++) sum += x[i];
  const QuantizedHeader header{scale, 128 * sum, 0};
  std::memcpy(row, &header, sizeof header);
  std::memcpy(row + kHeaderBytes, x, padded);
}

INLINE void store_outputs(const Product& p, int row, int panel, Floats v) {
  const int first = panel * kPanel, n = p.matrix.outputs - first;
  if (p.matrix.bias) v = v + load(p.matrix.bias + first, n);
  store(p.y + row * p.y_stride + first, v, n);
}

INLINE void store_int8_sums(const Product& p, int row, int panel, Ints sums) {
  const auto header = read<QuantizedHeader>(p.x + row * p.x_stride);
  const Floats exact = to_floats(sums - splat(header.excess));
  store_outputs(p, row, panel,
                exact * splat(header.scale) * load(p.matrix.scales + panel * kPanel));
}

}  // namespace
}  // namespace warmline
