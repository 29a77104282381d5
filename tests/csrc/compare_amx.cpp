// Checks the AMX kernels, on a model of the tile instructions, against the vector kernels that
// every other instruction set shares. It needs only AVX2.
#define UNROLL  // which would take several times as long to compile
#include "amx_model.h"
#include "kernels/amx/self_check.cpp"
#include "kernels/isa/avx2_vectors.h"

namespace warmline {
namespace {

__attribute__((noinline)) Ints dot4_accumulate(Ints sum, Ints weights, Ints inputs) {
  auto sums = std::bit_cast<std::array<uint32_t, 16>>(sum);
  const auto w = std::bit_cast<std::array<uint8_t, 64>>(weights);
  const auto x = std::bit_cast<std::array<int8_t, 64>>(inputs);
  for (int i = 0; i < 64; i++) sums[i / 4] += w[i] * x[i];
  return std::bit_cast<Ints>(sums);
}

}  // namespace
}  // namespace warmline

#include "kernels/amx/table.h"
#include "kernels/gemm/block_gemm.h"
#include "kernels/gemm/vnni_gemm.h"

using namespace warmline;

int main() {
  const Kernels vectors{
      .arrange = arrange_in_order<128>,
      .int8_gemm = vnni_gemm<1, 1>,
      .quantize_blocks = quantize_blocks,
      .unpack_block = unpack_block,
      .block_gemm = block_gemm<QuadDot<UnsignedQuads<dot4_accumulate>>, 0, 1, 1>,
      .attention = {{store_head<Int8Cache>, attend<SplitAttention<Int8Cache>>},
                    {store_head<Int16Cache>, attend<SplitAttention<Int16Cache>>}}};
  const Kernels tiles = with_tiles(vectors);
  Comparison compare(vectors, tiles);
  std::minstd_rand random;
  const auto between = [&](int least, int most) {
    return least + int(random() % (most - least + 1));
  };

  int cases = 0, failures = 0;
  const auto expect = [&](bool is_same, const char* kernel) {
    const bool used_tiles = std::exchange(amx_model::products, 0);
    const bool is_released = !amx_model::registers[0].rows;
    cases++;
    if (is_same && used_tiles && is_released) return;
    failures++;
    std::printf("case %d, %s: same %d, used tiles %d, released them %d\n", cases, kernel, is_same,
                used_tiles, is_released);
  };

  for (int rows : {8, 15, 16, 17, 31, 32, 33, 47, 49, 64, 95, 96, 97, 200})
    for (bool adds_to_y : {false, true})
      expect(compare.int8_gemm(rows, between(1, 300), between(1, 70), adds_to_y), "int8");

  constexpr std::array<uint8_t, 16> table = {1,   24,  45,  63,  79,  93,  106, 118,
                                             129, 141, 153, 166, 181, 197, 217, 241};
  constexpr Offsets minimums = Offsets::minimums;
  const std::pair<const char*, BlockFormat> formats[] = {
      {"q4_0", {.bits = 4, .group = 32, .zero = 8}},
      {"q5_1", {.bits = 5, .group = 32, .offsets = minimums}},
      {"q8_0", {.bits = 8, .group = 32, .zero = 128}},
      {"iq4_nl", {.bits = 4, .group = 32, .zero = 128, .table_bits = 8, .table = table}},
      {"awq", {.bits = 4, .group = 128, .offsets = Offsets::zero_points}},
      {"groups of 16", {.bits = 4, .group = 16, .zero = 8, .scale_type = ScaleType::float32}},
      {"q2_k", {.bits = 2, .group = 16, .subscale_bits = 4, .offsets = minimums}},
      {"q3_k", {.bits = 3, .group = 16, .zero = 4, .subscale_bits = 6, .subscale_zero = 32}},
      {"q4_k", {.bits = 4, .group = 32, .subscale_bits = 6, .offsets = minimums}},
      {"q5_k", {.bits = 5, .group = 32, .subscale_bits = 6, .offsets = minimums}},
      {"q6_k", {.bits = 6, .group = 16, .zero = 32, .subscale_bits = 8, .subscale_zero = 128}},
      {"iq4_xs", {4, 32, 128, ScaleType::float16, 6, 32, Offsets::none, 8, table}},
  };
  for (const auto& [name, f] : formats)
    for (int rows : {16, 17, between(18, 95), 96}) {
      const int inputs = f.has_two_levels() ? 256 * between(1, 2) : 32 * between(1, 20);
      expect(compare.block_gemm(f, rows, inputs, between(1, 40)), name);
    }

  const float sinks[] = {.5f, -1, 2, 0};
  for (CacheFormat format : {CacheFormat::int8, CacheFormat::int16})
    for (int size : {64, 128, 192, 256})
      for (int position : {0, 100, between(101, 300)}) {
        const int first = between(0, 5);
        const Queries q{.group = between(1, 4),
                        .first_row = first,
                        .end_row = first + between(32, kQueryRows),
                        .first_position = position,
                        .window = random() % 2 ? 1000 : between(1, 150),
                        .scale = .5f,
                        .soft_cap = random() % 3 ? 0 : 1.5f,
                        .sinks = random() % 3 ? nullptr : sinks};
        expect(compare.attention(format, size, q), "attention");
      }

  expect(compare.self_check(), "the self-check");
  amx_model::is_broken = true;
  expect(!compare.self_check(), "the self-check, on broken tiles");
  std::printf("%d cases, %d failures\n", cases, failures);
  return failures > 0;
}
