// Block-quantised weights, which run as their checkpoint stores them: GGUF, AWQ, GPTQ, FP8.
//
// Every such format fits one formula, with a scale and an offset for each group of inputs:
//
//   weight = scale * (code - zero) + offset
//
// Loading rearranges the file's bits, without loss, into panels of 16 outputs. A panel is a run of
// superblocks of 256 inputs, the last of which may be shorter. A superblock holds:
//
//   scales   [group][16] floats. Or, in two levels as in K-quants, a float16 for each output.
//   offsets  the same, always float16, if the format has any.
//   fields   [word][16] 32-bit words, each output's being a stream of bits: the integer sub-scales
//            and then sub-offsets of two-level formats, or scales of one byte.
//   codes    for each 32 inputs, `bits` lines of [16 outputs][4 bytes]. See Planes in
//            gemm/block_unpack.h.
//
// Codebook formats (IQ1 to IQ3) would grow that way, so their superblock is just the file's blocks
// for the 16 outputs. See gemm/codebooks.cpp.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace warmline {

constexpr int kSuperblock = 256;
constexpr int kMostGroups = kSuperblock / 16;

// A superblock of one panel, in the form that all formats share. It stays in the L1 cache.
struct alignas(64) UnpackedBlock {
  uint8_t codes[kSuperblock / 4][16][4];
  // For each `step()` inputs. With two levels there is only the first, which multiplies these:
  float scales[kMostGroups][16], offsets[kMostGroups][16];
  int16_t subscales[kMostGroups][16][2];       // each twice, to suit vpmaddwd
  int16_t suboffsets[kMostGroups / 2][16][2];  // of two steps in turn
};

// Under two-level formats, the magnitudes of any 16 activations add up to no more than this, so
// that a group's products can be summed in 16 bits. Few blocks are flat enough for it to set their
// scale.
constexpr int kMostSumOf16 = 1023;

// 256 activations, rounded to int8.
struct ActivationBlock {
  int8_t values[kSuperblock];
  union {
    struct {
      float sums[kMostGroups], scales[kMostGroups];  // for each 16 values; each 32 share a scale
    } fine;
    struct {
      int16_t of_32[kMostGroups / 2], of_16[kMostGroups];
      float scale, unused[3];
      // Of each 16: values 0, 1, 4, 5 and so on, and then the others.
      int16_t of_halves[2 * kMostGroups];

      const int16_t* of_each(int step) const { return step == 16 ? of_16 : of_32; }
    } coarse;  // sums, and one scale, for two-level formats
  };
};
// An odd number of cache lines, so that rows don't share cache sets.
constexpr int activation_blocks_bytes(int width) {
  return (width + kSuperblock - 1) / kSuperblock * int(sizeof(ActivationBlock)) | 64;
}

enum class ScaleType { float16, bfloat16, float32, e8m0, e4m3 };
// Minimums are added, or subtracted if they have two levels. Zero points are times -scale.
enum class Offsets { none, minimums, zero_points };

struct BlockFormat {
  // Writes a superblock's codes and sub-scales, and the float16 scale of each output.
  using Expand = void (*)(const BlockFormat&, const uint8_t* blocks, UnpackedBlock&, uint16_t*);

  int bits;   // of a code
  int group;  // inputs per scale: a power of two from 16 to 256
  int zero = 0;
  ScaleType scale_type = ScaleType::float16;
  int subscale_bits = 0, subscale_zero = 0;  // if scales have two levels
  Offsets offsets = Offsets::none;
  int table_bits = 0;  // of the table's entries, if a 4-bit code is an index of `table`
  std::array<uint8_t, 16> table = {};
  bool is_fp8 = false;  // a code is an E4M3 number, and activations stay floats
  Expand expand = nullptr;
  const uint8_t* codebook = nullptr;
  float codebook_unit = 1;                  // what a sub-scale of 1 is worth
  int stored_inputs = 0, stored_bytes = 0;  // of a block in the file

  // Inputs whose products are summed as integers before they are scaled.
  constexpr int step() const { return group == 16 ? 16 : 32; }
  // K-quants and most IQ types: small integers scale each group, and a float each superblock.
  constexpr bool has_two_levels() const { return subscale_bits || expand; }
  // Inputs per activation scale, as in llama.cpp.
  constexpr int activation_group() const { return has_two_levels() ? kSuperblock : 32; }
  constexpr int unpacked_bits() const { return table_bits ? table_bits : bits; }

  // The parts of a superblock of n inputs.
  constexpr int groups(int n) const { return (n + group - 1) / group; }
  constexpr int float_rows(int n) const { return subscale_bits ? 1 : groups(n); }
  constexpr bool has_byte_scales() const { return scale_type >= ScaleType::e8m0; }
  constexpr int scale_bytes() const {
    return has_byte_scales() ? 0 : scale_type == ScaleType::float32 ? 4 : 2;
  }
  constexpr int field_bits() const { return has_byte_scales() ? 8 : subscale_bits; }
  constexpr int fields(int n) const { return groups(n) * (offsets == Offsets::none ? 1 : 2); }
  constexpr int offsets_at(int n) const { return float_rows(n) * 16 * scale_bytes(); }
  constexpr int fields_at(int n) const {
    return offsets_at(n) + (offsets == Offsets::none ? 0 : float_rows(n) * 32);
  }
  constexpr int codes_at(int n) const {
    return fields_at(n) + (fields(n) * field_bits() + 31) / 32 * 64;
  }
  constexpr int superblock_bytes(int n = kSuperblock) const {
    return expand ? 16 * stored_bytes : codes_at(n) + 2 * n * bits;
  }
  constexpr size_t panel_bytes(int inputs) const {
    const int rest = inputs % kSuperblock;
    const size_t whole = size_t(inputs / kSuperblock) * superblock_bytes();
    return (whole + (rest ? superblock_bytes(rest) : 0) + 63) / 64 * 64;
  }
};

}  // namespace warmline
