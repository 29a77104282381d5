#include "formats/readers.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/gemm/codebooks.h"

namespace warmline {
namespace {

template <class T>
T read(const uint8_t* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}
uint16_t half(const uint8_t* at) { return read<uint16_t>(at); }

// GGML's usual packing of `count` fields of Width bits: each Run bytes hold Run fields in their
// lowest bits, the next Run fields in the bits above, and so on. They go to bit To of `y`, where
// the lowest plane overwrites and the others add.
template <int Width, int Run, int To = 0>
void plane(const uint8_t* __restrict x, int count, uint8_t* __restrict y) {
  for (const uint8_t* end = y + count; y < end; x += Run) {
#pragma GCC unroll 8
    for (int shift = 0; shift < 8; shift += Width, y += Run)
      for (int i = 0; i < Run; i++)
        y[i] = (To ? y[i] : 0) | (x[i] >> shift & ((1 << Width) - 1)) << To;
  }
}

// The fifth bits of 32 codes, from a 32-bit mask.
void fifth_bits(const uint8_t* mask, uint8_t* codes) {
  for (int i = 0; i < 4; i++) {
    const uint64_t apart = mask[i] * uint64_t(0x0101010101010101) & 0x8040201008040201;
    const uint64_t fifths = (apart + 0x7F7F7F7F7F7F7F7F) >> 3 & 0x1010101010101010;
    const uint64_t eight = read<uint64_t>(codes + 8 * i) | fifths;
    std::memcpy(codes + 8 * i, &eight, 8);
  }
}

// Each function below reads one block `b`, which is the ith of its superblock.

// Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL.
template <int Bits, bool HasMinimum>
void nibbles(const uint8_t* b, int i, RowBlock& out) {
  out.scales[i] = half(b);
  if (HasMinimum) out.offsets[i] = half(b += 2);
  plane<4, 16>(b + (Bits == 5 ? 6 : 2), 32, out.codes + 32 * i);
  if (Bits == 5) fifth_bits(b + 2, out.codes + 32 * i);
}

void q8_0(const uint8_t* __restrict b, int i, RowBlock& out) {
  out.scales[i] = half(b);
  for (int j = 0; j < 32; j++) out.codes[32 * i + j] = b[2 + j] ^ 128;
}

void q2_k(const uint8_t* b, int, RowBlock& out) {
  plane<4, 16>(b, 32, out.subscales);
  plane<2, 32>(b + 16, 256, out.codes);
  out.scales[0] = half(b + 80), out.offsets[0] = half(b + 82);
}

void q3_k(const uint8_t* b, int, RowBlock& out) {
  plane<2, 32>(b + 32, 256, out.codes), plane<1, 32, 2>(b, 256, out.codes);
  plane<4, 8>(b + 96, 16, out.subscales), plane<2, 4, 4>(b + 104, 16, out.subscales);
  out.scales[0] = half(b + 108);
}

// Q4_K and Q5_K.
template <int Bits>
void k_with_minimums(const uint8_t* b, int, RowBlock& out) {
  out.scales[0] = half(b), out.offsets[0] = half(b + 2);
  for (int kind = 0; kind < 2; kind++) {  // four have bytes of their own, and four are split
    const uint32_t own = read<uint32_t>(b + 4 + 4 * kind), low = read<uint32_t>(b + 12) >> 4 * kind;
    const uint32_t eight[] = {own & 0x3F3F3F3F, (low & 0x0F0F0F0F) | (own >> 2 & 0x30303030)};
    std::memcpy(out.subscales + 8 * kind, eight, 8);
  }
  plane<4, 32>(b + (Bits == 5 ? 48 : 16), 256, out.codes);
  if (Bits == 5) plane<1, 32, 4>(b + 16, 256, out.codes);
}

void q6_k(const uint8_t* b, int, RowBlock& out) {
  plane<4, 64>(b, 256, out.codes), plane<2, 32, 4>(b + 128, 256, out.codes);
  for (int j = 0; j < 16; j++) out.subscales[j] = b[192 + j] ^ 128;
  out.scales[0] = half(b + 208);
}

void iq4_xs(const uint8_t* b, int, RowBlock& out) {
  out.scales[0] = half(b);
  plane<4, 1>(b + 4, 8, out.subscales), plane<2, 1, 4>(b + 2, 8, out.subscales);
  plane<4, 16>(b + 8, 256, out.codes);
}

void tq2_0(const uint8_t* b, int, RowBlock& out) {
  plane<2, 32>(b, 256, out.codes);
  out.scales[0] = half(b + 64);
}

void mxfp4(const uint8_t* b, int i, RowBlock& out) {
  out.scales[i] = b[0];
  plane<4, 16>(b + 1, 32, out.codes + 32 * i);
}

void nvfp4(const uint8_t* b, int i, RowBlock& out) {
  for (int j = 0; j < 4; j++) out.scales[4 * i + j] = b[j] == 127 ? 0 : b[j] & 127;
  plane<4, 8>(b + 4, 64, out.codes + 64 * i);
}

template <int Inputs, int Bytes, auto Block>
constexpr Reader ggml(std::string_view name, BlockFormat format, int table_bytes = 0) {
  format.stored_inputs = Inputs, format.stored_bytes = Bytes;
  const auto read = [](const BlockFormat&, const uint8_t* row, int first, int n, RowBlock& out) {
    for (int i = 0; i < n / Inputs; i++) Block(row + (first / Inputs + i) * Bytes, i, out);
  };
  return {name, format, read, table_bytes};
}

constexpr Reader kept(std::string_view name, int bytes, BlockFormat::Expand expand,
                      BlockFormat format, int codebook_bytes) {
  format.expand = expand, format.stored_inputs = kSuperblock, format.stored_bytes = bytes;
  return {name, format, nullptr, codebook_bytes};
}

constexpr Offsets kMinimums = Offsets::minimums;

// clang-format off
constexpr Reader kReaders[] = {
    ggml<32, 18, nibbles<4, false>>("q4_0", {.bits = 4, .group = 32, .zero = 8}),
    ggml<32, 20, nibbles<4, true>>("q4_1", {.bits = 4, .group = 32, .offsets = kMinimums}),
    ggml<32, 22, nibbles<5, false>>("q5_0", {.bits = 5, .group = 32, .zero = 16}),
    ggml<32, 24, nibbles<5, true>>("q5_1", {.bits = 5, .group = 32, .offsets = kMinimums}),
    ggml<32, 34, q8_0>("q8_0", {.bits = 8, .group = 32, .zero = 128}),
    ggml<256, 84, q2_k>("q2_k", {.bits = 2, .group = 16, .subscale_bits = 4, .offsets = kMinimums}),
    ggml<256, 110, q3_k>("q3_k", {.bits = 3, .group = 16, .zero = 4, .subscale_bits = 6, .subscale_zero = 32}),
    ggml<256, 144, k_with_minimums<4>>("q4_k", {.bits = 4, .group = 32, .subscale_bits = 6, .offsets = kMinimums}),
    ggml<256, 176, k_with_minimums<5>>("q5_k", {.bits = 5, .group = 32, .subscale_bits = 6, .offsets = kMinimums}),
    ggml<256, 210, q6_k>("q6_k", {.bits = 6, .group = 16, .zero = 32, .subscale_bits = 8, .subscale_zero = 128}),
    ggml<256, 66, tq2_0>("tq2_0", {.bits = 2, .group = 256, .zero = 1}),
    ggml<32, 18, nibbles<4, false>>("iq4_nl", {.bits = 4, .group = 32, .zero = 128}, 16),
    ggml<256, 136, iq4_xs>("iq4_xs", {.bits = 4, .group = 32, .zero = 128, .subscale_bits = 6, .subscale_zero = 32}, 16),
    ggml<32, 17, mxfp4>("mxfp4", {.bits = 4, .group = 32, .zero = 12, .scale_type = ScaleType::e8m0}, 16),
    ggml<64, 36, nvfp4>("nvfp4", {.bits = 4, .group = 16, .zero = 12, .scale_type = ScaleType::e4m3}, 16),
    kept("iq1_s", 50, codebooks::iq1_s, {.bits = 5, .group = 32, .zero = 9, .codebook_unit = .125}, 2048 * 8),
    kept("iq1_m", 56, codebooks::iq1_m, {.bits = 5, .group = 16, .zero = 9, .codebook_unit = .125}, 2048 * 8),
    kept("iq2_xxs", 66, codebooks::iq2_xxs, {.bits = 7, .group = 32, .zero = 64, .codebook_unit = .125}, 256 * 8),
    kept("iq2_xs", 74, codebooks::iq2_xs, {.bits = 7, .group = 16, .zero = 64, .codebook_unit = .125}, 512 * 8),
    kept("iq2_s", 82, codebooks::iq2_s, {.bits = 7, .group = 16, .zero = 64, .codebook_unit = .125}, 1024 * 8),
    kept("iq3_xxs", 98, codebooks::iq3_xxs, {.bits = 7, .group = 32, .zero = 64, .codebook_unit = .25}, 256 * 4),
    kept("iq3_s", 110, codebooks::iq3_s, {.bits = 5, .group = 32, .zero = 16}, 512 * 4),
    kept("tq1_0", 54, codebooks::tq1_0, {.bits = 2, .group = 32, .zero = 1}, 0),
};
// clang-format on

// The float16 with a float's value, which it must be able to hold.
uint16_t to_float16(float v) {
  const uint32_t sign = std::bit_cast<uint32_t>(v) >> 16 & 0x8000;
  return sign | std::min(std::bit_cast<uint32_t>(v * 0x1p-112f) << 1 >> 14, 0x7C00u);
}

}  // namespace

const Reader* find_ggml_reader(std::string_view name) {
  const Reader* found = std::ranges::find(kReaders, name, &Reader::name);
  return found == std::end(kReaders) ? nullptr : found;
}

// A block is a float32 scale, an int16 zero point, and codes. It may span several groups.
void read_grouped(const BlockFormat& f, const uint8_t* row, int first, int n, RowBlock& out) {
  for (int g = 0; g < f.groups(n); g++, first += f.group) {
    const uint8_t* block = row + size_t(first / f.stored_inputs) * f.stored_bytes;
    const uint32_t scale = read<uint32_t>(block);
    out.scales[g] = f.scale_type == ScaleType::float16    ? to_float16(read<float>(block))
                    : f.scale_type == ScaleType::bfloat16 ? scale >> 16
                                                          : scale;
    out.offsets[g] = to_float16(read<int16_t>(block + 4));

    const uint8_t* x = block + 6 + first % f.stored_inputs / 8 * f.bits;
    uint8_t* y = out.codes + g * f.group;
    const int count = std::min(f.group, n - g * f.group);
    if (f.bits == 8) std::memcpy(y, x, count);
    if (f.bits == 4) plane<4, 1>(x, count, y);
    if (f.bits == 2) plane<2, 1>(x, count, y);
    for (int i = 0; 8 % f.bits && i < count; i += 8, x += f.bits) {
      uint64_t eight = 0;
      std::memcpy(&eight, x, f.bits);
      for (int j = 0; j < 8; j++) y[i + j] = eight >> f.bits * j & ((1 << f.bits) - 1);
    }
  }
}

}  // namespace warmline
