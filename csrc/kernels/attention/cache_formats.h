// The KV cache's dtypes: how keys and values are quantised, stored and multiplied.
// Layout: see HeadCache in kernels.h. Integer formats have one scale per position and head.
#pragma once

#include "kernels/gemm/quantize.h"

namespace warmline {
namespace {

struct Float32Cache {
  using Element = float;
  using Stored = float;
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
  using Element = int16_t;  // of queries and weights
  using Stored = int16_t;   // of keys and values
  using Words = Ints;
  static constexpr int kPerWord = 2;
  static INLINE Ints dot(Ints sum, Ints a, Ints b) { return add_pair_products(sum, a, b); }
  static INLINE Floats total(Ints sum) { return to_floats(sum); }
  static INLINE Ints words(const int16_t* at) { return load_ints(at); }
  static INLINE Ints repeat(const int16_t* at) { return splat(read<int32_t>(at)); }
  static INLINE float scale_for(float norm) { return norm / 32767 + 1e-30f; }
  static INLINE void put(int16_t* y, Floats v) { store(y, round_to_ints(v)); }
};

// int8, widened to int16 as it is read. Keys have a few outlier channels, so they and the queries
// get a Hadamard rotation first.
struct Int8Cache : Int16Cache {
  using Stored = int8_t;
  static INLINE Ints words(const int8_t* at) { return widen_bytes(at); }
};

template <class Cache>
constexpr bool kIsRotated = std::is_same_v<Cache, Int8Cache>;

// Returns x, or its rotation in `room`. A rotated key times a rotated query is `gain` times theirs.
template <class Cache>
INLINE const float* rotated(const float* x, int n, float* room, float& gain) {
  const int size = round_up(n, kLanes), width = hadamard_width(size);
  gain = kIsRotated<Cache> ? width : 1;
  if (!kIsRotated<Cache>) return x;
  for (int i = 0; i < n; i += kLanes) store(room + i, load(x + i, n - i));
  hadamard(room, size, width);
  return room;
}

// Writes one head, padded to whole vectors, and returns its scale.
template <class Cache, class Element>
INLINE float encode(const float* x, int n, Element* y) {
  Floats squares = splat(0.f), largest = splat(0.f);
  for (int i = 0; i < n; i += kLanes) {
    squares = fma(load(x + i, n - i), load(x + i, n - i), squares);
    largest = max(largest, abs(load(x + i, n - i)));
  }
  const float norm = std::sqrt(sum_of(squares));
  // The norm's part is only to pass a fault on.
  const float scale =
      sizeof(Element) == 1 ? max_of(largest) / 127 + 1e-30f + 0 * norm : Cache::scale_for(norm);
  for (int i = 0; i < n; i += kLanes) {
    const Floats v = load(x + i, n - i) * splat(1 / scale);
    if constexpr (std::is_integral_v<Element>)
      store(y + i, round_to_ints(v));
    else
      store(y + i, v);
  }
  return scale;
}

template <class Cache, class Element>
INLINE float encode_rotated(const float* x, int n, float* room, Element* y, float& gain) {
  return encode<Cache>(rotated<Cache>(x, n, room, gain),
                       kIsRotated<Cache> ? round_up(n, kLanes) : n, y);
}

template <class Cache>
struct Block {
  typename Cache::Stored *keys, *values;
  float *key_scales, *value_scales;

  INLINE Block(const HeadCache& cache, int position) {
    const int elements = round_up(cache.head_size, kLanes) * kBlockTokens;
    keys = reinterpret_cast<typename Cache::Stored*>(
        cache.base + cache.blocks[position / kBlockTokens] * cache.block_bytes);
    values = keys + elements;
    key_scales = reinterpret_cast<float*>(values + elements);
    value_scales = key_scales + kBlockTokens;
  }
};

// Writes one position of a block's keys, and returns its scale.
template <class Cache>
INLINE float store_key(const float* key, int n, int slot, typename Cache::Stored* keys,
                       float* scratch) {
  constexpr int kPerWord = Cache::kPerWord;
  const int size = round_up(n, kLanes);
  auto* encoded = reinterpret_cast<typename Cache::Stored*>(scratch);
  float gain;
  const float scale = encode_rotated<Cache>(key, n, scratch + size, encoded, gain);
  for (int i = 0; i < size; i += kPerWord)
    std::memcpy(keys + i * kBlockTokens + slot * kPerWord, encoded + i, kPerWord * sizeof *encoded);
  return scale;
}

template <class Cache>
void store_head(const HeadCache& cache, int position, const float* key, const float* value,
                float* scratch) {
  constexpr int kPerWord = Cache::kPerWord;
  const Block<Cache> block(cache, position);
  const int slot = position % kBlockTokens, size = round_up(cache.head_size, kLanes);
  auto* encoded = reinterpret_cast<typename Cache::Stored*>(scratch);

  block.key_scales[slot] = store_key<Cache>(key, cache.head_size, slot, block.keys, scratch);
  block.value_scales[slot] = encode<Cache>(value, cache.head_size, encoded);
  auto* column = block.values + (slot - slot % kPerWord) * size + slot % kPerWord;
  for (int i = 0; i < size; i++) column[i * kPerWord] = encoded[i];
}

}  // namespace
}  // namespace warmline
