// Causal attention over the paged cache.
//
// Positions are cut into segments fixed by absolute position. Each has a softmax of its own, and
// they are merged in order, so a query's result does not depend on the queries beside it.
#pragma once

#include "vector_math.h"

namespace warmline {
namespace {

constexpr int kSegment = 128;

struct Float32Cache {
  using Element = float;
  using Words = Floats;
  static constexpr int kPerWord = 1;
  static INLINE Floats dot(Floats sum, Floats a, Floats b) { return fma(a, b, sum); }
  static INLINE Floats total(Floats sum) { return sum; }
  static INLINE Floats words(const float* at) { return load(at); }
  static INLINE Floats repeat(const float* at) { return splat(*at); }
  static INLINE float scale_for(float) { return 1; }
  static INLINE void put(float* y, Floats v) { store(y, v); }
};

// Integer pairs multiply twice as fast as floats, need no conversion and can't overflow as float16
// does. Vectors are scaled to a norm of 32,767, so that no dot product passes 32 bits.
struct Int16Cache {
  using Element = int16_t;
  using Words = Ints;
  static constexpr int kPerWord = 2;
  static INLINE Ints dot(Ints sum, Ints a, Ints b) { return add_pair_products(sum, a, b); }
  static INLINE Floats total(Ints sum) { return to_floats(sum); }
  static INLINE Ints words(const int16_t* at) { return load_ints(at); }
  static INLINE Ints repeat(const int16_t* at) { return splat(read<int32_t>(at)); }
  static INLINE float scale_for(float norm) { return norm / 32767 + 1e-30f; }
  static INLINE void put(int16_t* y, Floats v) { store(y, round_to_ints(v)); }
};

// Writes one head, padded to whole vectors, and returns its scale.
template <class Cache>
INLINE float encode(const float* x, int n, typename Cache::Element* y) {
  Floats squares = splat(0.f);
  for (int i = 0; i < n; i += kLanes)
    squares = fma(load(x + i, n - i), load(x + i, n - i), squares);
  const float scale = Cache::scale_for(std::sqrt(sum_of(squares)));
  for (int i = 0; i < n; i += kLanes) Cache::put(y + i, load(x + i, n - i) * splat(1 / scale));
  return scale;
}

template <class Cache>
struct Block {
  typename Cache::Element *keys, *values;
  float *key_scales, *value_scales;

