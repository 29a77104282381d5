// The reference kernels, in plain C++. They define every vector operation, and the bits that the
// other instruction sets must give.
#define UNROLL  // no tile stays in registers here, and unrolling one is slow to compile
#include "kernels/isa/prelude.h"

namespace warmline {
namespace {

// The tile of vectors that the float GEMM and attention keep in registers.
constexpr int kTileRows = 2, kTileColumns = 1;

struct Floats {
  float lane[kLanes];
};
struct Ints {
  int32_t lane[kLanes];
};

#define LANEWISE(Type, expression)                                  \
  {                                                                 \
    Type result;                                                    \
    for (int i = 0; i < kLanes; i++) result.lane[i] = (expression); \
    return result;                                                  \
  }

inline float float16_to_float(uint16_t bits) {
  const uint32_t exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float magnitude =
      exponent == 0
          ? fraction * 0x1p-24f
          : std::bit_cast<float>((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
  return bits >> 15 ? -magnitude : magnitude;
}

// The two signed halves of a, times those of b, wrapping as the hardware does.
inline uint32_t pair_product(int32_t a, int32_t b) {
  return uint32_t(int16_t(a) * int16_t(b)) + uint32_t((a >> 16) * (b >> 16));
}

// To nearest, ties to even: floats this large have no fraction.
inline int32_t round_to_int(float v) {
  return std::fabs(v) < 0x1p22f ? int32_t((v + 0x1.8p23f) - 0x1.8p23f) : INT32_MIN;
}

// clang-format off
inline Floats splat(float v) LANEWISE(Floats, v)
inline Ints splat(int32_t v) LANEWISE(Ints, v)
inline Floats load(const float* x) { return read<Floats>(x); }
inline Floats load_first(const float* x, int n) LANEWISE(Floats, i < n ? x[i] : 0)
inline Ints load_ints(const void* x) { return read<Ints>(x); }
inline Floats load_bfloat16(const uint8_t* x) LANEWISE(Floats, std::bit_cast<float>(uint32_t(read<uint16_t>(x + 2 * i)) << 16))
inline Floats load_float16(const uint8_t* x) LANEWISE(Floats, float16_to_float(read<uint16_t>(x + 2 * i)))
inline void store(float* y, Floats v) { std::memcpy(y, &v, sizeof v); }
inline void store_first(float* y, Floats v, int n) { std::copy_n(v.lane, n, y); }
inline void store(int16_t* y, Ints v) { for (int i = 0; i < kLanes; i++) y[i] = std::clamp(v.lane[i], -32768, 32767); }
inline void store(int8_t* y, Ints v) { for (int i = 0; i < kLanes; i++) y[i] = std::clamp(v.lane[i], -128, 127); }
inline float first_lane(Floats v) { return v.lane[0]; }

inline Floats operator+(Floats a, Floats b) LANEWISE(Floats, a.lane[i] + b.lane[i])
inline Floats operator-(Floats a, Floats b) LANEWISE(Floats, a.lane[i] - b.lane[i])
inline Floats operator*(Floats a, Floats b) LANEWISE(Floats, a.lane[i] * b.lane[i])
inline Floats operator/(Floats a, Floats b) LANEWISE(Floats, a.lane[i] / b.lane[i])
inline Floats fma(Floats a, Floats b, Floats c) LANEWISE(Floats, std::fma(a.lane[i], b.lane[i], c.lane[i]))
// Both give b where either is NaN.
inline Floats max(Floats a, Floats b) LANEWISE(Floats, a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i])
inline Floats min(Floats a, Floats b) LANEWISE(Floats, a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i])
inline Floats if_less(Floats a, Floats b, Floats yes, Floats no) LANEWISE(Floats, a.lane[i] < b.lane[i] ? yes.lane[i] : no.lane[i])
template <int Distance> inline Floats partner(Floats v) LANEWISE(Floats, v.lane[i ^ Distance])

inline Ints operator+(Ints a, Ints b) LANEWISE(Ints, uint32_t(a.lane[i]) + uint32_t(b.lane[i]))
inline Ints operator-(Ints a, Ints b) LANEWISE(Ints, uint32_t(a.lane[i]) - uint32_t(b.lane[i]))
inline Ints add_pair_products(Ints sum, Ints a, Ints b) LANEWISE(Ints, sum.lane[i] + pair_product(a.lane[i], b.lane[i]))
inline Ints operator&(Ints a, Ints b) LANEWISE(Ints, a.lane[i] & b.lane[i])
inline Ints operator|(Ints a, Ints b) LANEWISE(Ints, a.lane[i] | b.lane[i])
inline Ints shift_left(Ints v, int n) LANEWISE(Ints, uint32_t(v.lane[i]) << n)
inline Ints shift_right(Ints v, int n) LANEWISE(Ints, uint32_t(v.lane[i]) >> n)
inline Ints shift_right_signed(Ints v, int n) LANEWISE(Ints, v.lane[i] >> n)
inline Floats as_floats(Ints v) { return std::bit_cast<Floats>(v); }
inline Ints round_to_ints(Floats v) LANEWISE(Ints, round_to_int(v.lane[i]))
inline Floats to_floats(Ints v) LANEWISE(Floats, float(v.lane[i]))
inline Floats power_of_two(Ints n) LANEWISE(Floats, std::bit_cast<float>((n.lane[i] + 127u) << 23))
inline Ints pair_up(Ints a, Ints b) LANEWISE(Ints, uint16_t(a.lane[i]) | uint32_t(b.lane[i]) << 16)
inline Ints add_products(Ints sum, Ints a, Ints b) LANEWISE(Ints, sum.lane[i] + uint32_t(a.lane[i]) * b.lane[i])
inline Ints widen_bytes(const int8_t* x) LANEWISE(Ints, uint16_t(x[2 * i]) | uint32_t(x[2 * i + 1]) << 16)
inline void store(uint8_t* y, Ints v) { std::memcpy(y, &v, sizeof v); }
// clang-format on

// Each byte, which is below 16, picks one of the table's.
inline Ints lookup_bytes(const uint8_t* table, Ints indices) {
  auto bytes = std::bit_cast<std::array<uint8_t, sizeof indices>>(indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return std::bit_cast<Ints>(bytes);
}

// Adds to each lane the products of its four unsigned weights and four signed inputs.
inline Ints dot4_accumulate(Ints sum, Ints weights, Ints inputs) {
  for (int shift = 0; shift < 32; shift += 8)
    for (int i = 0; i < kLanes; i++)
      sum.lane[i] += uint32_t(uint8_t(weights.lane[i] >> shift) * int8_t(inputs.lane[i] >> shift));
  return sum;
}

// Each byte's low or high half picks a level.
inline Ints level_bytes(Ints v, bool high) {
  auto bytes = std::bit_cast<std::array<uint8_t, sizeof v>>(v);
  for (uint8_t& byte : bytes) byte = kLevelBytes[high ? byte >> 4 : byte & 15];
  return std::bit_cast<Ints>(bytes);
}

}  // namespace
}  // namespace warmline

#include "kernels/isa/shared.h"

namespace warmline {
namespace {

void reference_gemm(const Gemm& p) {
  for_quantized_tiles<1, 1>(p, [&](auto format, auto, auto, int row, int panel) {
    const uint8_t* w = p.matrix.panels + panel * p.matrix.panel_bytes();
    const auto* x = reinterpret_cast<const int8_t*>(p.x + row * p.x_stride + kHeaderBytes);
    uint32_t sums[kPanel] = {};
    for (int i = 0; i < padded_width(p.matrix.inputs); i += 4) {
      uint8_t weights[4 * kPanel];
      store(weights, load_quad<format>(w, i / 4));
      for (int output = 0; output < kPanel; output++)
        for (int j = 0; j < 4; j++) sums[output] += weights[4 * output + j] * x[i + j];
    }
    store_sums<1, 1>(p, row, panel, {{load_ints(sums)}});
  });
}

}  // namespace

Kernels portable_kernels() {
  return kernels_with("portable", 2, arrange_in_order<128>, reference_gemm,
                      block_gemm<QuadDot<UnsignedQuads<dot4_accumulate>>, 0, 1, 1>);
}

}  // namespace warmline
