// Attention within one sequence, with no KV cache: FlashAttention's online softmax, transposed.
//
// Layout: a vector's lanes are 16 queries, so a softmax needs no horizontal reduction. Queries are
// [vector][dimension][16], and so are their running outputs; scores and weights are
// [vector][key][16]. Keys and values are packed kEncoderKeys at a time, and are broadcast. In the
// integer format a 32-bit word holds two int16 along the summed axis, to suit vpmaddwd.
// Tile: 4 keys, then 4 value dimensions, by up to kTileColumns vectors of queries.
//
// Every scale and every sum's order is fixed by the sequence alone, so a result depends neither on
// the batch nor on the number of threads.
#pragma once

#include "kernels/attention/cache_formats.h"

namespace warmline {
namespace {

constexpr int kEncoderTileRows = 4;

struct Float32Words : Float32Cache {
  static INLINE float step_for(float, float) { return 1; }
  static INLINE Floats step_for(Floats, float) { return splat(1.f); }
  static INLINE Floats word_of(const Floats* parts) { return parts[0]; }
  static INLINE void put_word(float* y, Floats word) { store(y, word); }
  static INLINE Floats weight(Floats exponent) { return exp2(exponent); }
  static constexpr float kWeightBits = 0;
};

struct Int16Words : Int16Cache {
  // The size of one integer step, such that `largest` becomes `limit`.
  static INLINE float step_for(float largest, float limit) { return largest / limit + 1e-30f; }
  static INLINE Floats step_for(Floats largest, float limit) {
    return fma(largest, splat(1 / limit), splat(1e-30f));
  }
  static INLINE Ints word_of(const Floats* parts) {
    return pair_up(round_to_ints(parts[0]), round_to_ints(parts[1]));
  }
  static INLINE void put_word(float* y, Ints word) { store(reinterpret_cast<uint8_t*>(y), word); }
  // 2^x within 1e-4, which is as fine as the rounding that follows.
  static INLINE Floats weight(Floats x) {
    x = max(splat(-30.f), x);
    const Ints whole = round_to_ints(x);
    const Floats rest = x - to_floats(whole);
    Floats series = splat(.05517167f);
    UNROLL for (float c : {.24261112f, .69326099f, .99992807f}) series =
        fma(series, rest, splat(c));
    return series * power_of_two(whole);
  }
  static constexpr float kWeightBits = 14;
};

// With weights of 14 bits, a sum over kEncoderKeys values stays within 32 bits.
constexpr float kValueLimit = 2047;

template <int Distance>
INLINE void exchange_lanes(Floats (&v)[kLanes]) {
  float bits[kLanes];
  UNROLL for (int lane = 0; lane < kLanes; lane++) bits[lane] = lane & Distance;
  UNROLL for (int i = 0; i < kLanes; i++) {
    if (i & Distance) continue;
    const Floats a = v[i], b = v[i + Distance];
    v[i] = if_less(load(bits), splat(.5f), a, partner<Distance>(b));
    v[i + Distance] = if_less(load(bits), splat(.5f), partner<Distance>(a), b);
  }
}

INLINE void transpose(Floats (&v)[kLanes]) {
  exchange_lanes<1>(v), exchange_lanes<2>(v), exchange_lanes<4>(v), exchange_lanes<8>(v);
}

template <class Format>
class EncoderAttention {
 public:
  EncoderAttention(const EncoderHead& head, float* scratch)
      : h_(head),
        size_(round_up(head.head_size, kLanes)),
        vectors_(ceil_div(head.end_query - head.first_query, kLanes)),
        // No product of a query and a key can then pass 32 bits.
        limit_(std::min(32767.f, std::floor(std::sqrt(2.1e9f / size_)))),
        queries_(scratch),
        sums_(queries_ + kEncoderQueries * size_),
        keys_(sums_ + kEncoderQueries * size_),
        values_(keys_ + kEncoderKeys * size_) {}

  void run() {
    const int begin = std::max(0, h_.first_query - h_.before) / kEncoderKeys * kEncoderKeys;
    const int end = h_.end_query + std::min(h_.after, h_.length - h_.end_query);
    prefetch_keys_and_values(begin, end);
    for (int vector = 0; vector < vectors_; vector++) pack_queries(vector);
    for (first_key_ = begin; first_key_ < end; first_key_ += kEncoderKeys) {
      key_count_ = std::min(kEncoderKeys, h_.length - first_key_);
      pack_keys_and_values();
      if (has_bias()) fill_bias();
      prefetch_keys_and_values(first_key_ + kEncoderKeys, end);
      for_tiles<kTileColumns>(vectors_, [&](int vector, auto columns) {
        if (sees_keys(vector, columns)) attend<columns>(vector);
      });
    }
    for (int vector = 0; vector < vectors_; vector++) write(vector);
  }

 private:
  using Words = typename Format::Words;
  using Element = typename Format::Element;
  static constexpr int kPerWord = Format::kPerWord, kRows = kEncoderTileRows;

  bool has_bias() const { return h_.bias || std::min(h_.before, h_.after) < h_.length - 1; }

