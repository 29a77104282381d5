// Dequantisation of block-quantised weights: from a superblock's bits to byte codes and
// scales. Layout: see block_format.h. Tile: one vector, which is 4 inputs of 16 outputs.
#pragma once

#include "kernels/vector_math.h"

namespace warmline {
namespace {

// Codes as bit planes. Of 32 inputs, a plane of b bits takes b lines, and the codes of quad q (four
// consecutive inputs) are in line q % b, from bit q / b * b of each byte. Widths of 3, 5 and 6 are
// a plane of low bits and then one of high bits.
template <int Bits>
struct Planes {
  static constexpr int kLines = Bits, kLow = std::bit_floor(unsigned(Bits));

  template <int Width, int To>
  static INLINE Ints plane(const uint8_t* lines, int quad) {
    const Ints line = load_ints(lines + quad % Width * 64);
    if (Width == 8) return line;
    const int from = quad / Width * Width;
    const Ints moved = from > To ? shift_right(line, from - To) : shift_left(line, To - from);
    return moved & splat(int32_t(0x01010101u * ((1 << Width) - 1) << To));
  }
  static INLINE Ints load(const uint8_t* lines, int quad, const uint8_t*) {
    if constexpr (Bits == kLow)
      return plane<kLow, 0>(lines, quad);
    else
      return plane<kLow, 0>(lines, quad) | plane<Bits - kLow, kLow>(lines + kLow * 64, quad);
  }
};

// 4-bit indices of a code table, as in IQ4_NL and MXFP4.
struct TableIndices {
  static constexpr int kLines = 4;
  static INLINE Ints load(const uint8_t* lines, int quad, const uint8_t* table) {
    return lookup_bytes(table, Planes<4>::load(lines, quad, nullptr));
  }
};

template <class Codes>
void unpack_codes(const BlockFormat& f, const uint8_t* lines, int n, UnpackedBlock& out) {
  const auto table = f.table;  // which no store can alias
  for (int first = 0; first < n / 4; first += 8, lines += Codes::kLines * 64) {
    UNROLL for (int quad = 0; quad < 8; quad++)
        store(out.codes[first + quad][0], Codes::load(lines, quad, table.data()));
  }
}

// Field `index` of each output's stream of bits.
INLINE Ints bit_field(const uint8_t* words, int index, int width) {
  const int word = index * width / 32, shift = index * width % 32;
  Ints v = shift_right(load_ints(words + word * 64), shift);
  if (shift + width > 32) v = v | shift_left(load_ints(words + word * 64 + 64), 32 - shift);
  return v & splat((1 << width) - 1);
}

// The E4M3 number in each lane's top byte, times 2^-120: its bits, moved into a float32's places.
INLINE Floats small_fp8(Ints v) {
  return as_floats(shift_right_signed(v, 4) & splat(int32_t(0x87F00000)));
}

INLINE void store_pairs(int16_t (&y)[kPanel][2], Ints low, Ints high) {
  store(reinterpret_cast<uint8_t*>(y), pair_up(low, high));
}

template <int Width, int Groups>
void unpack_two_levels(const BlockFormat& f, const uint8_t* block, UnpackedBlock& out) {
  const bool has_offsets = f.offsets != Offsets::none;
  const uint8_t* fields = block + (has_offsets ? 64 : 32);
  store(out.scales[0], load_float16(block));
  const Ints zero = splat(f.subscale_zero);
  UNROLL for (int g = 0; g < Groups; g++) {
    const Ints subscale = bit_field(fields, g, Width) - zero;
    store_pairs(out.subscales[g], subscale, subscale);
  }
  if (!has_offsets) return;
  store(out.offsets[0], splat(0.f) - load_float16(block + 32));
  UNROLL for (int g = 0; g < Groups; g += 2)
      store_pairs(out.suboffsets[g / 2], bit_field(fields, Groups + g, Width),
                  bit_field(fields, Groups + g + 1, Width));
}

template <ScaleType Type>
void unpack_one_level(const BlockFormat& f, const uint8_t* block, int n, UnpackedBlock& out) {
  const int steps = f.group == 16 ? n / 16 : n / 32;
  const int shift = std::countr_zero(unsigned(f.group)) - (f.group == 16 ? 4 : 5);
  for (int step = 0; step < steps; step++) {
    const int g = step >> shift;
    Floats scale;
    if (Type == ScaleType::float16) scale = load_float16(block + 32 * g);
    if (Type == ScaleType::bfloat16) scale = load_bfloat16(block + 32 * g);
    if (Type == ScaleType::float32) scale = load(reinterpret_cast<const float*>(block) + 16 * g);
    // FP4's code table is doubled to make it integers, so these two are halved.
    if (Type == ScaleType::e8m0)
      scale = max(as_floats(shift_left(bit_field(block, g, 8), 23)), splat(0x1p-127f)) * splat(.5f);
    if (Type == ScaleType::e4m3)
      scale = small_fp8(shift_left(bit_field(block, g, 8), 24)) * splat(0x1p119f);
    store(out.scales[step], scale);
  }
  if (f.offsets == Offsets::none) return;
  const uint8_t* offsets = block + f.offsets_at(n);
  for (int step = 0; step < steps; step++) {
    const Floats offset = load_float16(offsets + 32 * (step >> shift));
    store(out.offsets[step],
          f.offsets == Offsets::minimums ? offset : (splat(0.f) - offset) * load(out.scales[step]));
  }
}

// The scales and offsets of a superblock of n inputs.
inline void unpack_scales(const BlockFormat& f, const uint8_t* block, int n, UnpackedBlock& out) {
  if (f.subscale_bits == 4) return unpack_two_levels<4, 16>(f, block, out);
  if (f.subscale_bits == 8) return unpack_two_levels<8, 16>(f, block, out);
  if (f.subscale_bits == 6 && f.group == 16) return unpack_two_levels<6, 16>(f, block, out);
  if (f.subscale_bits == 6) return unpack_two_levels<6, 8>(f, block, out);
  with_constant<5>(int(f.scale_type) + 1,
                   [&](auto type) { unpack_one_level<ScaleType(type - 1)>(f, block, n, out); });
}

inline void unpack_block(const BlockFormat& f, const uint8_t* block, int n, UnpackedBlock& out) {
  if (f.expand) {
    uint16_t halves[kPanel];
    f.expand(f, block, out, halves);
    const Floats scale = load_float16(reinterpret_cast<const uint8_t*>(halves));
    store(out.scales[0], scale * splat(f.codebook_unit));
    return;
  }
  unpack_scales(f, block, n, out);
  const uint8_t* lines = block + f.codes_at(n);
  if (f.table_bits) return unpack_codes<TableIndices>(f, lines, n, out);
  if (f.bits == 8) return unpack_codes<Planes<8>>(f, lines, n, out);
  with_constant<5>(f.bits - 1,
                   [&](auto less) { unpack_codes<Planes<less + 1>>(f, lines, n, out); });
}

}  // namespace
}  // namespace warmline
