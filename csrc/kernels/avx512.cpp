// AVX-512 with VNNI. A vector is one register.
#include <immintrin.h>

#include "prelude.h"

namespace warmline {
namespace {

constexpr int kTileRows = 6, kTileColumns = 4;

struct Floats {
  __m512 all;
};
struct Ints {
  __m512i all;
};

// clang-format off
INLINE __m256i load256(const void* x) { return _mm256_loadu_si256(static_cast<const __m256i*>(x)); }

INLINE Floats splat(float v) { return {_mm512_set1_ps(v)}; }
INLINE Ints splat(int32_t v) { return {_mm512_set1_epi32(v)}; }
INLINE Floats load(const float* x) { return {_mm512_loadu_ps(x)}; }
INLINE Floats load_first(const float* x, int n) { return {_mm512_maskz_loadu_ps((1u << n) - 1, x)}; }
INLINE Ints load_ints(const void* x) { return {_mm512_loadu_si512(x)}; }
INLINE Floats load_bfloat16(const uint8_t* x) { return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load256(x)), 16))}; }
INLINE Floats load_float16(const uint8_t* x) { return {_mm512_cvtph_ps(load256(x))}; }
INLINE void store(float* y, Floats v) { _mm512_storeu_ps(y, v.all); }
INLINE void store_first(float* y, Floats v, int n) { _mm512_mask_storeu_ps(y, (1u << n) - 1, v.all); }
INLINE void store(int16_t* y, Ints v) { _mm256_storeu_si256(reinterpret_cast<__m256i*>(y), _mm512_cvtsepi32_epi16(v.all)); }
INLINE void store(int8_t* y, Ints v) { _mm_storeu_si128(reinterpret_cast<__m128i*>(y), _mm512_cvtsepi32_epi8(v.all)); }
INLINE float first_lane(Floats v) { return _mm512_cvtss_f32(v.all); }

INLINE Floats operator+(Floats a, Floats b) { return {a.all + b.all}; }
INLINE Floats operator-(Floats a, Floats b) { return {a.all - b.all}; }
INLINE Floats operator*(Floats a, Floats b) { return {a.all * b.all}; }
INLINE Floats operator/(Floats a, Floats b) { return {a.all / b.all}; }
INLINE Floats fma(Floats a, Floats b, Floats c) { return {_mm512_fmadd_ps(a.all, b.all, c.all)}; }
INLINE Floats max(Floats a, Floats b) { return {_mm512_max_ps(a.all, b.all)}; }
INLINE Floats min(Floats a, Floats b) { return {_mm512_min_ps(a.all, b.all)}; }
INLINE Floats if_less(Floats a, Floats b, Floats yes, Floats no) { return {_mm512_mask_blend_ps(_mm512_cmp_ps_mask(a.all, b.all, _CMP_LT_OQ), no.all, yes.all)}; }
template <int Distance> INLINE Floats partner(Floats v) {
  if constexpr (Distance == 1) return {_mm512_permute_ps(v.all, 0xB1)};
  if constexpr (Distance == 2) return {_mm512_permute_ps(v.all, 0x4E)};
  if constexpr (Distance == 4) return {_mm512_shuffle_f32x4(v.all, v.all, 0xB1)};
  return {_mm512_shuffle_f32x4(v.all, v.all, 0x4E)};
}

INLINE Ints operator-(Ints a, Ints b) { return {_mm512_sub_epi32(a.all, b.all)}; }
INLINE Ints round_to_ints(Floats v) { return {_mm512_cvtps_epi32(v.all)}; }
INLINE Floats to_floats(Ints v) { return {_mm512_cvtepi32_ps(v.all)}; }
INLINE Floats power_of_two(Ints n) { return {_mm512_castsi512_ps(_mm512_slli_epi32((n - splat(-127)).all, 23))}; }
// clang-format on

// These two are assembly because GCC copies the accumulator around each of their intrinsics.
INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum.all) : "v"(a.all), "v"(b.all));
  return sum;
}

INLINE Ints add_quad_products(Ints sum, Ints unsigned_bytes, Ints signed_bytes) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum.all) : "v"(unsigned_bytes.all), "v"(signed_bytes.all));
  return sum;
}

}  // namespace
}  // namespace warmline

#include "shared.h"

namespace warmline {
namespace {

template <int Rows, int Panels>
void int8_tile(const Product& p, int row, int panel) {
  const size_t panel_bytes = p.matrix.panel_bytes(), x_stride = p.x_stride;
  const uint8_t* w = p.matrix.panels + panel * panel_bytes;
  const uint8_t* x = p.x + row * x_stride + kHeaderBytes;
  // The tiles share the fetching of the next panels, so that memory is busy all the time.
  const uint8_t* ahead = w + Panels * panel_bytes + row * panel_bytes / p.rows;
  const size_t pace = ceil_div(64 * Rows, p.rows);

  Ints sums[Rows][Panels] = {};
  for (const uint8_t* end = w + panel_bytes; w < end; w += 64, x += 4, ahead += pace) {
    Ints weights[Panels];
    UNROLL for (int c = 0; c < Panels; c++) {
      weights[c] = load_ints(w + c * panel_bytes);
      __builtin_prefetch(ahead + c * panel_bytes, 0, 2);
    }
    UNROLL for (int r = 0; r < Rows; r++) {
      const Ints quad = splat(read<int32_t>(x + r * x_stride));
      UNROLL for (int c = 0; c < Panels; c++) sums[r][c] =
          add_quad_products(sums[r][c], weights[c], quad);
    }
  }
  UNROLL for (int r = 0; r < Rows; r++) {
    UNROLL for (int c = 0; c < Panels; c++) store_int8_sums(p, row + r, panel + c, sums[r][c]);
  }
}

void int8_linear(const Product& p) {
  for (int panel = p.first_panel; panel < p.end_panel; panel += kTileColumns)
    with_constant<kTileColumns>(p.end_panel - panel, [&](auto panels) {
      for_tiles<kTileRows>(p.rows, [&](int row, auto rows) {
        int8_tile<rows, decltype(panels)::value>(p, row, panel);
      });
    });
}

}  // namespace

const Kernels kAvx512Kernels =
    kernels_with("avx512_vnni", kTileColumns, arrange_in_order, int8_linear);

}  // namespace warmline