  bool sees_keys(int vector, int columns) const {
    const int first = h_.first_query + vector * kLanes, last = first + columns * kLanes - 1;
    return first - (first_key_ + key_count_ - 1) <= h_.before && first_key_ - last <= h_.after;
  }

  void prefetch_keys_and_values(int first, int end) const {
    for (int key = first; key < std::min(end, first + kEncoderKeys); key++)
      prefetch_floats(h_.keys[key], h_.head_size), prefetch_floats(h_.values[key], h_.head_size);
  }

  // Lanes after the last query repeat it.
  void pack_queries(int vector) {
    float* transposed = sums_ + vector * kLanes * size_;
    const int first = h_.first_query + vector * kLanes;
    Floats largest = splat(0.f);
    for (int d = 0; d < size_; d += kLanes) {
      Floats v[kLanes];
      UNROLL for (int i = 0; i < kLanes; i++) v[i] =
          load(h_.queries[std::min(first + i, h_.end_query - 1)] + d, h_.head_size - d);
      transpose(v);
      UNROLL for (int i = 0; i < kLanes; i++) {
        largest = max(largest, abs(v[i]));
        store(transposed + (d + i) * kLanes, v[i]);
      }
    }
    const Floats step = Format::step_for(largest, limit_), factor = splat(1.f) / step;
    for (int d = 0; d < size_; d += kPerWord) {
      Floats parts[kPerWord];
      UNROLL for (int i = 0; i < kPerWord; i++) {
        parts[i] = load(transposed + (d + i) * kLanes) * factor;
        store(transposed + (d + i) * kLanes, splat(0.f));
      }
      Format::put_word(queries_ + (vector * size_ + d) / kPerWord * kLanes, Format::word_of(parts));
    }
    store(scales_[vector], step * splat(h_.scale * kLog2E));
    store(tops_[vector], splat(kMasked));
    store(masses_[vector], splat(0.f));
  }

  float largest_of(const StridedRows<const float>& rows) const {
    Floats largest[2] = {splat(0.f), splat(0.f)}, least[2] = {splat(0.f), splat(0.f)};
    for (int key = 0; kPerWord > 1 && key < key_count_; key += 2)
      for (int d = 0; d < size_; d += kLanes) {
        UNROLL for (int i = 0; i < 2; i++) {
          const Floats v = load(row_of(rows, key + i) + d, h_.head_size - d);
          largest[i] = max(largest[i], v), least[i] = min(least[i], v);
        }
      }
    return max_of(max(max(largest[0], largest[1]), splat(0.f) - min(least[0], least[1])));
  }

  // Rows that fill up the last tile repeat the last key, and get a weight of zero.
  INLINE const float* row_of(const StridedRows<const float>& rows, int key) const {
    return rows[first_key_ + std::min(key, key_count_ - 1)];
  }

  void pack_keys_and_values() {
    key_step_ = Format::step_for(largest_of(h_.keys), limit_);
    value_step_ = Format::step_for(largest_of(h_.values), kValueLimit);
    const Floats key_factor = splat(1 / key_step_), value_factor = splat(1 / value_step_);
    const int size = size_, head_size = h_.head_size;
    for (int key = 0, end = round_up(key_count_, kRows); key < end; key += kPerWord)
      for (int d = 0; d < size; d += kLanes) {
        Floats parts[kPerWord];
        UNROLL for (int i = 0; i < kPerWord; i++) {
          Format::put(reinterpret_cast<Element*>(keys_) + (key + i) * size + d,
                      load(row_of(h_.keys, key + i) + d, head_size - d) * key_factor);
          parts[i] = load(row_of(h_.values, key + i) + d, head_size - d) * value_factor;
        }
        Format::put_word(values_ + key / kPerWord * size + d, Format::word_of(parts));
      }
  }

  // The relative position bias, and the window's mask, by a query's index less a key's.
  void fill_bias() {
    for (int i = 0; i < kEncoderKeys + vectors_ * kLanes; i++) {
      const int ahead = first_key_ + kEncoderKeys - h_.first_query - i;  // the key, of the query
      const int reach = h_.bucket_reach;
      bias_[i] = ahead > h_.after || -ahead > h_.before ? kMasked
                 : h_.bias ? h_.bias[h_.buckets[std::clamp(ahead, -reach, reach) + reach]] * kLog2E
                           : 0;
    }
  }

  // sums[r][c] = the sum over i < n of a[r * a_row + i * a_step], broadcast, times b's [c][i].
  template <int Columns>
  static INLINE void multiply(const float* a, int a_row, int a_step, const float* b, int b_column,
                              int n, Words (&sums)[kRows][Columns]) {
    for (const float* end = b + n * kLanes; b < end; a += a_step, b += kLanes) {
      Words columns[Columns];
      UNROLL for (int c = 0; c < Columns; c++) columns[c] =
          Format::words(reinterpret_cast<const Element*>(b + c * b_column));
      UNROLL for (int r = 0; r < kRows; r++) {
        const Words row = Format::repeat(reinterpret_cast<const Element*>(a + r * a_row));
        UNROLL for (int c = 0; c < Columns; c++) sums[r][c] =
            Format::dot(sums[r][c], row, columns[c]);
      }
    }
  }

