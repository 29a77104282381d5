// What the int8 GEMMs share: the Hadamard rotation (as in QuaRot) that spreads outliers over a row,
// rounding to int8 or int4 with one scale per row, the loop over tiles, and the epilogue that turns
// int32 sums into floats. Weights are rotated and rounded once; activations, per token.
// Layout: Matrix and QuantizedHeader, in kernels.h. Tiles: in vnni_gemm.h and maddubs_gemm.h.
#pragma once

#include "kernels/gemm/prefetch.h"
#include "kernels/vector_math.h"

namespace warmline {
namespace {

// Of each 16 inputs, vpmaddubsw sums those at 0, 1, 4, 5, 8, 9, 12, 13 in one int16 lane and the
// rest in another. A row's scale keeps the Euclidean norm of each such set of 8 within this bound,
// which rounding raises by 1.42 at most. By Cauchy-Schwarz a lane's dot product then fits in 16
// bits, where AVX2 sums twice as fast as in 32. Rotated rows are near normal, so the bound costs
// them almost no precision.
constexpr float kInt16LaneNorm = 179;

template <int Distance>
INLINE Floats butterfly(Floats v) {
  float signs[kLanes];
  UNROLL for (int lane = 0; lane < kLanes; lane++) signs[lane] = lane & Distance ? -1 : 1;
  return fma(v, load(signs), partner<Distance>(v));
}

// The butterflies between N vectors that lie `distance` floats apart, in one pass over them.
template <int N, class First>
INLINE void butterflies(float* x, int n, int distance, const First& first) {
  for (int start = 0; start < n; start += N * distance)
    for (int at = start; at < start + distance; at += kLanes) {
      Floats v[N];
      UNROLL for (int i = 0; i < N; i++) v[i] = first(load(x + at + i * distance));
      UNROLL for (int gap = 1; gap < N; gap *= 2) {
        UNROLL for (int i = 0; i < N; i++) {
          if (i & gap) continue;
          const Floats a = v[i], b = v[i + gap];
          v[i] = a + b, v[i + gap] = a - b;
        }
      }
      UNROLL for (int i = 0; i < N; i++) store(x + at + i * distance, v[i]);
    }
}

// A Walsh-Hadamard transform, not normalised, of each `width` of the n floats. `look` is shown
// each vector of the input, in order.
template <class Look>
INLINE void hadamard(float* x, int n, int width, const Look& look) {
  const auto within = [&](Floats v) {
    look(v);
    return butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(v))));
  };
  const auto as_it_is = [](Floats v) { return v; };
  constexpr int kMost = kTileColumns >= 4 ? 8 : 4;  // vectors that fit in registers
  int done = kLanes * (width >= kMost * kLanes ? kMost : width >= 4 * kLanes ? 4 : 1);
  if (done == kLanes)
    butterflies<1>(x, n, kLanes, within);
  else if (done == 4 * kLanes)
    butterflies<4>(x, n, kLanes, within);
  else
    butterflies<kMost>(x, n, kLanes, within);
  for (; 4 * done <= width; done *= 4) butterflies<4>(x, n, done, as_it_is);
  if (done < width) butterflies<2>(x, n, done, as_it_is);
}

inline void hadamard(float* x, int n, int width) {
  hadamard(x, n, width, [](Floats) {});
}

inline bool hadamard_rotate(const float* x, const float* factors, int n, float* y) {
  const int padded = padded_width(n);
  Floats energy = splat(0.f), inlier_energy = splat(0.f);
  for (int i = 0; i < n; i += kLanes) {
    const Floats v = load(x + i, n - i) * load(factors + i, n - i);
    energy = fma(v, v, energy);
    store(y + i, v);
  }
  for (int i = round_up(n, kLanes); i < padded; i += kLanes) store(y + i, splat(0.f));
  const float share = sum_of(energy) / 32;
  hadamard(y, padded, hadamard_width(padded), [&](Floats v) {
    inlier_energy = inlier_energy + if_less(v * v, splat(share), v * v, splat(0.f));
  });
  return sum_of(inlier_energy) < 2 * share;
}

