// The gated delta rule (Gated DeltaNet linear attention), in chunked form. For each position, with
// a decay a and a rate b:
//
//   u = b (v - a k S)      S = a S + k'u      y = q S
//
// Mamba-2 (SSD) is the same without the correction by k S. Its x, B, C and dt are v, k, q and b:
//
//   u = b v                S = a S + k'u      y = q S + D v
//
// Layout: a cache block holds the state S as it was at the block's start, and k, u and a for each
// of its 16 positions. Rows read that S and correct for the positions since, so rolling back
// rejected draft tokens only moves a cursor, and S is written once per block. Tile: one value head
// and up to 16 positions, through the float GEMM.
#pragma once

#include "kernels/gemm/float_gemm.h"

namespace warmline {
namespace {

// S is in float panels, and the keys are one more, so that one GEMM gives both k S and k . k.
template <class Float>
struct DeltaBlock {
  Float *state, *keys, *updates, *decays;

  INLINE DeltaBlock(Float* memory, int key_size, int width)
      : state(memory),
        keys(state + key_size * width),
        updates(keys + key_size * kLanes),
        decays(updates + kBlockTokens * width) {}
};

// Cumulative decay: the share of each position's update that is left at position `last`. Returns
// the share that is left of S.
INLINE float fade(const float* decays, int last, float* left) {
  float share = 1;
  for (int j = last; j >= 0; j--) {
    left[j] = share;
    share *= decays[j];
    if (share < 1e-25f) share = 0;  // subnormal products are slow
  }
  return share;
}

void begin_block(const DeltaRows& d, int width) {
  if (!d.previous) return void(std::fill_n(d.block, d.key_size * width, 0.f));
  const DeltaBlock<const float> old(d.previous, d.key_size, width);
  float left[kBlockTokens];
  const Floats kept = splat(fade(old.decays, kBlockTokens - 1, left));
  for (int column = 0; column < width; column += kLanes) {
    alignas(64) float updates[kBlockTokens][kLanes];
    for (int j = 0; j < kBlockTokens; j++)
      store(updates[j], load(old.updates + j * width + column) * splat(left[j]));
    const int panel = column * d.key_size;
    for (int at = panel; at < panel + d.key_size * kLanes; at += kLanes)
      store(d.block + at, load(old.state + at) * kept);
    const Matrix matrix{Format::float32, kBlockTokens, kLanes, reinterpret_cast<uint8_t*>(updates)};
    float_gemm({matrix, d.key_size, reinterpret_cast<const uint8_t*>(old.keys),
                kLanes * sizeof(float), d.block + panel, kLanes, /*adds_to_y=*/true});
  }
}

INLINE void normalize(const float* x, int n, float length, float* y) {
  Floats squares = splat(0.f);
  for (int i = 0; i < n; i += kLanes)
    squares = fma(load(x + i, n - i), load(x + i, n - i), squares);
  const Floats factor = splat(length / std::sqrt(sum_of(squares) + 1e-6f));
  for (int i = 0; i < n; i += kLanes) store(y + i, load(x + i, n - i) * factor);
}

void delta_rule(const DeltaRows& d, float* scratch) {
  const int width = round_up(d.value_size, kLanes), size = round_up(d.key_size, kLanes);
  if (d.first == 0) begin_block(d, width);
  const DeltaBlock<float> block(d.block, d.key_size, width);

  float *probes = scratch, *found = scratch + 2 * kBlockTokens * size;  // a key, then its query
  for (int r = 0; r < d.rows; r++) {
    float* key = probes + 2 * r * size;
    normalize(d.keys + r * d.key_stride, d.key_size, 1, key);
    normalize(d.queries + r * d.query_stride, d.key_size, 1 / std::sqrt(float(d.key_size)),
              key + size);
    for (int i = 0; i < d.key_size; i++) block.keys[i * kLanes + d.first + r] = key[i];
  }
  const size_t stride = width + kLanes;
  const Matrix matrix{Format::float32, d.key_size, int(stride),
                      reinterpret_cast<uint8_t*>(d.block)};
  float_gemm({matrix, 2 * d.rows, reinterpret_cast<uint8_t*>(probes), size * sizeof(float), found,
              stride});

  for (int r = 0; r < d.rows; r++) {
    const int t = d.first + r;
    float *by_key = found + 2 * r * stride, *by_query = by_key + stride, left[kBlockTokens] = {};
    block.decays[t] = d.decays[r];
    const Floats kept = splat(fade(block.decays, t, left));
    for (float* weights : {by_key + width, by_query + width})
      store(weights, load(weights) * load(left));
    for (int i = 0; i < width; i += kLanes) {
      Floats recalled = load(by_key + i) * kept, answer = load(by_query + i) * kept;
      for (int j = 0; j < t; j++) {
        const Floats update = load(block.updates + j * width + i);
        recalled = fma(update, splat(by_key[width + j]), recalled);
        answer = fma(update, splat(by_query[width + j]), answer);
      }
      const int n = d.value_size - i;
      const Floats update =
          (load(d.values + r * d.value_stride + i, n) - recalled) * splat(d.rates[r]);
      store(block.updates + t * width + i, update);
      store(d.y + r * d.y_stride + i, fma(update, splat(by_query[width + t]), answer), n);
    }
  }
}

void mamba2(const DeltaRows& d, float* found) {
  const int width = round_up(d.value_size, kLanes);
  if (d.first == 0) begin_block(d, width);
  const DeltaBlock<float> block(d.block, d.key_size, width);

  for (int r = 0; r < d.rows; r++)
    for (int i = 0; i < d.key_size; i++)
      block.keys[i * kLanes + d.first + r] = d.keys[r * d.key_stride + i];
  const size_t stride = width + kLanes;
  const Matrix matrix{Format::float32, d.key_size, int(stride),
                      reinterpret_cast<uint8_t*>(d.block)};
  float_gemm({matrix, d.rows, reinterpret_cast<const uint8_t*>(d.queries),
              d.query_stride * sizeof(float), found, stride});

  for (int r = 0; r < d.rows; r++, found += stride) {
    const int t = d.first + r;
    float left[kBlockTokens] = {};
    block.decays[t] = d.decays[r];
    const Floats kept = splat(fade(block.decays, t, left));
    store(found + width, load(found + width) * load(left));
    for (int i = 0; i < width; i += kLanes) {
      const Floats value = load(d.values + r * d.value_stride + i, d.value_size - i);
      store(block.updates + t * width + i, value * splat(d.rates[r]));
      Floats answer = fma(value, splat(d.skip), load(found + i) * kept);
      for (int j = 0; j <= t; j++)
        answer = fma(load(block.updates + j * width + i), splat(found[width + j]), answer);
      store(d.y + r * d.y_stride + i, answer, d.value_size - i);
    }
  }
}

}  // namespace
}  // namespace warmline
