// AVX2 with FMA and F16C. A vector is two registers.
#include <immintrin.h>

#include "prelude.h"

namespace warmline {
namespace {

constexpr int kTileRows = 5, kTileColumns = 1;

struct Floats {
  __m256 low, high;
};
struct Ints {
  __m256i low, high;
};

// Stops the compiler from regrouping integer sums, which costs more registers than there are.
INLINE __m256i pinned(__m256i v) {
  asm("" : "+x"(v));
  return v;
}

// clang-format off
INLINE __m128i load128(const void* x) { return _mm_loadu_si128(static_cast<const __m128i*>(x)); }
INLINE __m256i load256(const void* x) { return _mm256_loadu_si256(static_cast<const __m256i*>(x)); }
INLINE __m256 widen_bfloat16(const uint8_t* x) { return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load128(x)), 16)); }
INLINE __m256i first_lanes(int n) { return _mm256_cmpgt_epi32(_mm256_set1_epi32(n), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)); }
INLINE __m256i narrow(Ints v) { return _mm256_permute4x64_epi64(_mm256_packs_epi32(v.low, v.high), 0xD8); }

INLINE Floats splat(float v) { return {_mm256_set1_ps(v), _mm256_set1_ps(v)}; }
INLINE Ints splat(int32_t v) { return {_mm256_set1_epi32(v), _mm256_set1_epi32(v)}; }
INLINE Floats load(const float* x) { return {_mm256_loadu_ps(x), _mm256_loadu_ps(x + 8)}; }
INLINE Floats load_first(const float* x, int n) { return {_mm256_maskload_ps(x, first_lanes(n)), _mm256_maskload_ps(x + 8, first_lanes(n - 8))}; }
INLINE Ints load_ints(const void* x) { return {load256(x), load256(static_cast<const char*>(x) + 32)}; }
INLINE Floats load_bfloat16(const uint8_t* x) { return {widen_bfloat16(x), widen_bfloat16(x + 16)}; }
INLINE Floats load_float16(const uint8_t* x) { return {_mm256_cvtph_ps(load128(x)), _mm256_cvtph_ps(load128(x + 16))}; }
INLINE void store(float* y, Floats v) { _mm256_storeu_ps(y, v.low), _mm256_storeu_ps(y + 8, v.high); }
INLINE void store_first(float* y, Floats v, int n) { _mm256_maskstore_ps(y, first_lanes(n), v.low), _mm256_maskstore_ps(y + 8, first_lanes(n - 8), v.high); }
INLINE void store(int16_t* y, Ints v) { _mm256_storeu_si256(reinterpret_cast<__m256i*>(y), narrow(v)); }
INLINE void store(int8_t* y, Ints v) {
  const __m256i words = narrow(v);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(y), _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}
INLINE float first_lane(Floats v) { return _mm256_cvtss_f32(v.low); }

INLINE Floats operator+(Floats a, Floats b) { return {a.low + b.low, a.high + b.high}; }
INLINE Floats operator-(Floats a, Floats b) { return {a.low - b.low, a.high - b.high}; }
INLINE Floats operator*(Floats a, Floats b) { return {a.low * b.low, a.high * b.high}; }
INLINE Floats operator/(Floats a, Floats b) { return {a.low / b.low, a.high / b.high}; }
INLINE Floats fma(Floats a, Floats b, Floats c) { return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)}; }
INLINE Floats max(Floats a, Floats b) { return {_mm256_max_ps(a.low, b.low), _mm256_max_ps(a.high, b.high)}; }
INLINE Floats min(Floats a, Floats b) { return {_mm256_min_ps(a.low, b.low), _mm256_min_ps(a.high, b.high)}; }
INLINE Floats if_less(Floats a, Floats b, Floats yes, Floats no) {
  return {_mm256_blendv_ps(no.low, yes.low, _mm256_cmp_ps(a.low, b.low, _CMP_LT_OQ)),
          _mm256_blendv_ps(no.high, yes.high, _mm256_cmp_ps(a.high, b.high, _CMP_LT_OQ))};
}
template <int Distance> INLINE Floats partner(Floats v) {
  if constexpr (Distance == 1) return {_mm256_shuffle_ps(v.low, v.low, 0xB1), _mm256_shuffle_ps(v.high, v.high, 0xB1)};
  if constexpr (Distance == 2) return {_mm256_shuffle_ps(v.low, v.low, 0x4E), _mm256_shuffle_ps(v.high, v.high, 0x4E)};
  if constexpr (Distance == 4) return {_mm256_permute2f128_ps(v.low, v.low, 1), _mm256_permute2f128_ps(v.high, v.high, 1)};
  return {v.high, v.low};
}

