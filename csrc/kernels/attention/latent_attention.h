// Multi-head latent attention (MLA) with absorbed weights: every head attends over one latent per
// position, which is both key and value, and one RoPE key.
//
//   score = q_latent . latent + q_rope . rope_key        y = softmax(scores) latents
//
// Layout: a block holds latents [dimension][position], RoPE keys likewise, then a scale for each of
// both, since they differ much in size. The latent is stored once, in the keys' layout, so a strip
// of a segment is transposed into the first-level cache to serve as values.
// Tiles and splits are those of paged_attention.h.
#pragma once

#include "kernels/attention/paged_attention.h"

namespace warmline {
namespace {

template <class Cache>
struct LatentBlock {
  typename Cache::Stored *latents, *rope_keys;
  float *latent_scales, *rope_scales;

  INLINE LatentBlock(const HeadCache& cache, int position) {
    latents = reinterpret_cast<typename Cache::Stored*>(
        cache.base + cache.blocks[position / kBlockTokens] * cache.block_bytes);
    rope_keys = latents + round_up(cache.head_size, kLanes) * kBlockTokens;
    latent_scales =
        reinterpret_cast<float*>(rope_keys + round_up(cache.rope_size, kLanes) * kBlockTokens);
    rope_scales = latent_scales + kBlockTokens;
  }
};

template <class Cache>
void store_latent(const HeadCache& cache, int position, const float* rope_key, const float* latent,
                  float* scratch) {
  const LatentBlock<Cache> block(cache, position);
  const int slot = position % kBlockTokens;
  block.latent_scales[slot] =
      store_key<Cache>(latent, cache.head_size, slot, block.latents, scratch);
  block.rope_scales[slot] =
      store_key<Cache>(rope_key, cache.rope_size, slot, block.rope_keys, scratch);
}

constexpr int kStrip = kTileColumns * kLanes;  // dimensions of the latent that are values at a time

// Copies 16 dimensions of a block from the keys' layout to the values', with rows of kStrip words.
INLINE void transpose_to_values(const float* keys, float* values) {
  for (int dimension = 0; dimension < kLanes; dimension++)
    for (int position = 0; position < kBlockTokens; position++)
      values[position * kStrip + dimension] = keys[dimension * kBlockTokens + position];
}

// Integers are paired by dimension in keys, and by position in values. Each step moves four
// dimensions of four positions, in the 128-bit vectors that every instruction set has.
template <class Stored>
INLINE void transpose_to_values(const Stored* keys, int16_t* values) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  const auto eight = [](const Stored* at) {
    typedef Stored Eight __attribute__((vector_size(8 * sizeof(Stored))));
    return __builtin_convertvector(read<Eight>(at), Shorts);
  };
  UNROLL for (int dimension = 0; dimension < kLanes; dimension += 4) {
    UNROLL for (int position = 0; position < kBlockTokens; position += 4) {
      const Stored* from = keys + dimension * kBlockTokens + 2 * position;
      const Shorts a = eight(from), b = eight(from + 2 * kBlockTokens);
      const Shorts first = __builtin_shufflevector(a, b, 0, 2, 1, 3, 8, 10, 9, 11);
      const Shorts second = __builtin_shufflevector(a, b, 4, 6, 5, 7, 12, 14, 13, 15);
      int16_t* to = values + position * kStrip + 2 * dimension;
      std::memcpy(to, &first, sizeof first);
      std::memcpy(to + 2 * kStrip, &second, sizeof second);
    }
  }
}

template <class Cache>
class SplitLatentAttention {
  using Element = typename Cache::Element;
  using Stored = typename Cache::Stored;
  using Strip = std::conditional_t<kIsRotated<Cache>, Int16Cache, Cache>;  // int8 is widened once

 public:
  SplitLatentAttention(const HeadCache& cache, const Queries& q, float* scratch)
      : cache_(cache),
        q_(q),
        size_(round_up(cache.head_size, kLanes)),
        rope_size_(round_up(cache.rope_size, kLanes)),
        latent_queries_(reinterpret_cast<Element*>(scratch)),
        rope_queries_(reinterpret_cast<Element*>(scratch + attention_scratch_floats(size_))) {
    float* room = scratch + attention_scratch_floats(size_) + kQueryRows * rope_size_;
    const auto encode_query = [&](const float* x, int n, Element* to) {
      float gain;
      const float scale = encode_rotated<Cache>(x, n, room, to, gain);
      return scale / gain;
    };
    for_queries(q, [&](int r, int token, int head) {
      latent_scales_[r] = encode_query(q.x + token * q.x_stride + head * cache.head_size,
                                       cache.head_size, latent_queries_ + r * size_);
      rope_scales_[r] = encode_query(q.rope + token * q.rope_stride + head * cache.rope_size,
                                     cache.rope_size, rope_queries_ + r * rope_size_);
    });
  }