// Adds lanes that are Distance apart, in two vectors at once: where a lane's index has that bit
// clear it gets a's sum, and elsewhere b's.
template <int Distance>
INLINE Floats add_partners(Floats a, Floats b) {
  float bits[kLanes];
  UNROLL for (int lane = 0; lane < kLanes; lane++) bits[lane] = lane & Distance;
  return if_less(load(bits), splat(.5f), a, b) +
         partner<Distance>(if_less(load(bits), splat(.5f), b, a));
}

inline float round_to_int8(float* x, int padded, bool keeps_error, int8_t* y) {
  Floats largest = splat(0.f), max_lane_energy = splat(0.f), faults = splat(0.f);
  for (int i = 0; i < padded; i += 4 * kLanes) {
    Floats s[4];
    UNROLL for (int j = 0; j < 4; j++) s[j] = load(x + i + j * kLanes) * load(x + i + j * kLanes);
    const Floats lanes = add_partners<4>(add_partners<8>(s[0], s[1]), add_partners<8>(s[2], s[3]));
    largest = max(largest, max(max(s[0], s[1]), max(s[2], s[3])));
    max_lane_energy = max(max_lane_energy, lanes + partner<1>(lanes));
    faults = track_faults(faults, lanes);
  }
  const float scale = std::max({std::sqrt(max_of(largest)) / 127,
                                std::sqrt(max_of(max_lane_energy)) / kInt16LaneNorm, 1e-18f});
  for (int i = 0; i < padded; i += kLanes) {
    const Floats v = load(x + i);
    const Ints integers = round_to_ints(v * splat(1 / scale));
    store(y + i, integers);
    if (keeps_error) store(x + i, fma(to_floats(integers), splat(-scale), v));
  }
  return scale + sum_of(faults);
}

inline float round_to_int4(const float* x, int padded, int8_t* y) {
  constexpr float kDeviation = 23;  // of the distribution that the levels are for
  Floats energy = splat(0.f), agreement = splat(0.f);
  for (int i = 0; i < padded; i += kLanes) energy = fma(load(x + i), load(x + i), energy);
  const float step = std::max(std::sqrt(sum_of(energy) / padded) / kDeviation, 1e-18f);
  for (int i = 0; i < padded; i += kLanes) {
    Floats index = splat(0.f), level = splat(float(kLevels[0]));
    UNROLL for (int next = 1; next < 16; next++) {
      const Floats bound = splat(step * (kLevels[next - 1] + kLevels[next]) / 2);
      index = if_less(load(x + i), bound, index, splat(float(next)));
      level = if_less(load(x + i), bound, level, splat(float(kLevels[next])));
    }
    store(y + i, round_to_ints(index));
    agreement = fma(level, load(x + i), agreement);
  }
  // The scale of least error would shrink every output by 1%, which adds up over the layers.
  return sum_of(agreement) > 0 ? sum_of(energy) / sum_of(agreement) : 0;
}

// The layout for instructions that take four signed bytes as they are, and weights plus Offset.
template <int Offset>
void arrange_in_order(const int8_t* x, int padded, float scale, uint8_t* row) {
  uint32_t sum = 0;  // on a wide row the correction wraps, as the GEMM's sums do, and cancels
  for (int i = 0; i < padded; i++) sum += x[i];
  const QuantizedHeader header{scale, int32_t(Offset * sum), 0, false};
  std::memcpy(row, &header, sizeof header);
  std::memcpy(row + kHeaderBytes, x, padded);
}

// A quad is four inputs of each of a panel's outputs.
template <Format F>
constexpr int kQuadBytes = F == Format::int4 ? 32 : 64;

template <Format F>
INLINE Ints load_quad(const uint8_t* panel, unsigned quad) {
  if constexpr (F == Format::int4) return level_bytes(load_ints(panel + quad / 2 * 64), quad % 2);
  return load_ints(panel + quad * 64);
}

inline void unpack(const Matrix& matrix, uint8_t* y) {
  const size_t bytes = ceil_div(matrix.outputs, kPanel) * matrix.panel_bytes();
  for (size_t at = 0; at < bytes; at += 64) {
    __builtin_prefetch(matrix.panels + at + 2048, 0, 2);
    store(y + 2 * at, load_quad<Format::int4>(matrix.panels + at, 0));
    store(y + 2 * at + 64, load_quad<Format::int4>(matrix.panels + at, 1));
  }
}