INLINE Ints operator-(Ints a, Ints b) { return {_mm256_sub_epi32(a.low, b.low), _mm256_sub_epi32(a.high, b.high)}; }
INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
  return {pinned(_mm256_add_epi32(sum.low, _mm256_madd_epi16(a.low, b.low))),
          pinned(_mm256_add_epi32(sum.high, _mm256_madd_epi16(a.high, b.high)))};
}
INLINE Ints round_to_ints(Floats v) { return {_mm256_cvtps_epi32(v.low), _mm256_cvtps_epi32(v.high)}; }
INLINE Floats to_floats(Ints v) { return {_mm256_cvtepi32_ps(v.low), _mm256_cvtepi32_ps(v.high)}; }
INLINE Floats power_of_two(Ints n) {
  const Ints biased = n - splat(-127);
  return {_mm256_castsi256_ps(_mm256_slli_epi32(biased.low, 23)), _mm256_castsi256_ps(_mm256_slli_epi32(biased.high, 23))};
}
// clang-format on

}  // namespace
}  // namespace warmline

#include "shared.h"

// The int8 product.
//
// vpmaddubsw multiplies bytes and adds neighbouring products, saturating at 16 bits. Widening each
// result would halve the rate, so sums stay in 16 bits for a chunk of 16 inputs. They are exact:
//  - A pair of activations whose sum passes 128 could saturate. Its quad is halved, and the other
//    half is spilled to a short list that is added afterwards. About one quad in 50 spills.
//  - A 16-bit lane collects one strand (see quantize.h). It starts at what cancels the weights'
//    offset, and may wrap on the way, but ends on a value that fits.
namespace warmline {
namespace {

struct Chunk {
  int32_t quads[4];
  int32_t start;  // two int16, one a strand
};
struct Spill {
  int32_t quad;
  int32_t weights_at;  // bytes into a panel
};
static_assert(sizeof(Chunk) + 4 * sizeof(Spill) == 4 * 13, "as quantized_row_bytes allows");

constexpr int kChunkBytes = 16 * kPanel;  // of weights

void arrange(const int8_t* x, int padded, float scale, uint8_t* row) {
  auto* chunks = reinterpret_cast<Chunk*>(row + kHeaderBytes);
  auto* spills = reinterpret_cast<Spill*>(chunks + padded / 16);
  QuantizedHeader header{scale, 0, 0};
  const auto pair_sums = [](__m128i bytes) { return _mm_maddubs_epi16(_mm_set1_epi8(1), bytes); };

  for (int i = 0; i < padded; i += 16) {
    Chunk& chunk = chunks[i / 16];
    std::memcpy(chunk.quads, x + i, 16);
    __m128i pairs = pair_sums(load128(x + i));
    const __m128i risky = _mm_cmpgt_epi16(_mm_abs_epi16(pairs), _mm_set1_epi16(128));
    if (const int mask = _mm_movemask_epi8(risky)) {
      for (int quad = 0; quad < 4; quad++) {
        if (!(mask >> 4 * quad & 15)) continue;
        int8_t kept[4], spilled[4];
        for (int j = 0; j < 4; j++) {
          kept[j] = x[i + 4 * quad + j] / 2;
          spilled[j] = x[i + 4 * quad + j] - kept[j];
          header.excess += 128 * spilled[j];
        }
        chunk.quads[quad] = read<int32_t>(kept);
        spills[header.spills++] = {read<int32_t>(spilled), (i + 4 * quad) * kPanel};
      }
      pairs = pair_sums(load128(chunk.quads));
    }
    pairs = _mm_add_epi16(pairs, _mm_shuffle_epi32(pairs, 0x4E));
    pairs = _mm_add_epi16(pairs, _mm_shuffle_epi32(pairs, 0xB1));
    chunk.start = _mm_cvtsi128_si32(_mm_mullo_epi16(pairs, _mm_set1_epi16(-128)));
  }
  std::memcpy(row, &header, sizeof header);
}

INLINE Ints byte_products(Ints weights, Ints x) {
  return {_mm256_maddubs_epi16(weights.low, x.low), _mm256_maddubs_epi16(weights.high, x.high)};
}

// Fetches Lines cache lines at `ahead` for each chunk, and moves on by `pace` bytes.
template <int Rows, int Lines>
__attribute__((noinline)) void sum_chunks(const uint8_t* w, int chunks, const uint8_t* x,
                                          size_t x_stride, const uint8_t* ahead, size_t pace,
                                          Ints* sums) {
  const Ints ones = splat(0x00010001);
  for (; chunks; chunks--, w += kChunkBytes, x += sizeof(Chunk), ahead += pace) {
    const auto chunk = [&](int r) { return reinterpret_cast<const Chunk*>(x + r * x_stride); };
    Ints strands[Rows];
    UNROLL for (int r = 0; r < Rows; r++) strands[r] = splat(chunk(r)->start);
    UNROLL for (int quad = 0; quad < 4; quad++) {
      if (quad < Lines) __builtin_prefetch(ahead + 64 * quad, 0, 2);
      const Ints weights = load_ints(w + 64 * quad);
      UNROLL for (int r = 0; r < Rows; r++) {
        const Ints products = byte_products(weights, splat(chunk(r)->quads[quad]));
        strands[r] = {pinned(_mm256_add_epi16(strands[r].low, products.low)),
                      pinned(_mm256_add_epi16(strands[r].high, products.high))};
      }
    }
    UNROLL for (int r = 0; r < Rows; r++) sums[r] = add_pair_products(sums[r], strands[r], ones);
    asm("" ::: "memory");  // the 32-bit sums live in memory: the strands need the registers
  }
}

template <int Rows>
INLINE void int8_tile(const Product& p, int row, int panel) {
  const size_t panel_bytes = p.matrix.panel_bytes();
  const uint8_t* w = p.matrix.panels + panel * panel_bytes;
  const uint8_t* x = p.x + row * p.x_stride;
  const int chunks = panel_bytes / kChunkBytes;

  // One tile looks a little ahead. Several share the fetching of the next panel, so that memory is
  // busy all the time and not only during a panel's first tile.
  Ints sums[Rows] = {};
  const uint8_t* share = w + panel_bytes + row * panel_bytes / p.rows;
  const size_t pace = ceil_div(kChunkBytes * Rows, p.rows);
  if (Rows == p.rows)
    sum_chunks<Rows, 4>(w, chunks, x + kHeaderBytes, p.x_stride, w + 2048, pace, sums);
  else if (pace > 64)
    sum_chunks<Rows, 3>(w, chunks, x + kHeaderBytes, p.x_stride, share, pace, sums);
  else
    sum_chunks<Rows, 1>(w, chunks, x + kHeaderBytes, p.x_stride, share, pace, sums);

  for (int r = 0; r < Rows; r++, x += p.x_stride) {
    const auto* spill = reinterpret_cast<const Spill*>(x + kHeaderBytes + chunks * sizeof(Chunk));
    Ints sum = sums[r];
    for (int left = read<QuantizedHeader>(x).spills; left; left--, spill++) {
      const Ints products = byte_products(load_ints(w + spill->weights_at), splat(spill->quad));
      sum = add_pair_products(sum, products, splat(0x00010001));
    }
    store_int8_sums(p, row + r, panel, sum);
  }
}

void int8_linear(const Product& p) {
  for (int panel = p.first_panel; panel < p.end_panel; panel++)
    for_tiles<4>(p.rows, [&](int row, auto rows) { int8_tile<rows>(p, row, panel); });
}

}  // namespace

const Kernels kAvx2Kernels = kernels_with("avx2", 2, arrange, int8_linear);

}  // namespace warmline
