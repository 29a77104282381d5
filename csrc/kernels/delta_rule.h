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
// rejected draft tokens only moves a cursor, and S is written once per block.
// Tile: a chunk is one value head and one block, and costs two GEMMs: Q S, and S += K'U. Chunks are
// fixed by position, so prefill and decoding take the same sums in the same order.
#pragma once

#include "kernels/gemm/float_gemm.h"
#include "kernels/rowwise.h"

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

// Cumulative decay within a block, after `positions` of its positions.
struct Decay {
  Floats of_state = splat(1.f);    // the share that is left of S, in every lane
  Floats of_updates = splat(0.f);  // and of each position's update
  int positions = 0;

  INLINE Decay(const float* decays, int count) {
    while (positions < count) advance(decays[positions]);
  }

  INLINE void advance(float decay) {
    const auto decayed = [&](Floats shares) {  // flushed early, as subnormal products are slow
      shares = shares * splat(decay);
      return if_less(shares, splat(1e-15f), splat(0.f), shares);
    };
    of_state = decayed(of_state);
    of_updates = keep_first(decayed(of_updates), positions++, 1);
  }
};

// max(x, 0) + ln(1 + t), where t = exp(-|x|), by the series of 2 atanh(t / (2 + t)).
INLINE Floats softplus(Floats x) {
  const Floats t = exp2(abs(x) * splat(-kLog2E)), s = t / (t + splat(2.f));
  Floats series = splat(2.f / 15);
  UNROLL for (int k = 13; k > 0; k -= 2) series = fma(series, s * s, splat(2.f / k));
  return fma(series, s, max(splat(0.f), x));
}

// Stores the rows' decays, exp(A * step).
INLINE void store_decays(const DeltaRows& d, Floats steps, float* decays) {
  store(decays + d.first, exp2(steps * splat(d.a * kLog2E)), d.rows);
}

// Writes rows of keys as columns of their panel, four by four where it can.
INLINE void transpose(const float* keys, size_t stride, int rows, int size, float* panel) {
  using Four = float __attribute__((vector_size(16)));
  int r = 0;
  for (; size % 4 == 0 && r + 4 <= rows; r += 4)
    for (int i = 0; i < size; i += 4) {
      Four x[4];
      UNROLL for (int j = 0; j < 4; j++) x[j] = read<Four>(keys + (r + j) * stride + i);
      UNROLL for (int pass = 0; pass < 2; pass++) {  // two perfect shuffles make a transpose
        const Four a = x[0], b = x[1], c = x[2], e = x[3];
        x[0] = __builtin_shufflevector(a, c, 0, 4, 1, 5);
        x[1] = __builtin_shufflevector(a, c, 2, 6, 3, 7);
        x[2] = __builtin_shufflevector(b, e, 0, 4, 1, 5);
        x[3] = __builtin_shufflevector(b, e, 2, 6, 3, 7);
      }
      UNROLL for (int j = 0; j < 4; j++)
          std::memcpy(panel + (i + j) * kLanes + r, &x[j], sizeof(Four));
    }
  for (; r < rows; r++)
    for (int i = 0; i < size; i++) panel[i * kLanes + r] = keys[r * stride + i];
}

template <int N>
using Constant = std::integral_constant<int, N>;

// Calls f(first column, count of vectors) for the strips of a head that fit in a tile.
template <class F>
INLINE void for_strips(int width, const F& f) {
  for_tiles<kTileColumns>(width / kLanes, [&](int first, auto count) { f(first * kLanes, count); });
}

// S = kept * S + K'U, for some rows of some panels. `to` may be `from`.
template <int Rows, int Count>
INLINE void update_tile(const float* from, float* to, size_t panel_floats, Floats kept,
                        const float* keys, const Floats (*updates)[Count]) {
  Floats sums[Rows][Count];
  UNROLL for (int c = 0; c < Count; c++) {
    UNROLL for (int r = 0; r < Rows; r++) sums[r][c] =
        load(from + c * panel_floats + r * kLanes) * kept;
  }
  _Pragma("GCC unroll 1") for (int j = 0; j < kBlockTokens; j++) {
    UNROLL for (int r = 0; r < Rows; r++) {
      const Floats key = splat(keys[r * kLanes + j]);
      UNROLL for (int c = 0; c < Count; c++) sums[r][c] = fma(key, updates[j][c], sums[r][c]);
    }
  }
  UNROLL for (int c = 0; c < Count; c++) {
    UNROLL for (int r = 0; r < Rows; r++) store(to + c * panel_floats + r * kLanes, sums[r][c]);
  }
}

// A new block's S is the previous block's, after all of its 16 positions.
void begin_block(const DeltaRows& d, int width) {
  if (!d.previous) return void(std::fill_n(d.block, d.key_size * width, 0.f));
  const DeltaBlock<const float> old(d.previous, d.key_size, width);
  const Decay decay(old.decays, kBlockTokens);
  alignas(64) float shares[kBlockTokens];
  store(shares, decay.of_updates);
  for_strips(width, [&]<int Count>(int column, Constant<Count>) {
    Floats updates[kBlockTokens][Count];
    for (int j = 0; j < kBlockTokens; j++)
      for (int c = 0; c < Count; c++)
        updates[j][c] = load(old.updates + j * width + column + c * kLanes) * splat(shares[j]);
    const auto update = [&]<int Rows>(int row, Constant<Rows>) {
      const int at = column * d.key_size + row * kLanes;
      update_tile<Rows>(old.state + at, d.block + at, d.key_size * kLanes, decay.of_state,
                        old.keys + row * kLanes, updates);
    };
    constexpr int kRows = std::bit_floor(unsigned(kTileRows));  // which divides real key sizes
    int row = 0;
    for (; row + kRows <= d.key_size; row += kRows) update(row, Constant<kRows>{});
    for (; row < d.key_size; row++) update(row, Constant<1>{});
  });
}