// With so few accumulators in a tile, each dot product waits for the one before. Even and odd quads
// then take turns with a second tile of them, which is added at the end.
constexpr int kMostSumsThatStall = 2;

template <int Rows, int Panels>
INLINE void add_tile(Ints (&sums)[Rows][Panels], const Ints (&more)[Rows][Panels]) {
  UNROLL for (int r = 0; r < Rows; r++) {
    UNROLL for (int c = 0; c < Panels; c++) sums[r][c] = sums[r][c] + more[r][c];
  }
}

// Calls f(format, rows, panels, row, panel), with the first three as compile-time constants.
template <int MostRows, int MostPanels, class F>
INLINE void for_quantized_tiles(const Gemm& p, F&& f) {
  const auto all = [&](auto format) {
    int panel = 0;
    const auto while_they_fit = [&](auto panels) {
      for (; panel + panels <= p.panels(); panel += panels)
        for_tiles<MostRows>(p.rows,
                            [&](int row, auto rows) { f(format, rows, panels, row, panel); });
    };
    while_they_fit(std::integral_constant<int, MostPanels>{});
    if constexpr (MostPanels > 2) while_they_fit(std::integral_constant<int, 2>{});
    if constexpr (MostPanels > 1) while_they_fit(std::integral_constant<int, 1>{});
  };
  if (p.matrix.format == Format::int4) return all(std::integral_constant<Format, Format::int4>{});
  all(std::integral_constant<Format, Format::int8>{});
}

INLINE void store_outputs(const Gemm& p, int row, int panel, Floats v) {
  const int first = panel * kPanel, n = p.matrix.outputs - first;
  if (p.matrix.bias) v = v + load(p.matrix.bias + first, n);
  store(p.y + row * p.y_stride + first, v, n);
}

INLINE Floats scaled(const QuantizedHeader& header, Ints sums, Floats scales) {
  return to_floats(sums - splat(header.correction)) * splat(header.scale) * scales;
}

__attribute__((noinline)) inline void store_sums_slow_path(const Gemm& p, int row, int panel,
                                                           int rows, int panels, const Ints* sums) {
  for (int r = row; r < row + rows; r++)
    for (int c = panel, first = c * kPanel; c < panel + panels; c++, first += kPanel) {
      Floats v = scaled(read<QuantizedHeader>(p.x + r * p.x_stride), *sums++,
                        load(p.matrix.scales + first));
      if (p.adds_to_y) v = v + load(p.y + r * p.y_stride + first, p.matrix.outputs - first);
      store_outputs(p, r, c, v);
    }
}

template <int Rows, int Panels>
INLINE void store_sums(const Gemm& p, int row, int panel, const Ints (&sums)[Rows][Panels]) {
  if (p.adds_to_y || (panel + Panels) * kPanel > p.matrix.outputs) {
    Ints copies[Rows * Panels];  // so that `sums` can stay in registers
    UNROLL for (int i = 0; i < Rows * Panels; i++) copies[i] = sums[i / Panels][i % Panels];
    return store_sums_slow_path(p, row, panel, Rows, Panels, copies);
  }
  const Gemm own = p;                   // which no store can alias
  static constexpr auto kNoBias = [] {  // adding -0 changes no bits
    std::array<float, Panels * kPanel> zeros;
    zeros.fill(-0.f);
    return zeros;
  }();
  const float* bias = own.matrix.bias ? own.matrix.bias + panel * kPanel : kNoBias.data();
  UNROLL for (int r = 0; r < Rows; r++) {
    const auto header = read<QuantizedHeader>(own.x + (row + r) * own.x_stride);
    UNROLL for (int c = 0; c < Panels; c++) {
      const int first = (panel + c) * kPanel;
      store(own.y + (row + r) * own.y_stride + first,
            scaled(header, sums[r][c], load(own.matrix.scales + first)) + load(bias + c * kPanel));
    }
  }
}

inline Kernels with_gemm(Kernels kernels, const char* name, decltype(Kernels::arrange) arrange,
                         decltype(Kernels::int8_gemm) gemm,
                         decltype(Kernels::block_gemm) block_gemm) {
  kernels.name = name, kernels.arrange = arrange, kernels.int8_gemm = gemm;
  kernels.block_gemm = block_gemm;
  return kernels;
}

}  // namespace
}  // namespace warmline
