// AVX2 with FMA and F16C. A vector is two registers.
#pragma once

#include <immintrin.h>

#include "kernels/isa/prelude.h"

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

INLINE Ints operator+(Ints a, Ints b) { return {_mm256_add_epi32(a.low, b.low), _mm256_add_epi32(a.high, b.high)}; }
INLINE Ints operator-(Ints a, Ints b) { return {_mm256_sub_epi32(a.low, b.low), _mm256_sub_epi32(a.high, b.high)}; }
INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
  return {pinned(_mm256_add_epi32(sum.low, _mm256_madd_epi16(a.low, b.low))),
          pinned(_mm256_add_epi32(sum.high, _mm256_madd_epi16(a.high, b.high)))};
}
INLINE Ints operator&(Ints a, Ints b) { return {a.low & b.low, a.high & b.high}; }
INLINE Ints operator|(Ints a, Ints b) { return {a.low | b.low, a.high | b.high}; }
INLINE Ints shift_left(Ints v, int n) { return {_mm256_slli_epi32(v.low, n), _mm256_slli_epi32(v.high, n)}; }
INLINE Ints shift_right(Ints v, int n) { return {_mm256_srli_epi32(v.low, n), _mm256_srli_epi32(v.high, n)}; }
INLINE Ints shift_right_signed(Ints v, int n) { return {_mm256_srai_epi32(v.low, n), _mm256_srai_epi32(v.high, n)}; }
INLINE Floats as_floats(Ints v) { return {_mm256_castsi256_ps(v.low), _mm256_castsi256_ps(v.high)}; }
INLINE Ints lookup_bytes(const uint8_t* table, Ints indices) {
  const __m256i bytes = _mm256_broadcastsi128_si256(load128(table));
  return {_mm256_shuffle_epi8(bytes, indices.low), _mm256_shuffle_epi8(bytes, indices.high)};
}
INLINE Ints round_to_ints(Floats v) { return {_mm256_cvtps_epi32(v.low), _mm256_cvtps_epi32(v.high)}; }
INLINE Floats to_floats(Ints v) { return {_mm256_cvtepi32_ps(v.low), _mm256_cvtepi32_ps(v.high)}; }
INLINE Floats power_of_two(Ints n) {
  const Ints biased = n - splat(-127);
  return {_mm256_castsi256_ps(_mm256_slli_epi32(biased.low, 23)), _mm256_castsi256_ps(_mm256_slli_epi32(biased.high, 23))};
}
INLINE __m256i pair_up(__m256i a, __m256i b) { return _mm256_blend_epi16(a, _mm256_slli_epi32(b, 16), 0xAA); }
INLINE Ints pair_up(Ints a, Ints b) { return {pair_up(a.low, b.low), pair_up(a.high, b.high)}; }
INLINE Ints widen_bytes(const int8_t* x) { return {_mm256_cvtepi8_epi16(load128(x)), _mm256_cvtepi8_epi16(load128(x + 16))}; }
INLINE __m256i level_bytes(__m256i v, bool high) {
  const __m256i indices = (high ? _mm256_srli_epi16(v, 4) : v) & _mm256_set1_epi8(15);
  return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load128(kLevelBytes.data())), indices);
}
INLINE Ints level_bytes(Ints v, bool high) { return {level_bytes(v.low, high), level_bytes(v.high, high)}; }
INLINE void store(uint8_t* y, Ints v) { _mm256_storeu_si256(reinterpret_cast<__m256i*>(y), v.low), _mm256_storeu_si256(reinterpret_cast<__m256i*>(y) + 1, v.high); }

INLINE Ints add_products(Ints sum, Ints a, Ints b) { return {_mm256_add_epi32(sum.low, _mm256_mullo_epi32(a.low, b.low)), _mm256_add_epi32(sum.high, _mm256_mullo_epi32(a.high, b.high))}; }
INLINE Ints multiply_halves(Ints v, int16_t n) { return {_mm256_mullo_epi16(v.low, _mm256_set1_epi16(n)), _mm256_mullo_epi16(v.high, _mm256_set1_epi16(n))}; }
INLINE Ints byte_products(Ints a, Ints b) { return {_mm256_maddubs_epi16(a.low, b.low), _mm256_maddubs_epi16(a.high, b.high)}; }
INLINE Ints add_halves(Ints a, Ints b) { return {pinned(_mm256_add_epi16(a.low, b.low)), pinned(_mm256_add_epi16(a.high, b.high))}; }
// clang-format on

}  // namespace
}  // namespace warmline