  template <int Columns>
  void attend(int vector) {
    const int size = size_, words = size / kPerWord, keys = round_up(key_count_, kRows);
    const float *queries = queries_ + vector * words * kLanes, *packed = keys_;
    for (int key = 0; key < keys; key += kRows) {
      Words sums[kRows][Columns] = {};
      multiply(packed + key * words, words, 1, queries, words * kLanes, words, sums);
      UNROLL for (int i = 0; i < kRows * Columns; i++)
          store(scores_[i / kRows][key + i % kRows], Format::total(sums[i % kRows][i / kRows]));
    }

    Floats kept[Columns];
    _Pragma("GCC unroll 1") for (int c = 0; c < Columns; c++) kept[c] = softmax(vector + c, c);

    const Floats value_step = splat(value_step_);
    float* outputs = sums_ + vector * size * kLanes;
    packed = values_;
    for (int d = 0, end = h_.head_size; d < end; d += kRows) {
      Words sums[kRows][Columns] = {};
      multiply(packed + d, 1, size, scores_[0][0], kEncoderKeys * kLanes, keys / kPerWord, sums);
      UNROLL for (int i = 0; i < kRows * Columns; i++) {
        const int c = i / kRows, r = i % kRows;
        float* y = outputs + (c * size + d + r) * kLanes;
        store(y, fma(Format::total(sums[r][c]), value_step, load(y) * kept[c]));
      }
    }
  }

  // Turns a column of scores into weights, in place. Returns the factor on all that came before.
  __attribute__((noinline)) Floats softmax(int vector, int column) {
    auto& scores = scores_[column];
    const int count = key_count_, padded = round_up(count, kRows);
    Floats scale = load(scales_[vector]) * splat(key_step_);
    if (has_bias()) {
      const float* bias = bias_ + kEncoderKeys + vector * kLanes;
      for (int key = 0; key < count; key++)
        store(scores[key], fma(load(scores[key]), scale, load(bias - key)));
      scale = splat(1.f);
    }
    for (int key = count; key < padded; key++) store(scores[key], splat(-INFINITY));

    Floats tops[kRows];
    UNROLL for (int r = 0; r < kRows; r++) tops[r] = load(scores[r]);
    for (int key = kRows; key < padded; key += kRows) {
      UNROLL for (int r = 0; r < kRows; r++) tops[r] = max(tops[r], load(scores[key + r]));
    }
    scale = max(scale, splat(1e-30f));  // so that a padding score stays infinite
    const Floats old_top = load(tops_[vector]);
    const Floats top = max(old_top, max(max(tops[0], tops[1]), max(tops[2], tops[3])) * scale);
    const Floats shift = splat(Format::kWeightBits) - top, ones[] = {splat(1.f), splat(1.f)};

    Words mass = {};
    for (int key = 0; key < padded; key += kPerWord) {
      Floats parts[kPerWord];
      UNROLL for (int i = 0; i < kPerWord; i++) parts[i] =
          Format::weight(fma(load(scores[key + i]), scale, shift));
      const Words word = Format::word_of(parts);
      mass = Format::dot(mass, word, Format::word_of(ones));
      Format::put_word(scores[key / kPerWord], word);
    }
    const Floats kept = exp2(old_top - top);
    store(tops_[vector], top);
    store(masses_[vector], fma(load(masses_[vector]), kept, Format::total(mass)));
    return kept;
  }

  void write(int vector) const {
    const int first = h_.first_query + vector * kLanes, count = h_.end_query - first;
    const Floats factor = splat(1.f) / load(masses_[vector]);
    for (int d = 0; d < size_; d += kLanes) {
      Floats v[kLanes];
      UNROLL for (int i = 0; i < kLanes; i++) v[i] =
          load(sums_ + (vector * size_ + d + i) * kLanes) * factor;
      transpose(v);
      UNROLL for (int i = 0; i < kLanes; i++) {
        if (i < count) store(h_.y[first + i] + d, v[i], h_.head_size - d);
      }
    }
  }

  // Finite, so that a query whose keys so far are all masked has no NaN. The first key that it
  // does see scales what they added to zero.
  static constexpr float kMasked = -1e30f;
  static constexpr int kVectors = kEncoderQueries / kLanes;

  const EncoderHead h_;
  const int size_, vectors_;
  const float limit_;
  float *const queries_, *const sums_, *const keys_, *const values_;
  int first_key_, key_count_;
  float key_step_, value_step_;
  alignas(64) float scales_[kVectors][kLanes], tops_[kVectors][kLanes], masses_[kVectors][kLanes];
  alignas(64) float scores_[kTileColumns][kEncoderKeys][kLanes];
  float bias_[kEncoderKeys + kEncoderQueries];
};

template <class Format>
void encoder_attention(const EncoderHead& head, float* scratch) {
  EncoderAttention<Format>(head, scratch).run();
}

}  // namespace
}  // namespace warmline
