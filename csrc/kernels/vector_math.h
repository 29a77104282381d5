// Masked loads and stores, horizontal reductions and exp2, over the including file's 16-lane
// vectors. Reductions are butterflies in one fixed order, so every instruction set rounds alike.
#pragma once

namespace warmline {
namespace {

constexpr float kLog2E = 1.44269504089f;

// The first n lanes, and zeros after them.
INLINE Floats load(const float* x, int n) { return n >= kLanes ? load(x) : load_first(x, n); }
INLINE void store(float* y, Floats v, int n) { n >= kLanes ? store(y, v) : store_first(y, v, n); }

INLINE Floats keep_first(Floats v, int n, float rest) {
  if (n >= kLanes) [[likely]]
    return v;
  static constexpr float lane[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return if_less(load(lane), splat(float(n)), v, splat(rest));
}

INLINE float sum_of(Floats v) {
  v = v + partner<8>(v);
  v = v + partner<4>(v);
  v = v + partner<2>(v);
  return first_lane(v + partner<1>(v));
}

INLINE float max_of(Floats v) {
  v = max(v, partner<8>(v));
  v = max(v, partner<4>(v));
  v = max(v, partner<2>(v));
  return first_lane(max(v, partner<1>(v)));
}

INLINE Floats abs(Floats v) { return max(v, splat(0.f) - v); }

// Stays zero while every v is finite, and is NaN afterwards. `max` alone would drop a NaN.
INLINE Floats track_faults(Floats faults, Floats v) { return fma(v, splat(0.f), faults); }

// 2^x for x up to 127, within 2e-7. Exactly 0 from -127 down.
INLINE Floats exp2(Floats x) {
  x = max(splat(-127.f), x);
  const Ints whole = round_to_ints(x);
  const Floats rest = x - to_floats(whole);
  Floats series = splat(1.5403530e-4f);  // the coefficients are ln(2)^k / k!
  UNROLL for (float c : {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, .24022651f, .69314718f, 1.f})
      series = fma(series, rest, splat(c));
  return series * power_of_two(whole);
}

}  // namespace
}  // namespace warmline
