// AVX-512, with or without VNNI. A vector is one register.
#pragma once

#include <immintrin.h>

#include "kernels/isa/prelude.h"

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
INLINE __m128i load128(const void* x) { return _mm_loadu_si128(static_cast<const __m128i*>(x)); }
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

INLINE Ints operator+(Ints a, Ints b) { return {_mm512_add_epi32(a.all, b.all)}; }
INLINE Ints operator-(Ints a, Ints b) { return {_mm512_sub_epi32(a.all, b.all)}; }
INLINE Ints operator&(Ints a, Ints b) { return {a.all & b.all}; }
INLINE Ints operator|(Ints a, Ints b) { return {a.all | b.all}; }
INLINE Ints shift_left(Ints v, int n) { return {_mm512_slli_epi32(v.all, n)}; }
INLINE Ints shift_right(Ints v, int n) { return {_mm512_srli_epi32(v.all, n)}; }
INLINE Ints shift_right_signed(Ints v, int n) { return {_mm512_srai_epi32(v.all, n)}; }
INLINE Floats as_floats(Ints v) { return {_mm512_castsi512_ps(v.all)}; }
INLINE Ints lookup_bytes(const uint8_t* table, Ints indices) { return {_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load128(table)), indices.all)}; }
INLINE Ints round_to_ints(Floats v) { return {_mm512_cvtps_epi32(v.all)}; }
INLINE Floats to_floats(Ints v) { return {_mm512_cvtepi32_ps(v.all)}; }
INLINE Floats power_of_two(Ints n) { return {_mm512_castsi512_ps(_mm512_slli_epi32((n - splat(-127)).all, 23))}; }
INLINE Ints pair_up(Ints a, Ints b) { return {_mm512_mask_blend_epi16(0xAAAAAAAA, a.all, _mm512_slli_epi32(b.all, 16))}; }
INLINE Ints widen_bytes(const int8_t* x) { return {_mm512_cvtepi8_epi16(load256(x))}; }
INLINE Ints level_bytes(Ints v, bool high) {
  const __m512i indices = (high ? _mm512_srli_epi16(v.all, 4) : v.all) & _mm512_set1_epi8(15);
  return {_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load128(kLevelBytes.data())), indices)};
}
INLINE void store(uint8_t* y, Ints v) { _mm512_storeu_si512(y, v.all); }
INLINE Ints add_products(Ints sum, Ints a, Ints b) { return {_mm512_add_epi32(sum.all, _mm512_mullo_epi32(a.all, b.all))}; }
INLINE Ints multiply_halves(Ints v, int16_t n) { return {_mm512_mullo_epi16(v.all, _mm512_set1_epi16(n))}; }
INLINE Ints byte_products(Ints a, Ints b) { return {_mm512_maddubs_epi16(a.all, b.all)}; }
// clang-format on

// Sums are assembly, or GCC would regroup them and copy the accumulator around each.
INLINE Ints add_halves(Ints sum, Ints b) {
  asm("vpaddw %1, %0, %0" : "+v"(sum.all) : "v"(b.all));
  return sum;
}

INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
#ifdef __AVX512VNNI__
  asm("vpdpwssd %2, %1, %0" : "+v"(sum.all) : "v"(a.all), "v"(b.all));
#else
  asm("vpaddd %1, %0, %0" : "+v"(sum.all) : "v"(_mm512_madd_epi16(a.all, b.all)));
#endif
  return sum;
}

}  // namespace
}  // namespace warmline