  INLINE Block(const HeadCache& cache, int position) {
    const int elements = round_up(cache.head_size, kLanes) * kBlockTokens;
    keys = reinterpret_cast<typename Cache::Element*>(
        cache.base + cache.blocks[position / kBlockTokens] * cache.block_bytes);
    values = keys + elements;
    key_scales = reinterpret_cast<float*>(values + elements);
    value_scales = key_scales + kBlockTokens;
  }
};

template <class Cache>
void store_head(const HeadCache& cache, int position, const float* key, const float* value,
                float* scratch) {
  constexpr int kPerWord = Cache::kPerWord;
  const Block<Cache> block(cache, position);
  const int slot = position % kBlockTokens, size = round_up(cache.head_size, kLanes);
  auto* encoded = reinterpret_cast<typename Cache::Element*>(scratch);

  block.key_scales[slot] = encode<Cache>(key, cache.head_size, encoded);
  for (int i = 0; i < size; i += kPerWord)
    std::memcpy(block.keys + i * kBlockTokens + slot * kPerWord, encoded + i, 4);

  block.value_scales[slot] = encode<Cache>(value, cache.head_size, encoded);
  auto* column = block.values + (slot - slot % kPerWord) * size + slot % kPerWord;
  for (int i = 0; i < size; i++) column[i * kPerWord] = encoded[i];
}

// sums[r][c] += the sum over i < n of a[r][i] * b[c][i], where each b[c][i] is a vector.
template <class Cache, int Rows, class Element = typename Cache::Element>
INLINE void multiply(const Element* a, size_t a_stride, const Element* const* b, size_t b_stride,
                     int n, typename Cache::Words (&sums)[Rows][kTileColumns]) {
  for (int i = 0; i < n; i += Cache::kPerWord) {
    typename Cache::Words columns[kTileColumns];
    UNROLL for (int c = 0; c < kTileColumns; c++) columns[c] = Cache::words(b[c] + i * b_stride);
    UNROLL for (int r = 0; r < Rows; r++) {
      const auto row = Cache::repeat(a + r * a_stride + i);
      UNROLL for (int c = 0; c < kTileColumns; c++) sums[r][c] =
          Cache::dot(sums[r][c], row, columns[c]);
    }
  }
}

// A query's softmax over the segments so far. Weights are relative to 2^top.
struct Running {
  float scale;  // from a raw score to base-2 logarithms
  int end;      // of the positions that it sees
  float top, mass;
};

// What merging a segment does to a query's output: output * old + segment * fresh.
struct Merge {
  float old, fresh;
};

// Turns the first n scores into weights for the stored values, and the rest up to `end` into zeros.
template <class Cache>
INLINE Merge soften(float* scores, const float* value_scales, int n, int end, Running& running,
                    typename Cache::Element* weights) {
  Floats tops = splat(-INFINITY), mass = splat(0.f), weight_sum = splat(0.f);
  for (int i = 0; i < n; i += kLanes)
    tops = max(tops, keep_first(load(scores + i), n - i, -INFINITY));
  const float top = max_of(tops) * running.scale;
  for (int i = 0; i < n; i += kLanes) {
    const Floats exponent = fma(load(scores + i), splat(running.scale), splat(-top));
    const Floats p = exp2(keep_first(exponent, n - i, -INFINITY));
    const Floats weight = keep_first(p * load(value_scales + i), n - i, 0);
    mass = mass + p;
    weight_sum = weight_sum + weight;
    store(scores + i, weight);
  }
  const float scale = Cache::scale_for(sum_of(weight_sum));
  for (int i = 0; i < end; i += kLanes)
    Cache::put(weights + i, i < n ? load(scores + i) * splat(1 / scale) : splat(0.f));

  const float lower = first_lane(exp2(splat(-std::fabs(top - running.top))));
  const Merge merge = top > running.top ? Merge{lower, 1} : Merge{1, lower};
  running.top = std::max(running.top, top);
  running.mass = running.mass * merge.old + sum_of(mass) * merge.fresh;
  return {merge.old, merge.fresh * scale};
}

// Adds the segment at `start` to a tile of queries, whose last sees the furthest.
template <class Cache, int Rows, class Element = typename Cache::Element>
void attend_segment(const HeadCache& cache, int start, const Element* queries, Running* running,
                    float* outputs, bool prefetch) {
  const int size = round_up(cache.head_size, kLanes);
  const int end = std::min(kSegment, running[Rows - 1].end - start);
  alignas(64) float scores[Rows][kSegment], value_scales[kSegment];
  alignas(64) Element weights[Rows][kSegment];
  const Element* columns[kTileColumns];

  // A tile that overhangs repeats its last column, here and below.
  for (int at = 0; at < end; at += kTileColumns * kBlockTokens) {
    UNROLL for (int c = 0; c < kTileColumns; c++) {
      const int position = start + std::min(at + c * kBlockTokens, end - 1);
      columns[c] = Block<Cache>(cache, position).keys;
      // Blocks lie far apart, where the processor would not look ahead by itself.
      const int ahead = position + kTileColumns * kBlockTokens;
      if (prefetch && ahead < running[Rows - 1].end) {
        const auto* next = reinterpret_cast<const char*>(Block<Cache>(cache, ahead).keys);
        for (int i = 0; i < head_cache_bytes(size, sizeof(Element)); i += 64)
          __builtin_prefetch(next + i, 0, 2);
      }
    }
    typename Cache::Words sums[Rows][kTileColumns] = {};
    multiply<Cache>(queries, size, columns, kBlockTokens, size, sums);
    UNROLL for (int c = 0; c < kTileColumns; c++) {
      const int first = at + c * kBlockTokens;
      if (first >= end) break;
      const Block<Cache> block(cache, start + first);
      store(value_scales + first, load(block.value_scales));
      UNROLL for (int r = 0; r < Rows; r++)
          store(scores[r] + first, Cache::total(sums[r][c]) * load(block.key_scales));
    }
  }

  Merge merges[Rows];
  for (int r = 0; r < Rows; r++) {
    const int seen = std::min(kSegment, running[r].end - start);
    if (seen > 0)
      merges[r] = soften<Cache>(scores[r], value_scales, seen, end, running[r], weights[r]);
    else
      std::memset(weights[r], 0, sizeof weights[r]), merges[r] = {1, 0};
  }

  for (int dimension = 0; dimension < size; dimension += kTileColumns * kLanes) {
    typename Cache::Words sums[Rows][kTileColumns] = {};
    for (int at = 0; at < end; at += kBlockTokens) {
      const Element* values = Block<Cache>(cache, start + at).values;
      UNROLL for (int c = 0; c < kTileColumns; c++) columns[c] =
          values + std::min(dimension + c * kLanes, size - kLanes) * Cache::kPerWord;
      multiply<Cache>(weights[0] + at, kSegment, columns, size, std::min(kBlockTokens, end - at),
                      sums);
    }
    UNROLL for (int c = 0; c < kTileColumns; c++) {
      if (dimension + c * kLanes >= size) break;
      UNROLL for (int r = 0; r < Rows; r++) {
        float* y = outputs + r * size + dimension + c * kLanes;
        const Floats fresh = Cache::total(sums[r][c]) * splat(merges[r].fresh);
        store(y, fma(load(y), splat(merges[r].old), fresh));
      }
    }
  }
}

template <class Cache>
void attend(const HeadCache& cache, const Queries& q, float* scratch) {
  const int n = cache.head_size, size = round_up(n, kLanes), rows = q.end_row - q.first_row;
  float* outputs = scratch;
  auto* queries = reinterpret_cast<typename Cache::Element*>(scratch + kQueryRows * size);
  Running running[kQueryRows] = {};

  std::memset(outputs, 0, rows * size * sizeof(float));
  for (int r = 0; r < rows; r++) {
    const int token = (q.first_row + r) / q.group, head = (q.first_row + r) % q.group;
    const float scale = encode<Cache>(q.x + token * q.x_stride + head * n, n, queries + r * size);
    running[r] = {scale * q.scale * kLog2E, q.first_position + token + 1, -INFINITY, 0};
  }
  for (int start = 0; start < running[rows - 1].end; start += kSegment)
    for_tiles<kTileRows>(rows, [&](int r, auto height) {
      if (start < running[r + height - 1].end)
        attend_segment<Cache, height>(cache, start, queries + r * size, running + r,
                                      outputs + r * size, r == 0);
    });
  for (int r = 0; r < rows; r++) {
    const int token = (q.first_row + r) / q.group, head = (q.first_row + r) % q.group;
    const Floats inverse = splat(1 / running[r].mass);
    for (int i = 0; i < n; i += kLanes)
      store(q.y + token * q.y_stride + head * n + i, load(outputs + r * size + i) * inverse, n - i);
  }
}

}  // namespace
}  // namespace warmline
