// Vector quantisation, as in QuIP#: each index picks 4 or 8 weights from a codebook, and sign bits
// or an offset may follow. These functions expand a superblock to bytes, for block_gemm.h.
//
// Layout: the file's blocks of 256 weights, one for each of a panel's 16 outputs.
// Tile: 8 weights in a 64-bit integer (SWAR), as table lookups don't vectorise.
#include "kernels/gemm/codebooks.h"

#include <bit>
#include <cstring>

namespace warmline::codebooks {
namespace {

constexpr uint64_t kEachByte = 0x0101010101010101;

template <class T>
T read(const uint8_t* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

// A byte of ones for each bit of the index. With `has_parity`, the eighth bit makes the count even.
constexpr auto sign_masks(bool has_parity) {
  std::array<uint64_t, 256> masks = {};
  for (unsigned index = 0; index < 256; index++) {
    const unsigned bits = has_parity ? index % 128 | std::popcount(index % 128) % 2 << 7 : index;
    for (int i = 0; i < 8; i++) masks[index] |= uint64_t(bits >> i & 1) * 255 << 8 * i;
  }
  return masks;
}
constexpr auto kSigns = sign_masks(false), kSevenSigns = sign_masks(true);

// One output's part of an UnpackedBlock.
struct Lane {
  const uint8_t* codebook;
  uint64_t zeros;
  UnpackedBlock& out;
  int lane;

  uint64_t eight(unsigned index) const { return read<uint64_t>(codebook + 8 * index); }
  uint64_t fours(unsigned low, unsigned high) const {
    return read<uint32_t>(codebook + 4 * low) | uint64_t(read<uint32_t>(codebook + 4 * high)) << 32;
  }
  void put(int octet, uint64_t codes) const {
    const uint32_t low = codes, high = codes >> 32;
    std::memcpy(out.codes[2 * octet][lane], &low, 4);
    std::memcpy(out.codes[2 * octet + 1][lane], &high, 4);
  }
  // No magnitude passes the zero point, so no byte borrows from the next.
  void put(int octet, uint64_t magnitudes, uint64_t is_negative) const {
    put(octet, zeros + magnitudes - 2 * (magnitudes & is_negative));
  }
  void scale(int group, int level) const {
    out.subscales[group][lane][0] = out.subscales[group][lane][1] = 2 * level + 1;
  }
};

// Calls part(lane, block, i) for the ith 32 inputs of each output. Its scale opens the block.
template <class Part>
void for_parts(const BlockFormat& f, const uint8_t* block, UnpackedBlock& out, uint16_t* scales,
               const Part& part) {
  for (int lane = 0; lane < 16; lane++, block += f.stored_bytes) {
    const Lane to{f.codebook, f.zero * kEachByte, out, lane};
    scales[lane] = read<uint16_t>(block);
    for (int i = 0; i < 8; i++) part(to, block, i);
  }
}

}  // namespace

// IQ1's weights are -1, 0 or 1, plus or minus 1/8. Its codebook here holds 0, 8 or 16.
void iq1_s(const BlockFormat& f, const uint8_t* blocks, UnpackedBlock& out, uint16_t* scales) {
  for_parts(f, blocks, out, scales, [](const Lane& to, const uint8_t* b, int i) {
    const unsigned high = read<uint16_t>(b + 34 + 2 * i);
    const uint64_t shift = (~high >> 14 & 2) * kEachByte;
    for (int j = 0; j < 4; j++)
      to.put(4 * i + j, to.eight(b[2 + 4 * i + j] | (high >> 3 * j & 7) << 8) + shift);
    to.scale(i, high >> 12 & 7);
  });
}

void iq1_m(const BlockFormat& f, const uint8_t* blocks, UnpackedBlock& out, uint16_t* scales) {
  for_parts(f, blocks, out, scales, [](const Lane& to, const uint8_t* b, int i) {
    const unsigned highs = read<uint16_t>(b + 32 + 2 * i);
    for (int j = 0; j < 4; j++) {
      const unsigned high = highs >> 4 * j;
      to.put(4 * i + j, to.eight(b[4 * i + j] | (high & 7) << 8) + (~high >> 2 & 2) * kEachByte);
    }
    const unsigned levels = read<uint16_t>(b + 48 + i / 2 * 2) >> i % 2 * 6;
    to.scale(2 * i, levels & 7), to.scale(2 * i + 1, levels >> 3 & 7);
  });
  for (int lane = 0; lane < 16; lane++) {  // here the scale is in the top bits of four words
    const uint8_t* words = blocks + lane * f.stored_bytes + 48;
    scales[lane] = words[1] >> 4 | (words[3] & 0xF0) | words[5] >> 4 << 8 | words[7] >> 4 << 12;
  }
}

void iq2_xxs(const BlockFormat& f, const uint8_t* blocks, UnpackedBlock& out, uint16_t* scales) {
  for_parts(f, blocks, out, scales, [](const Lane& to, const uint8_t* b, int i) {
    const uint32_t signs = read<uint32_t>(b + 6 + 8 * i);
    for (int j = 0; j < 4; j++)
      to.put(4 * i + j, to.eight(b[2 + 8 * i + j]), kSevenSigns[signs >> 7 * j & 127]);
    to.scale(i, signs >> 28);
  });
}

void iq2_xs(const BlockFormat& f, const uint8_t* blocks, UnpackedBlock& out, uint16_t* scales) {
  for_parts(f, blocks, out, scales, [](const Lane& to, const uint8_t* b, int i) {
    for (int j = 0; j < 4; j++) {
      const unsigned word = read<uint16_t>(b + 2 + 8 * i + 2 * j);
      to.put(4 * i + j, to.eight(word & 511), kSevenSigns[word >> 9]);
    }
    to.scale(2 * i, b[66 + i] & 15), to.scale(2 * i + 1, b[66 + i] >> 4);
  });
}

void iq2_s(const BlockFormat& f, const uint8_t* blocks, UnpackedBlock& out, uint16_t* scales) {
  for_parts(f, blocks, out, scales, [](const Lane& to, const uint8_t* b, int i) {
    const unsigned high = b[66 + i];
    for (int j = 0; j < 4; j++)
      to.put(4 * i + j, to.eight(b[2 + 4 * i + j] | (high >> 2 * j & 3) << 8),
             kSigns[b[34 + 4 * i + j]]);
    to.scale(2 * i, b[74 + i] & 15), to.scale(2 * i + 1, b[74 + i] >> 4);
  });
}

void iq3_xxs(const BlockFormat& f, const uint8_t* blocks, UnpackedBlock& out, uint16_t* scales) {
  for_parts(f, blocks, out, scales, [](const Lane& to, const uint8_t* b, int i) {
    const uint32_t signs = read<uint32_t>(b + 66 + 4 * i);
    const uint8_t* indices = b + 2 + 8 * i;
    for (int j = 0; j < 4; j++)
      to.put(4 * i + j, to.fours(indices[2 * j], indices[2 * j + 1]),
             kSevenSigns[signs >> 7 * j & 127]);
    to.scale(i, signs >> 28);
  });
}

void iq3_s(const BlockFormat& f, const uint8_t* blocks, UnpackedBlock& out, uint16_t* scales) {
  for_parts(f, blocks, out, scales, [](const Lane& to, const uint8_t* b, int i) {
    const unsigned high = b[66 + i];
    const auto index = [&](int k) { return b[2 + 8 * i + k] | (high >> k & 1) << 8; };
    for (int j = 0; j < 4; j++)
      to.put(4 * i + j, to.fours(index(2 * j), index(2 * j + 1)), kSigns[b[74 + 4 * i + j]]);
    to.scale(i, b[106 + i / 2] >> i % 2 * 4 & 15);
  });
}

// A byte is a fraction whose digits in base 3 are five weights. The last four bytes hold four each.
void tq1_0(const BlockFormat& f, const uint8_t* block, UnpackedBlock& out, uint16_t* scales) {
  for (int lane = 0; lane < 16; lane++, block += f.stored_bytes) {
    uint8_t codes[kSuperblock], *to = codes;
    const auto digits = [&](const uint8_t* bytes, int count, int each) {
      for (int digit = 0, power = 1; digit < each; digit++, power *= 3)
        for (int i = 0; i < count; i++) *to++ = uint8_t(bytes[i] * power) * 3 >> 8;
    };
    digits(block, 32, 5), digits(block + 32, 16, 5), digits(block + 48, 4, 4);
    for (int quad = 0; quad < 64; quad++) std::memcpy(out.codes[quad][lane], codes + 4 * quad, 4);
    for (int group = 0; group < 8; group++) Lane{nullptr, 0, out, lane}.scale(group, 0);
    scales[lane] = read<uint16_t>(block + 52);
  }
}

}  // namespace warmline::codebooks
