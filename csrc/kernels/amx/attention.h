// A prompt's paged attention on AMX. Its segments, softmax and merging are those of
// attention/paged_attention.h; only the two int16 matmuls differ.
//
// Layout: both sides of a matmul are split into planes of low and high bytes as they are read, 64
// of the summed axis at a time. Four byte products then give the int16 product exactly.
// Tile: 16 queries by one block of keys for the scores, then by 16 value dimensions.
#pragma once

#include "kernels/amx/tiles.h"
#include "kernels/attention/paged_attention.h"

namespace warmline {
namespace {

constexpr int kLeastQueries = 32;  // fewer don't repay the splitting of keys and values
constexpr int kMostDepth = 256;    // of the summed axis: a head's size, or a segment

// The left side of a matmul: a row of int16 for each query.
struct alignas(64) RowPlanes {
  uint8_t low[kQueryRows][kMostDepth], high[kQueryRows][kMostDepth];

  void set(int row, const int16_t* x, int depth) {
    for (int at = 0; at < depth; at += kTileInputs)
      split_bytes(load_ints(x + at), load_ints(x + at + 32), low[row] + at, high[row] + at);
  }
};

// Calls put(row, sums) with each row's products with 16 columns. pairs(i) gives the columns' int16s
// at 2i and 2i + 1 on the summed axis.
INLINE void multiply_planes(const RowPlanes& a, const RowTiles& tiles, int depth, auto pairs,
                            auto put) {
  alignas(64) uint8_t low[kMostDepth / 4][64], high[kMostDepth / 4][64];
  for (int line = 0; line < depth / 4; line++) {
    const int pair = line / 16 * 32 + line % 16;  // in the order that RowPlanes has them
    split_bytes(pairs(pair), pairs(pair + 16), low[line], high[line]);
  }
  Ints sums[3][kQueryRows];  // worth 1, 2^8 and 2^16
  for (int t = 0; t < tiles.count; t++) {
    const int first = tiles.first(t);
    tile::zero<0>(), tile::zero<1>(), tile::zero<2>();
    for (int at = 0; at < depth; at += kTileInputs) {
      tile::load<4>(a.low[first] + at, kMostDepth), tile::load<6>(low[at / 4], 64);
      tile::load<5>(a.high[first] + at, kMostDepth), tile::load<7>(high[at / 4], 64);
      tile::multiply<0, 4, uint8_t, 6, uint8_t>(), tile::multiply<1, 4, uint8_t, 7, int8_t>();
      tile::multiply<2, 5, int8_t, 7, int8_t>(), tile::multiply<1, 5, int8_t, 6, uint8_t>();
    }
    tile::store<0>(sums[0] + first, sizeof(Ints));
    tile::store<1>(sums[1] + first, sizeof(Ints));
    tile::store<2>(sums[2] + first, sizeof(Ints));
  }
  for (int r = 0; r < tiles.rows; r++)
    put(r, to_floats(sums[0][r] + shift_left(sums[1][r], 8) + shift_left(sums[2][r], 16)));
}

// In place of SplitAttention.
template <class Cache>
class TileAttention {
 public:
  TileAttention(const HeadCache& cache, const Queries& q, float* scratch)
      : cache_(cache), q_(q), tiles_{q.rows()}, shape_(tiles_.height, kTileInputs) {
    const int size = cache.head_size;
    for_queries(q, [&](int r, int token, int head) {
      alignas(64) int16_t encoded[kMostDepth];
      float gain;
      const float* x = q.x + token * q.x_stride + head * size;
      const float scale = encode_rotated<Cache>(x, size, scratch, encoded, gain);
      windows_[r] = {scale * q.scale * kLog2E / gain, q.begin_of(r), q.end_of(r)};
      queries_.set(r, encoded, size);
    });
  }

  void in_segment(int segment, float* partials) const {
    const int start = (q_.first_segment() + segment) * kSegment, size = cache_.head_size;
    const int begin = std::max(0, windows_[0].begin - start) / kBlockTokens * kBlockTokens;
    const int end = std::min(kSegment, windows_[tiles_.rows - 1].end - start);
    const int stride = partial_floats(size);
    alignas(64) float scores[kQueryRows][kSegment], value_scales[kSegment];
    const typename Cache::Stored* values[kSegment / kBlockTokens] = {};  // null where none is seen

    for (int at = begin; at < end; at += kBlockTokens) {
      const Block<Cache> block(cache_, start + at);
      const Floats key_scales = load(block.key_scales);
      store(value_scales + at, load(block.value_scales));
      values[at / kBlockTokens] = block.values;
      multiply_planes(
          queries_, tiles_, size,
          [&](int pair) INLINED { return Cache::words(block.keys + 2 * kBlockTokens * pair); },
          [&](int r, Floats sums) INLINED { store(scores[r] + at, sums * key_scales); });
    }

    RowPlanes weights;
    for (int r = 0; r < tiles_.rows; r++) {
      alignas(64) int16_t row[kSegment] = {};
      const Partial partial = weigh(windows_[r], start, scores[r], value_scales, row);
      std::memcpy(partials + r * stride, &partial, sizeof partial);
      weights.set(r, row, kSegment);
    }

    for (int dimension = 0; dimension < size; dimension += kLanes)
      multiply_planes(
          weights, tiles_, round_up(end, kTileInputs),
          [&](int pair) INLINED {
            const auto* block = values[pair / 8];
            return block ? Cache::words(block + 2 * (pair % 8 * size + dimension)) : splat(0);
          },
          [&](int r, Floats sums)
              INLINED { store(partials + r * stride + kLanes + dimension, sums); });
  }

 private:
  Partial weigh(const QueryWindow& window, int start, float* scores, const float* value_scales,
                int16_t* weights) const {
    const int from = std::max(0, window.begin - start), n = std::min(kSegment, window.end - start);
    if (from >= n) return {};
    const float cap = q_.soft_cap * kLog2E;
    if (cap > 0) cap_scores(scores, from, n, window.scale / cap);
    return softmax_weights<Cache>(scores, value_scales, from, n, n, cap > 0 ? cap : window.scale,
                                  weights);
  }

  const HeadCache& cache_;
  const Queries& q_;
  RowTiles tiles_;
  TileShape shape_;
  RowPlanes queries_;
  QueryWindow windows_[kQueryRows];
};

template <class Cache, CacheFormat Format>
void amx_attend(const HeadCache& cache, const Queries& q, float* scratch) {
  if (q.rows() < kLeastQueries || cache.head_size % kTileInputs || cache.head_size > kMostDepth)
    return vector_kernels.attention[int(Format)].attend(cache, q, scratch);
  attend<TileAttention<Cache>>(cache, q, scratch);
}

}  // namespace
}  // namespace warmline