// Multiplies rows by S and by the block's keys, into rows of width + kLanes.
INLINE void probe(const DeltaRows& d, int width, const float* x, int rows, size_t stride,
                  float* y) {
  const Matrix matrix{Format::float32, d.key_size, width + kLanes,
                      reinterpret_cast<uint8_t*>(d.block)};
  float_gemm({matrix, rows, reinterpret_cast<const uint8_t*>(x), stride * sizeof(float), y,
              size_t(width + kLanes)});
}

// A head's rows are far apart, so the hardware doesn't foresee those of the next chunk.
INLINE void prefetch_next_chunk(const DeltaRows& d, int r) {
  if (d.rows < kBlockTokens) return;
  r += kBlockTokens;
  prefetch_floats(d.values + r * d.value_stride, d.value_size);
  prefetch_floats(d.y + r * d.y_stride, d.value_size);
  prefetch_floats(d.keys + r * d.key_stride, d.key_size);
  prefetch_floats(d.queries + r * d.query_stride, d.key_size);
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
  alignas(64) float rates[kBlockTokens];
  store(rates, times_sigmoid(splat(1.f), load(d.rates)));
  store_decays(d, softplus(load(d.steps)), block.decays);

  float *probes = scratch, *found = scratch + 2 * kBlockTokens * size;  // a key, then its query
  for (int r = 0; r < d.rows; r++) {
    float* key = probes + 2 * r * size;
    normalize(d.keys + r * d.key_stride, d.key_size, 1, key);
    normalize(d.queries + r * d.query_stride, d.key_size, 1 / std::sqrt(float(d.key_size)),
              key + size);
  }
  transpose(probes, 2 * size, d.rows, d.key_size, block.keys + d.first);
  probe(d, width, probes, 2 * d.rows, size, found);

  Decay decay(block.decays, d.first);
  for (int r = 0; r < d.rows; r++) {
    const int t = d.first + r;
    float *by_key = found + 2 * r * (width + kLanes), *by_query = by_key + width + kLanes;
    prefetch_next_chunk(d, r);
    decay.advance(block.decays[t]);
    for (float* weights : {by_key + width, by_query + width})
      store(weights, load(weights) * decay.of_updates);
    for_strips(width, [&]<int Count>(int column, Constant<Count>) {
      Floats recalled[Count], answers[Count];
      UNROLL for (int c = 0; c < Count; c++) {
        recalled[c] = load(by_key + column + c * kLanes) * decay.of_state;
        answers[c] = load(by_query + column + c * kLanes) * decay.of_state;
      }
      for (int j = 0; j < t; j++) {
        UNROLL for (int c = 0; c < Count; c++) {
          const Floats update = load(block.updates + j * width + column + c * kLanes);
          recalled[c] = fma(update, splat(by_key[width + j]), recalled[c]);
          answers[c] = fma(update, splat(by_query[width + j]), answers[c]);
        }
      }
      UNROLL for (int c = 0; c < Count; c++) {
        const int i = column + c * kLanes, n = d.value_size - i;
        const Floats value = load(d.values + r * d.value_stride + i, n);
        const Floats update = (value - recalled[c]) * splat(rates[r]);
        store(block.updates + t * width + i, update);
        store(d.y + r * d.y_stride + i, fma(update, splat(by_query[width + t]), answers[c]), n);
      }
    });
  }
}

void mamba2(const DeltaRows& d, float* found) {
  const int width = round_up(d.value_size, kLanes);
  if (d.first == 0) begin_block(d, width);
  const DeltaBlock<float> block(d.block, d.key_size, width);
  alignas(64) float steps[kBlockTokens];
  store(steps, min(splat(d.most_step), max(splat(d.least_step), softplus(load(d.steps)))));
  store_decays(d, load(steps), block.decays);

  for (int r = 0; r < d.rows; r++)
    for (int i = 0; i < width; i += kLanes)
      store(block.updates + (d.first + r) * width + i,
            load(d.values + r * d.value_stride + i, d.value_size - i) * splat(steps[r]));
  transpose(d.keys, d.key_stride, d.rows, d.key_size, block.keys + d.first);
  probe(d, width, d.queries, d.rows, d.query_stride, found);

  Decay decay(block.decays, d.first);
  for (int r = 0; r < d.rows; r++, found += width + kLanes) {
    prefetch_next_chunk(d, r);
    decay.advance(block.decays[d.first + r]);
    store(found + width, load(found + width) * decay.of_updates);
    for_strips(width, [&]<int Count>(int column, Constant<Count>) {
      Floats answers[Count];
      UNROLL for (int c = 0, i = column; c < Count; c++, i += kLanes) {
        const Floats value = load(d.values + r * d.value_stride + i, d.value_size - i);
        answers[c] = fma(value, splat(d.skip), load(found + i) * decay.of_state);
      }
      for (int j = 0; j <= d.first + r; j++) {
        UNROLL for (int c = 0; c < Count; c++) {
          const Floats update = load(block.updates + j * width + column + c * kLanes);
          answers[c] = fma(update, splat(found[width + j]), answers[c]);
        }
      }
      UNROLL for (int c = 0, i = column; c < Count; c++, i += kLanes)
          store(d.y + r * d.y_stride + i, answers[c], d.value_size - i);
    });
  }
}

}  // namespace
}  // namespace warmline
