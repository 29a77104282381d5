#include "formats/stored_format.h"

#include <bit>
#include <cmath>
#include <cstring>

namespace warmline {
namespace {

// One output's words of a superblock, each 64 bytes after the last.
struct LaneWriter {
  uint8_t* at;
  void put(uint32_t word) { std::memcpy(at, &word, 4), at += 64; }
};

// The inverse of Planes::plane in kernels/gemm/block_unpack.h, for 32 codes.
template <int Width, int From>
void write_plane(const uint8_t* codes, LaneWriter& to) {
  uint32_t quads[8];
  std::memcpy(quads, codes, 32);
  for (int line = 0; line < Width; line++) {
    uint32_t word = 0;
    for (int shift = 0; shift < 8; shift += Width)
      word |= (quads[shift + line] >> From & 0x01010101u * ((1 << Width) - 1)) << shift;
    to.put(word);
  }
}

template <int Low, int High = 0>
void write_codes(const uint8_t* codes, int n, LaneWriter to) {
  for (int first = 0; first < n; first += 32) {
    write_plane<Low, 0>(codes + first, to);
    if constexpr (High > 0) write_plane<High, Low>(codes + first, to);
  }
}

template <class Field>
void write_fields(const Field* fields, int count, int width, LaneWriter to) {
  uint64_t pending = 0;
  int bits = 0;
  for (int i = 0; i < count; i++) {
    pending |= uint64_t(fields[i]) << bits;
    if ((bits += width) >= 32) to.put(pending), pending >>= 32, bits -= 32;
  }
  if (bits) to.put(pending);
}

// Rearranges one superblock of up to 16 rows. The format is a copy, which no store can alias.
void write_block(const StoredFormat& format, const uint8_t* row, size_t stride, int rows, int first,
                 int n, uint8_t* block) {
  const BlockFormat f = format;
  const int floats = f.float_rows(n), fields = f.fields(n);
  uint8_t *offsets = block + f.offsets_at(n), *words = block + f.fields_at(n),
          *lines = block + f.codes_at(n);
  RowBlock r = {};
  for (int lane = 0; lane < rows; lane++, row += stride) {
    format.read(f, row, first, n, r);
    for (int g = 0; g < floats; g++) {
      if (f.scale_bytes() == 2) std::memcpy(block + 32 * g + 2 * lane, &r.scales[g], 2);
      if (f.scale_bytes() == 4) std::memcpy(block + 64 * g + 4 * lane, &r.scales[g], 4);
      if (f.offsets != Offsets::none) std::memcpy(offsets + 32 * g + 2 * lane, &r.offsets[g], 2);
    }
    if (f.has_byte_scales()) write_fields(r.scales, fields, 8, {words + 4 * lane});
    if (f.subscale_bits) write_fields(r.subscales, fields, f.subscale_bits, {words + 4 * lane});
    const LaneWriter to{lines + 4 * lane};
    if (f.bits == 2) write_codes<2>(r.codes, n, to);
    if (f.bits == 3) write_codes<2, 1>(r.codes, n, to);
    if (f.bits == 4) write_codes<4>(r.codes, n, to);
    if (f.bits == 5) write_codes<4, 1>(r.codes, n, to);
    if (f.bits == 6) write_codes<4, 2>(r.codes, n, to);
    if (f.bits == 8) write_codes<8>(r.codes, n, to);
  }
}

bool is_finite(const Kernels& kernels, const BlockFormat& f, const UnpackedBlock& block, int n) {
  const int floats = (f.has_two_levels() ? 1 : n / f.step()) * kPanel;
  float largest = kernels.peak(block.scales[0], floats);  // NaN unless all are finite
  if (f.offsets != Offsets::none) largest += kernels.peak(block.offsets[0], floats);
  if (!f.is_fp8) return !std::isnan(largest);
  uint8_t has_nan = 0;
  const uint8_t* codes = block.codes[0][0];
  for (int i = 0; i < n * kPanel; i++) has_nan |= (codes[i] & 127) == 127;
  return !has_nan && largest < 256;  // fp8_gemm multiplies scales by 2^120
}

float fp8_value(uint8_t code) {
  return std::bit_cast<float>(uint32_t(code >> 7) << 31 | (code & 127) << 20) * 0x1p120f;
}

}  // namespace

StoredFormat::StoredFormat(const std::string& name, const std::vector<int8_t>& code_table)
    : BlockFormat{} {
  const Reader* reader = find_ggml_reader(name);
  require(reader && int(code_table.size()) == reader->table_bytes, "there is no such format");
  BlockFormat::operator=(reader->format);
  read = reader->read;
  if (expand) {
    for (const int value : code_table)
      codebook_.push_back(name.starts_with("iq1") ? 8 * (value + 1) : value);  // see codebooks.cpp
    codebook = codebook_.data();
  } else if (!code_table.empty()) {
    std::ranges::transform(code_table, table.begin(), [&](int value) { return value + zero; });
    table_bits = std::bit_width(std::ranges::max(table));
  }
}

StoredFormat::StoredFormat(int block_inputs, int bits, bool has_zero_points, Format scale_type,
                           bool is_fp8)
    : BlockFormat{.bits = bits, .is_fp8 = is_fp8, .stored_inputs = block_inputs} {
  require(block_inputs > 0 && block_inputs <= kMaxQuantizedWidth && block_inputs % 16 == 0 &&
              bits >= 2 && bits <= 8 && bits != 7 &&
              (!is_fp8 || (bits == 8 && scale_type == Format::float32 && !has_zero_points)),
          "a format has no kernel");
  group = std::min(block_inputs & -block_inputs, kSuperblock);
  zero = has_zero_points ? 0 : 1 << (bits - 1);
  offsets = has_zero_points ? Offsets::zero_points : Offsets::none;
  stored_bytes = 6 + block_inputs / 8 * bits;
  this->scale_type = scale_type == Format::float16    ? ScaleType::float16
                     : scale_type == Format::bfloat16 ? ScaleType::bfloat16
                                                      : ScaleType::float32;
}

bool repack(Context& context, const StoredFormat& f, int inputs, View<const uint8_t> rows,
            View<uint8_t> panels) {
  require(f.fits(inputs) && rows.width == inputs / f.stored_inputs * f.stored_bytes &&
              panels.rows == ceil_div(rows.rows, kPanel) &&
              size_t(panels.width) == f.panel_bytes(inputs),
          "the arrays to repack don't match");
  std::atomic<bool> has_fault = false;
  context.pool.run(panels.rows, [&](int panel, int) {
    const int count = std::min(kPanel, rows.rows - panel * kPanel);
    const uint8_t* from = rows[panel * kPanel];
    uint8_t* block = panels[panel];
    if (count < kPanel) std::fill_n(block, panels.width, 0);
    for (int first = 0; first < inputs; first += kSuperblock, block += f.superblock_bytes()) {
      const int n = std::min(kSuperblock, inputs - first);
      if (!f.expand) write_block(f, from, rows.stride, count, first, n, block);
      for (int lane = 0; f.expand && lane < count; lane++)
        std::copy_n(from + lane * rows.stride + first / kSuperblock * f.stored_bytes,
                    f.stored_bytes, block + lane * f.stored_bytes);
      UnpackedBlock unpacked;
      context.kernels.unpack_block(f, block, n, unpacked);
      if (!is_finite(context.kernels, f, unpacked, n)) has_fault = true;
    }
  });
  return !has_fault;
}

void decode_row(const Kernels& kernels, const Matrix& matrix, int row, float* y) {
  const BlockFormat& f = *matrix.blocks;
  const uint8_t* block = matrix.panels + row / kPanel * matrix.panel_bytes();
  const int lane = row % kPanel;
  UnpackedBlock unpacked;
  for (int left = matrix.inputs; left > 0; left -= kSuperblock, block += f.superblock_bytes()) {
    const int n = std::min(kSuperblock, left);
    kernels.unpack_block(f, block, n, unpacked);
    for (int step = 0, i = 0; i < n; step++) {
      const int at = f.has_two_levels() ? 0 : step;
      float scale = unpacked.scales[at][lane], offset = 0;
      if (f.has_two_levels()) scale *= unpacked.subscales[step][lane][0];
      if (f.offsets != Offsets::none)
        offset = unpacked.offsets[at][lane] *
                 (f.has_two_levels() ? unpacked.suboffsets[step / 2][lane][step % 2] : 1);
      for (const int end = i + f.step(); i < end; i++) {
        const uint8_t code = unpacked.codes[i / 4][lane][i % 4];
        *y++ = scale * (f.is_fp8 ? fp8_value(code) : code - f.zero) + offset;
      }
    }
  }
}

}  // namespace warmline