  void in_segment(int segment, float* partials) const {
    const int start = segment * kSegment, stride = partial_floats(size_);
    const int end = std::min(kSegment, q_.end_of(q_.rows() - 1) - start);
    alignas(64) float scores[kQueryRows][kSegment], value_scales[kSegment];
    alignas(64) Element weights[kQueryRows][kSegment];

    for (int at = 0; at < end; at += kTileColumns * kBlockTokens)
      for_tiles<kTileRows>(q_.rows(), [&](int r, auto height) {
        score<height>(r, start + at, end - at, scores[r] + at);
      });
    for (int at = 0; at < end; at += kBlockTokens)
      store(value_scales + at, load(LatentBlock<Cache>(cache_, start + at).latent_scales));

    for (int r = 0; r < q_.rows(); r++) {
      const int n = std::min(kSegment, q_.end_of(r) - start);
      Partial partial{};
      if (n > 0)
        partial = softmax_weights<Cache>(scores[r], value_scales, 0, n, end, q_.scale * kLog2E,
                                         weights[r]);
      else
        std::memset(weights[r], 0, sizeof weights[r]);
      if (kIsRotated<Cache>) partial.scale /= hadamard_width(size_);
      std::memcpy(partials + r * stride, &partial, sizeof partial);
    }

    for (int dimension = 0; dimension < size_; dimension += kStrip)
      sum_values(start, end, dimension, weights[0], partials + kLanes + dimension);
    for (int r = 0; kIsRotated<Cache> && r < q_.rows(); r++)  // undoes the latents' rotation
      hadamard(partials + r * stride + kLanes, size_, hadamard_width(size_));
  }

 private:
  // The scores of a tile of queries, for up to kTileColumns blocks. `count` positions are left.
  template <int Rows>
  void score(int row, int position, int count, float* scores) const {
    const auto block = [&](int c) {  // a tile that overhangs repeats its last block
      return LatentBlock<Cache>(cache_, position + std::min(c * kBlockTokens, count - 1));
    };
    const Stored* columns[kTileColumns];
    typename Cache::Words by_rope[Rows][kTileColumns] = {}, by_latent[Rows][kTileColumns] = {};
    const auto each = [&](const auto& f) {
      UNROLL for (int c = 0; c < kTileColumns; c++) {
        UNROLL for (int r = 0; r < Rows; r++) f(r, c, scores + r * kSegment + c * kBlockTokens);
      }
    };

    UNROLL for (int c = 0; c < kTileColumns; c++) columns[c] = block(c).latents;
    multiply<Cache>(latent_queries_ + row * size_, size_, columns, kBlockTokens, size_, by_latent);
    each([&](int r, int c, float* to) __attribute__((always_inline)) {
      const Floats scales = load(block(c).latent_scales) * splat(latent_scales_[row + r]);
      store(to, Cache::total(by_latent[r][c]) * scales);
    });
    UNROLL for (int c = 0; c < kTileColumns; c++) columns[c] = block(c).rope_keys;
    multiply<Cache>(rope_queries_ + row * rope_size_, rope_size_, columns, kBlockTokens, rope_size_,
                    by_rope);
    each([&](int r, int c, float* to) __attribute__((always_inline)) {
      const Floats scales = load(block(c).rope_scales) * splat(rope_scales_[row + r]);
      store(to, fma(Cache::total(by_rope[r][c]), scales, load(to)));
    });
  }

  // Every query's weighted sum of one strip of the segment's latents.
  void sum_values(int start, int end, int dimension, const Element* weights, float* sums) const {
    const int width = std::min(kStrip, size_ - dimension), stride = partial_floats(size_);
    alignas(64) Element values[kSegment * kStrip];
    for (int at = 0; at < end; at += kBlockTokens) {
      const Stored* keys =
          LatentBlock<Cache>(cache_, start + at).latents + dimension * kBlockTokens;
      for (int i = 0; i < width; i += kLanes)
        transpose_to_values(keys + i * kBlockTokens, values + at * kStrip + i * Cache::kPerWord);
    }
    const Element* columns[kTileColumns];
    UNROLL for (int c = 0; c < kTileColumns; c++) columns[c] =
        values + std::min(c * kLanes, width - kLanes) * Cache::kPerWord;
    for_tiles<kTileRows>(q_.rows(), [&](int row, auto height) {
      constexpr int kRows = height;
      typename Cache::Words tile[kRows][kTileColumns] = {};
      multiply<Strip>(weights + row * kSegment, kSegment, columns, kStrip, end, tile);
      UNROLL for (int c = 0; c < kTileColumns; c++) {
        if (c * kLanes >= width) break;
        UNROLL for (int r = 0; r < kRows; r++)
            store(sums + (row + r) * stride + c * kLanes, Cache::total(tile[r][c]));
      }
    });
  }

  const HeadCache& cache_;
  const Queries& q_;
  int size_, rope_size_;  // padded to whole vectors
  Element *latent_queries_, *rope_queries_;
  float latent_scales_[kQueryRows], rope_scales_[kQueryRows];
};

template <class Cache>
constexpr AttentionKernels latent_attention_kernels() {
  using Split = SplitLatentAttention<Cache>;
  return {store_latent<Cache>, attend<Split>, attend_split<Split>, merge_splits};
}

}  // namespace
}  // namespace warmline
