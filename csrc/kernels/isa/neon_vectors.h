// 64-bit Arm. A vector is four registers.
#pragma once

#include <arm_neon.h>

#include "kernels/isa/prelude.h"

namespace warmline {
namespace {

constexpr int kTileRows = 5, kTileColumns = 1;

struct Floats {
  float32x4_t part[4];
};
struct Ints {
  int32x4_t part[4];
};

#define PARTWISE(Type, expression)                                    \
  {                                                                   \
    Type result;                                                      \
    UNROLL for (int i = 0; i < 4; i++) result.part[i] = (expression); \
    return result;                                                    \
  }

INLINE int32x4_t pair_products(int32x4_t a, int32x4_t b) {
  const int16x8_t x = vreinterpretq_s16_s32(a), y = vreinterpretq_s16_s32(b);
  return vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

INLINE int32x4_t level_bytes(int32x4_t v, bool high) {
  const uint8x16_t bytes = vreinterpretq_u8_s32(v);
  const uint8x16_t indices = high ? vshrq_n_u8(bytes, 4) : vandq_u8(bytes, vdupq_n_u8(15));
  return vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(kLevelBytes.data()), indices));
}

// clang-format off
INLINE uint16x4_t load_halves(const uint8_t* x) { return vreinterpret_u16_u8(vld1_u8(x)); }
INLINE int16x8_t narrow(Ints v, int i) { return vcombine_s16(vqmovn_s32(v.part[i]), vqmovn_s32(v.part[i + 1])); }

INLINE Floats splat(float v) PARTWISE(Floats, vdupq_n_f32(v))
INLINE Ints splat(int32_t v) PARTWISE(Ints, vdupq_n_s32(v))
INLINE Floats load(const float* x) PARTWISE(Floats, vld1q_f32(x + 4 * i))
INLINE Floats load_first(const float* x, int n) { float lanes[kLanes] = {}; std::copy_n(x, n, lanes); return load(lanes); }
INLINE Ints load_ints(const void* x) PARTWISE(Ints, vreinterpretq_s32_u8(vld1q_u8(static_cast<const uint8_t*>(x) + 16 * i)))
INLINE Floats load_bfloat16(const uint8_t* x) PARTWISE(Floats, vreinterpretq_f32_u32(vshll_n_u16(load_halves(x + 8 * i), 16)))
INLINE Floats load_float16(const uint8_t* x) PARTWISE(Floats, vcvt_f32_f16(vreinterpret_f16_u16(load_halves(x + 8 * i))))
INLINE void store(float* y, Floats v) { UNROLL for (int i = 0; i < 4; i++) vst1q_f32(y + 4 * i, v.part[i]); }
INLINE void store_first(float* y, Floats v, int n) { float lanes[kLanes]; store(lanes, v); std::copy_n(lanes, n, y); }
INLINE void store(int16_t* y, Ints v) { vst1q_s16(y, narrow(v, 0)), vst1q_s16(y + 8, narrow(v, 2)); }
INLINE void store(int8_t* y, Ints v) { vst1q_s8(y, vcombine_s8(vqmovn_s16(narrow(v, 0)), vqmovn_s16(narrow(v, 2)))); }
INLINE void store(uint8_t* y, Ints v) { std::memcpy(y, &v, sizeof v); }
INLINE float first_lane(Floats v) { return vgetq_lane_f32(v.part[0], 0); }

INLINE Floats operator+(Floats a, Floats b) PARTWISE(Floats, vaddq_f32(a.part[i], b.part[i]))
INLINE Floats operator-(Floats a, Floats b) PARTWISE(Floats, vsubq_f32(a.part[i], b.part[i]))
INLINE Floats operator*(Floats a, Floats b) PARTWISE(Floats, vmulq_f32(a.part[i], b.part[i]))
INLINE Floats operator/(Floats a, Floats b) PARTWISE(Floats, vdivq_f32(a.part[i], b.part[i]))
INLINE Floats fma(Floats a, Floats b, Floats c) PARTWISE(Floats, vfmaq_f32(c.part[i], a.part[i], b.part[i]))
INLINE Floats if_less(Floats a, Floats b, Floats yes, Floats no) PARTWISE(Floats, vbslq_f32(vcltq_f32(a.part[i], b.part[i]), yes.part[i], no.part[i]))
// Arm's own differ from the other sets' on NaN and on zeros.
INLINE Floats max(Floats a, Floats b) { return if_less(b, a, a, b); }
INLINE Floats min(Floats a, Floats b) { return if_less(a, b, a, b); }
template <int Distance> INLINE Floats partner(Floats v) PARTWISE(Floats, Distance == 1 ? vrev64q_f32(v.part[i]) : Distance == 2 ? vextq_f32(v.part[i], v.part[i], 2) : v.part[i ^ Distance / 4])

INLINE Ints operator+(Ints a, Ints b) PARTWISE(Ints, vaddq_s32(a.part[i], b.part[i]))
INLINE Ints operator-(Ints a, Ints b) PARTWISE(Ints, vsubq_s32(a.part[i], b.part[i]))
INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) PARTWISE(Ints, vaddq_s32(sum.part[i], pair_products(a.part[i], b.part[i])))
INLINE Ints operator&(Ints a, Ints b) PARTWISE(Ints, a.part[i] & b.part[i])
INLINE Ints operator|(Ints a, Ints b) PARTWISE(Ints, a.part[i] | b.part[i])
INLINE Ints shift_left(Ints v, int n) PARTWISE(Ints, vreinterpretq_s32_u32(vreinterpretq_u32_s32(v.part[i]) << n))
INLINE Ints shift_right(Ints v, int n) PARTWISE(Ints, vreinterpretq_s32_u32(vreinterpretq_u32_s32(v.part[i]) >> n))
INLINE Ints shift_right_signed(Ints v, int n) PARTWISE(Ints, v.part[i] >> n)
INLINE Floats as_floats(Ints v) PARTWISE(Floats, vreinterpretq_f32_s32(v.part[i]))
INLINE Ints lookup_bytes(const uint8_t* table, Ints indices) PARTWISE(Ints, vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_s32(indices.part[i]))))
INLINE Ints round_to_ints(Floats v) PARTWISE(Ints, vcvtnq_s32_f32(v.part[i]))
INLINE Floats to_floats(Ints v) PARTWISE(Floats, vcvtq_f32_s32(v.part[i]))
INLINE Floats power_of_two(Ints n) PARTWISE(Floats, vreinterpretq_f32_s32(vshlq_n_s32(vaddq_s32(n.part[i], vdupq_n_s32(127)), 23)))
INLINE Ints pair_up(Ints a, Ints b) PARTWISE(Ints, vsliq_n_s32(a.part[i], b.part[i], 16))
INLINE Ints widen_bytes(const int8_t* x) PARTWISE(Ints, vreinterpretq_s32_s16(vmovl_s8(vld1_s8(x + 8 * i))))
INLINE Ints add_products(Ints sum, Ints a, Ints b) PARTWISE(Ints, vmlaq_s32(sum.part[i], a.part[i], b.part[i]))
INLINE Ints level_bytes(Ints v, bool high) PARTWISE(Ints, level_bytes(v.part[i], high))
// clang-format on

}  // namespace
}  // namespace warmline
