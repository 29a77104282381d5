// Causal paged attention, as split-KV (flash-decoding) with an online softmax.
//
// Layout: blocks of 16 positions, found through a block table; see HeadCache in kernels.h.
// Tile: kTileRows queries by kTileColumns blocks of keys for the scores, then by as many vectors of
// value dimensions.
//
// The splits are segments of kSegment positions, fixed by absolute position. Each gives a partial
// result with a softmax of its own, and those are merged in order, so a query's result depends
// neither on the batch nor on the number of threads.
#pragma once

#include "kernels/attention/cache_formats.h"

namespace warmline {
namespace {

// sums[r][c] += the sum over i < n of a[r][i] * b[c][i], where each b[c][i] is a vector.
template <class Cache, int Rows>
INLINE void multiply(const typename Cache::Element* a, size_t a_stride,
                     const typename Cache::Stored* const* b, size_t b_stride, int n,
                     typename Cache::Words (&sums)[Rows][kTileColumns]) {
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

// A query's partial result for one segment is this header and, from the next vector on, the values
// summed by the segment's softmax weights.
struct Partial {
  float top, mass;  // weights are relative to 2^top; a mass of 0 if the query sees none of it
  float scale;      // of the sums
};

struct QueryWindow {
  float scale;     // from a raw score to base-2 logarithms
  int begin, end;  // of the positions that a query sees
};

// The unnormalised softmax of scores `from` to n, as weights for the stored values. Others get 0.
template <class Cache>
INLINE Partial softmax_weights(float* scores, const float* value_scales, int from, int n, int end,
                               float score_scale, typename Cache::Element* weights) {
  const int first = from - from % kLanes;
  std::fill(scores + first, scores + from, -INFINITY);
  Floats tops = splat(-INFINITY), mass = splat(0.f), weight_sum = splat(0.f);
  for (int i = first; i < n; i += kLanes)
    tops = max(tops, keep_first(load(scores + i), n - i, -INFINITY));
  const float top = max_of(tops) * score_scale;
  for (int i = first; i < n; i += kLanes) {
    const Floats exponent = fma(load(scores + i), splat(score_scale), splat(-top));
    const Floats p = exp2(keep_first(exponent, n - i, -INFINITY));
    const Floats weight = keep_first(p * load(value_scales + i), n - i, 0);
    mass = mass + p;
    weight_sum = weight_sum + weight;
    store(scores + i, weight);
  }
  const float scale = Cache::scale_for(sum_of(weight_sum));
  for (int i = 0; i < end; i += kLanes)
    Cache::put(weights + i, i >= first && i < n ? load(scores + i) * splat(1 / scale) : splat(0.f));
  return {top, sum_of(mass), scale};
}

// The same for the usual case, whose constant bounds leave no branches.
template <class Cache>
__attribute__((noinline)) Partial whole_softmax_weights(float* scores, const float* value_scales,
                                                        float score_scale,
                                                        typename Cache::Element* weights) {
  return softmax_weights<Cache>(scores, value_scales, 0, kSegment, kSegment, score_scale, weights);
}

// Gemma 2's soft cap on scores `from` to n: they become tanh(score * factor).
INLINE void cap_scores(float* scores, int from, int n, float factor) {
  for (int i = from - from % kLanes; i < n; i += kLanes) {
    const Floats power = exp2(min(splat(126.f), load(scores + i) * splat(-2 * kLog2E * factor)));
    store(scores + i, (splat(1.f) - power) / (splat(1.f) + power));
  }
}

// The partial results of a tile of queries, in order of position, for the segment at `start`.
template <class Cache, int Rows>
void attend_segment(const HeadCache& cache, int start, const typename Cache::Element* queries,
                    const QueryWindow* windows, float soft_cap, float* partials, bool prefetch) {
  using Stored = typename Cache::Stored;
  const int size = round_up(cache.head_size, kLanes), stride = partial_floats(size);
  const int begin = std::max(0, windows[0].begin - start) / kBlockTokens * kBlockTokens;
  const int end = std::min(kSegment, windows[Rows - 1].end - start);
  alignas(64) float scores[Rows][kSegment], value_scales[kSegment];
  alignas(64) typename Cache::Element weights[Rows][kSegment];
  const Stored* columns[kTileColumns];

  // A tile that overhangs repeats its last column, here and below.
  for (int at = begin; at < end; at += kTileColumns * kBlockTokens) {
    UNROLL for (int c = 0; c < kTileColumns; c++) {
      const int position = start + std::min(at + c * kBlockTokens, end - 1);
      columns[c] = Block<Cache>(cache, position).keys;
      // Blocks lie far apart, where the processor would not look ahead by itself.
      const int ahead = position + kTileColumns * kBlockTokens;
      if (prefetch && ahead < windows[Rows - 1].end) {
        const auto* next = reinterpret_cast<const char*>(Block<Cache>(cache, ahead).keys);
        for (size_t i = 0; i < 2 * kBlockTokens * (size * sizeof(Stored) + 4); i += 64)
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

  _Pragma("GCC unroll 1") for (int r = 0; r < Rows; r++) {
    const int from = std::max(0, windows[r].begin - start),
              n = std::min(kSegment, windows[r].end - start);
    float scale = windows[r].scale;
    if (soft_cap > 0 && from < n) {
      cap_scores(scores[r], from, n, scale / (soft_cap * kLog2E));
      scale = soft_cap * kLog2E;
    }
    Partial partial{};
    if (n - from == kSegment)
      partial = whole_softmax_weights<Cache>(scores[r], value_scales, scale, weights[r]);
    else if (from < n)
      partial = softmax_weights<Cache>(scores[r], value_scales, from, n, end, scale, weights[r]);
    else
      std::memset(weights[r], 0, sizeof weights[r]);
    std::memcpy(partials + r * stride, &partial, sizeof partial);
  }

  for (int dimension = 0; dimension < size; dimension += kTileColumns * kLanes) {
    typename Cache::Words sums[Rows][kTileColumns] = {};
    for (int at = begin; at < end; at += kBlockTokens) {
      const Stored* values = Block<Cache>(cache, start + at).values;
      UNROLL for (int c = 0; c < kTileColumns; c++) columns[c] =
          values + std::min(dimension + c * kLanes, size - kLanes) * Cache::kPerWord;
      multiply<Cache>(weights[0] + at, kSegment, columns, size, std::min(kBlockTokens, end - at),
                      sums);
    }
    UNROLL for (int c = 0; c < kTileColumns; c++) {
      if (dimension + c * kLanes >= size) break;
      UNROLL for (int r = 0; r < Rows; r++)
          store(partials + r * stride + kLanes + dimension + c * kLanes, Cache::total(sums[r][c]));
    }
  }
}

// Calls f(row, token, head).
template <class F>
INLINE void for_queries(const Queries& q, const F& f) {
  int token = q.first_row / q.group, head = q.first_row % q.group;
  for (int r = 0, rows = q.rows(); r < rows; r++) {
    f(r, token, head);
    if (++head == q.group) head = 0, token++;
  }
}

template <class Cache>
class SplitAttention {
 public:
  SplitAttention(const HeadCache& cache, const Queries& q, float* scratch)
      : cache_(cache),
        q_(q),
        size_(round_up(cache.head_size, kLanes)),
        encoded_(reinterpret_cast<typename Cache::Element*>(scratch)) {
    const int n = cache.head_size;
    for_queries(q, [&](int, int token, int head) {
      prefetch_floats(q.x + token * q.x_stride + head * n, n);
    });
    for_queries(q, [&](int r, int token, int head) {
      prefetch_floats(q.y + token * q.y_stride + head * n, n);
      float gain;
      const float scale =
          encode_rotated<Cache>(q.x + token * q.x_stride + head * n, n,
                                scratch + kQueryRows * size_, encoded_ + r * size_, gain);
      const int end = q.first_position + token + 1;
      windows_[r] = {scale * q.scale * kLog2E / gain, std::max(0, end - q.window), end};
    });
  }

  void in_segment(int segment, float* partials) const {
    const int start = (q_.first_segment() + segment) * kSegment, stride = partial_floats(size_);
    for_tiles<kTileRows>(q_.rows(), [&](int r, auto height) {
      if (start < windows_[r + height - 1].end && windows_[r].begin < start + kSegment)
        return attend_segment<Cache, height>(cache_, start, encoded_ + r * size_, windows_ + r,
                                             q_.soft_cap, partials + r * stride, r == 0);
      for (int i = r; i < r + height; i++) std::fill_n(partials + i * stride, kLanes, 0.f);
    });
  }

 private:
  const HeadCache& cache_;
  const Queries& q_;
  int size_;
  typename Cache::Element* encoded_;
  QueryWindow windows_[kQueryRows];
};

// The online softmax: each query's running maximum, sum and output over the segments so far.
class OnlineSoftmax {
 public:
  OnlineSoftmax(int head_size, const Queries& q, float* sums)
      : q_(q), n_(head_size), size_(round_up(head_size, kLanes)), sums_(sums) {
    std::fill_n(sums, q.rows() * size_, 0.f);
    std::fill_n(tops_, q.rows(), -INFINITY);
    if (q.sinks)  // an attention sink is a first score, whose value is zero
      for_queries(q, [&](int r, int, int head) {
        tops_[r] = q.sinks[head] * kLog2E;
        masses_[r] = 1;
      });
  }

  void merge(const float* partials) {
    const int rows = q_.rows(), size = size_, stride = partial_floats(size);
    alignas(64) float rises[kQueryRows] = {}, olds[kQueryRows], freshes[kQueryRows];
    for (int r = 0; r < rows; r++) rises[r] = read<Partial>(partials + r * stride).top - tops_[r];
    for (int r = 0; r < rows; r += kLanes) {
      const Floats rise = load(rises + r), lower = exp2(splat(0.f) - abs(rise));
      store(olds + r, if_less(splat(0.f), rise, lower, splat(1.f)));
      store(freshes + r, if_less(splat(0.f), rise, splat(1.f), lower));
    }
    float* y = sums_;
    for (int r = 0; r < rows; r++, partials += stride, y += size) {
      const auto [top, mass, scale] = read<Partial>(partials);
      if (mass == 0) continue;
      tops_[r] = std::max(tops_[r], top);
      masses_[r] = masses_[r] * olds[r] + mass * freshes[r];
      const Floats old = splat(olds[r]), fresh = splat(freshes[r] * scale);
      for (int i = 0; i < size; i += kLanes)
        store(y + i, fma(load(y + i), old, load(partials + kLanes + i) * fresh));
    }
  }

  void write() const {
    for_queries(q_, [&, n = n_](int r, int token, int head) {
      const float* sums = sums_ + r * size_;
      const Floats factor = splat(1 / masses_[r]);
      float* y = q_.y + token * q_.y_stride + head * n;
      for (int i = 0; i < n; i += kLanes) store(y + i, load(sums + i) * factor, n - i);
    });
  }

 private:
  const Queries& q_;
  int n_, size_;
  float* sums_;
  float tops_[kQueryRows], masses_[kQueryRows] = {};
};

template <class Split>
void attend(const HeadCache& cache, const Queries& q, float* scratch) {
  const int third = kQueryRows * partial_floats(cache.head_size);
  const Split split(cache, q, scratch);
  OnlineSoftmax softmax(cache.head_size, q, scratch + third);
  for (int segment = 0; segment < q.segments(); segment++) {
    split.in_segment(segment, scratch + 2 * third);
    softmax.merge(scratch + 2 * third);
  }
  softmax.write();
}

template <class Split>
void attend_split(const HeadCache& cache, const Queries& q, int first, int end, float* partials,
                  float* scratch) {
  const Split split(cache, q, scratch);
  for (size_t segment = first; int(segment) < end; segment++)
    split.in_segment(segment, partials + segment * q.rows() * partial_floats(cache.head_size));
}

void merge_splits(int head_size, const Queries& q, const float* partials, float* scratch) {
  OnlineSoftmax softmax(head_size, q, scratch);
  for (size_t segment = 0; int(segment) < q.segments(); segment++)
    softmax.merge(partials + segment * q.rows() * partial_floats(head_size));
  softmax.write();
}

template <class Cache>
constexpr AttentionKernels attention_kernels() {
  using Split = SplitAttention<Cache>;
  return {store_head<Cache>, attend<Split>, attend_split<Split>, merge_splits};
}

}  // namespace
}  // namespace warmline
