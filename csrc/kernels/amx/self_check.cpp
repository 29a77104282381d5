#include "kernels/amx/self_check.h"

#include <cstring>

namespace warmline {
namespace {

bool same_bits(const std::vector<float>& a, const std::vector<float>& b) {
  return std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0;
}

}  // namespace

std::vector<float> Comparison::floats(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = random_() * 0x1p-30f - 1;
  return values;
}

std::vector<uint8_t> Comparison::bytes(size_t count) {
  std::vector<uint8_t> values(count);
  for (uint8_t& value : values) value = random_() >> 8;
  return values;
}

bool Comparison::gemm(void (*Kernels::*kernel)(const Gemm&), Gemm p) {
  const std::vector<float> bias = floats(p.matrix.outputs);
  p.matrix.bias = random_() % 2 ? bias.data() : nullptr;
  p.y_stride = p.matrix.outputs + 3;
  std::vector<float> expected = floats((p.rows + 1) * p.y_stride), actual = expected;
  p.y = expected.data(), (trusted_.*kernel)(p);
  p.y = actual.data(), (tried_.*kernel)(p);
  return same_bits(expected, actual);
}

bool Comparison::int8_gemm(int rows, int inputs, int outputs, bool adds_to_y) {
  const int panels = ceil_div(outputs, kPanel), padded = padded_width(inputs);
  Matrix matrix{Format::int8, inputs, outputs};
  const std::vector<uint8_t> weights = bytes(panels * matrix.panel_bytes());
  const std::vector<float> scales = floats(panels * kPanel);
  matrix.panels = weights.data(), matrix.scales = scales.data();
  const size_t stride = quantized_row_bytes(inputs);
  std::vector<uint8_t> x(rows * stride);
  for (int r = 0; r < rows; r++)
    trusted_.arrange(reinterpret_cast<int8_t*>(bytes(padded).data()), padded, 1 + r,
                     &x[r * stride]);
  return gemm(&Kernels::int8_gemm, {matrix, rows, x.data(), stride, nullptr, 0, adds_to_y});
}

bool Comparison::block_gemm(const BlockFormat& f, int rows, int inputs, int outputs) {
  const size_t panel_bytes = f.panel_bytes(inputs), stride = activation_blocks_bytes(inputs);
  std::vector<uint8_t> weights = bytes(ceil_div(outputs, kPanel) * panel_bytes), x(rows * stride);
  // Clearing each exponent's top bit keeps the scales finite.
  for (size_t panel = 0; panel < weights.size(); panel += panel_bytes)
    for (int first = 0; first < inputs; first += kSuperblock) {
      uint8_t* block = &weights[panel + first / kSuperblock * f.superblock_bytes()];
      for (int i = 0; i < f.fields_at(std::min(kSuperblock, inputs - first)); i++) block[i] &= 0xBF;
    }
  for (int r = 0; r < rows; r++)
    trusted_.quantize_blocks(floats(inputs).data(), inputs, f.activation_group(),
                             reinterpret_cast<ActivationBlock*>(&x[r * stride]));
  const Matrix matrix{Format::blocks, inputs, outputs, weights.data(), nullptr, nullptr, &f};
  return gemm(&Kernels::block_gemm, {matrix, rows, x.data(), stride});
}

bool Comparison::attention(CacheFormat format, int head_size, Queries q) {
  const int positions = q.end_of(q.rows() - 1), blocks = ceil_div(positions, kBlockTokens);
  const size_t block_bytes = head_cache_bytes(head_size, format);
  std::vector<uint8_t> memory = bytes(blocks * block_bytes);
  std::vector<int32_t> table(blocks);
  for (int i = 0; i < blocks; i++) table[i] = blocks - 1 - i;
  const HeadCache cache{memory.data(), block_bytes, table.data(), head_size};
  std::vector<float> scratch(attention_scratch_floats(head_size));
  for (int position = 0; position < positions; position++)
    trusted_.attention[int(format)].store(cache, position, floats(head_size).data(),
                                          floats(head_size).data(), scratch.data());

  q.x_stride = q.y_stride = q.group * head_size;
  const std::vector<float> x = floats(ceil_div(q.end_row, q.group) * q.x_stride);
  std::vector<float> expected(x.size()), actual(x.size());
  q.x = x.data();
  q.y = expected.data(), trusted_.attention[int(format)].attend(cache, q, scratch.data());
  q.y = actual.data(), tried_.attention[int(format)].attend(cache, q, scratch.data());
  return same_bits(expected, actual);
}

bool Comparison::self_check() {
  constexpr BlockFormat q8_0{.bits = 8, .group = 32, .zero = 128};
  constexpr BlockFormat q6_k{
      .bits = 6, .group = 16, .zero = 32, .subscale_bits = 8, .subscale_zero = 128};
  const Queries q{.group = 3, .end_row = 45, .first_position = 120, .window = 1000, .scale = .5f};
  return int8_gemm(41, 200, 40, false) && block_gemm(q8_0, 19, 352, 20) &&
         block_gemm(q6_k, 35, 512, 20) && attention(CacheFormat::int16, 64, q) &&
         attention(CacheFormat::int8, 128, q);
}

}  // namespace warmline
