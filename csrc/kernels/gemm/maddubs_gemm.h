// The int8 GEMM (W8A8 and W4A8) for x86 without VNNI, on vpmaddubsw.
//
// Layout: panels as in vnni_gemm.h. An activation row is a Chunk per 16 inputs, then a Spill list.
// Tile: Rows x Panels int16 accumulators in registers, widened to int32 once per chunk.
//
// vpmaddubsw multiplies bytes and adds neighbouring products, saturating at 16 bits. Widening each
// result would halve the rate, so sums stay in 16 bits for a chunk. They are exact:
//  - A pair of activations whose sum passes 128 could saturate. Its quad (four consecutive inputs)
//    is halved, and the other half is spilled to a list that is added afterwards. About one quad in
//    50 spills.
//  - A 16-bit lane sums 8 of a chunk's products (see kInt16LaneNorm). It starts at the
//    correction for the weights' zero point, and may wrap on the way to a value that fits.
#pragma once

#include "kernels/gemm/quantize.h"

namespace warmline {
namespace {

struct Chunk {
  int32_t quads[4];
  int32_t start;  // the initial values of the two int16 accumulators
};
struct Spill {
  int32_t quad;
  uint32_t index;  // of the quad
};
static_assert(sizeof(Chunk) + 4 * sizeof(Spill) == 4 * 13, "as layout_bytes allows");

void arrange_in_chunks(const int8_t* x, int padded, float scale, uint8_t* row) {
  auto* chunks = reinterpret_cast<Chunk*>(row + kHeaderBytes);
  auto* spills = reinterpret_cast<Spill*>(chunks + padded / 16);
  QuantizedHeader header{scale, 0, 0, false};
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
          header.correction += 128u * spilled[j];  // which may wrap
        }
        chunk.quads[quad] = read<int32_t>(kept);
        spills[header.spills++] = {read<int32_t>(spilled), uint32_t(i / 4 + quad)};
      }
      pairs = pair_sums(load128(chunk.quads));
    }
    pairs = _mm_add_epi16(pairs, _mm_shuffle_epi32(pairs, 0x4E));
    pairs = _mm_add_epi16(pairs, _mm_shuffle_epi32(pairs, 0xB1));
    chunk.start = _mm_cvtsi128_si32(_mm_mullo_epi16(pairs, _mm_set1_epi16(-128)));
  }
  std::memcpy(row, &header, sizeof header);
}

// Fetches Lines cache lines of each panel at `ahead` for each chunk, and moves on by `pace` bytes.
template <Format F, int Lines, int Rows, int Panels>
__attribute__((noinline)) void sum_chunks(const uint8_t* w, size_t panel_bytes, const uint8_t* x,
                                          size_t x_stride, const uint8_t* ahead, size_t pace,
                                          Ints (&sums)[Rows][Panels]) {
  const Ints ones = splat(0x00010001);
  for (const uint8_t* end = w + panel_bytes; w < end;
       w += 4 * kQuadBytes<F>, x += sizeof(Chunk), ahead += pace) {
    const auto chunk = [&](int r) { return reinterpret_cast<const Chunk*>(x + r * x_stride); };
    Ints sums16[Rows][Panels];
    UNROLL for (int r = 0; r < Rows; r++) {
      UNROLL for (int c = 0; c < Panels; c++) sums16[r][c] = splat(chunk(r)->start);
    }
    UNROLL for (int quad = 0; quad < 4; quad++) {
      Ints weights[Panels];
      UNROLL for (int c = 0; c < Panels; c++) {
        if (quad < Lines) __builtin_prefetch(ahead + c * panel_bytes + 64 * quad, 0, 2);
        weights[c] = load_quad<F>(w + c * panel_bytes, quad);
      }
      UNROLL for (int r = 0; r < Rows; r++) {
        const Ints inputs = splat(chunk(r)->quads[quad]);
        UNROLL for (int c = 0; c < Panels; c++) sums16[r][c] =
            add_halves(sums16[r][c], byte_products(weights[c], inputs));
      }
    }
    UNROLL for (int r = 0; r < Rows; r++) {
      UNROLL for (int c = 0; c < Panels; c++) sums[r][c] =
          add_pair_products(sums[r][c], sums16[r][c], ones);
    }
    asm("" ::: "memory");  // the 32-bit sums live in memory: the 16-bit ones need the registers
  }
}

template <Format F, int Rows, int Panels>
void maddubs_tile(const Gemm& p, int row, int panel) {
  constexpr int kChunkBytes = 4 * kQuadBytes<F>;
  const size_t panel_bytes = p.matrix.panel_bytes();
  const uint8_t* w = p.matrix.panels + panel * panel_bytes;
  const uint8_t* x = p.x + row * p.x_stride;

  Ints sums[Rows][Panels] = {};
  const uint8_t* ahead = prefetch_start<Rows, Panels>(p, w, row);
  const size_t pace = ceil_div(kChunkBytes * Rows, p.rows);
  if (pace > 64)
    sum_chunks<F, kChunkBytes / 64>(w, panel_bytes, x + kHeaderBytes, p.x_stride, ahead, pace,
                                    sums);
  else
    sum_chunks<F, 1>(w, panel_bytes, x + kHeaderBytes, p.x_stride, ahead, pace, sums);

  // Python can write to the rows, so their counts and indices are not trusted.
  const uint32_t quads = panel_bytes / kQuadBytes<F>;
  for (int r = 0; r < Rows; r++, x += p.x_stride) {
    const auto* spill = reinterpret_cast<const Spill*>(x + kHeaderBytes +
                                                       panel_bytes / kChunkBytes * sizeof(Chunk));
    Ints sum[Panels];
    UNROLL for (int c = 0; c < Panels; c++) sum[c] = sums[r][c];
    for (int left = std::min(read<QuantizedHeader>(x).spills, quads); left; left--, spill++) {
      UNROLL for (int c = 0; c < Panels; c++) {
        const Ints weights = load_quad<F>(w + c * panel_bytes, std::min(spill->index, quads - 1));
        sum[c] = add_pair_products(sum[c], byte_products(weights, splat(spill->quad)),
                                   splat(0x00010001));
      }
    }
    UNROLL for (int c = 0; c < Panels; c++) sums[r][c] = sum[c];
  }
  store_sums(p, row, panel, sums);
}

template <int MostRows, int MostPanels>
void maddubs_gemm(const Gemm& p) {
  for_quantized_tiles<MostRows, MostPanels>(
      p, [&](auto format, auto rows, auto panels, int row, int panel) {
        maddubs_tile<format, rows, panels>(p, row, panel);
      });
}

}  // namespace
}  // namespace warmline
