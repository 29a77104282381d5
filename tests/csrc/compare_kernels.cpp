// Checks that every kernel table this processor can run gives the portable table's bits.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>

#include "kernels/kernels.h"

using namespace warmline;
using Floats = std::vector<float>;
using Bytes = std::vector<uint8_t>;

struct Output {
  std::string name;
  std::vector<uint32_t> bits;
};

// One for each way to unpack codes and scales.
std::vector<BlockFormat> block_formats() {
  constexpr Offsets kMinimums = Offsets::minimums;
  const std::array<uint8_t, 16> wide = {1,   24,  45,  63,  79,  93,  106, 118,
                                        129, 141, 153, 166, 181, 197, 217, 255};
  const std::array<uint8_t, 16> narrow = {12, 13, 14, 15, 16, 18, 20, 24,
                                          12, 11, 10, 9,  8,  6,  4,  0};
  return {
      {.bits = 4, .group = 32, .zero = 8},
      {.bits = 5, .group = 32, .offsets = kMinimums},
      {.bits = 8, .group = 32, .zero = 128},
      {.bits = 2, .group = 16, .subscale_bits = 4, .offsets = kMinimums},
      {.bits = 3, .group = 16, .zero = 4, .subscale_bits = 6, .subscale_zero = 32},
      {.bits = 4, .group = 32, .subscale_bits = 6, .offsets = kMinimums},
      {.bits = 5, .group = 32, .subscale_bits = 6, .offsets = kMinimums},
      {.bits = 6, .group = 16, .zero = 32, .subscale_bits = 8, .subscale_zero = 128},
      {.bits = 4, .group = 32, .zero = 128, .table_bits = 8, .table = wide},
      {.bits = 4,
       .group = 32,
       .zero = 12,
       .scale_type = ScaleType::e8m0,
       .table_bits = 5,
       .table = narrow},
      {.bits = 4,
       .group = 16,
       .zero = 12,
       .scale_type = ScaleType::e4m3,
       .table_bits = 5,
       .table = narrow},
      {.bits = 3, .group = 128, .scale_type = ScaleType::bfloat16, .offsets = Offsets::zero_points},
      {.bits = 6, .group = 64, .zero = 32},
      {.bits = 8, .group = 128, .scale_type = ScaleType::float32, .is_fp8 = true},
  };
}

// One table's pass over all cases. The seed is fixed, so every table sees the same inputs.
struct Trial {
  const Kernels k;
  std::mt19937 random{1};
  std::string shape;
  std::vector<Output> outputs;

  explicit Trial(const Kernels& kernels) : k(kernels) {
    for (int n : {1, 7, 16, 17, 50, 100, 128, 250, 1021}) rowwise(n);
    for (int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 37})
      for (int panels = 1; panels <= 9; panels++)
        for (Format format :
             {Format::int4, Format::int8, Format::bfloat16, Format::float16, Format::float32})
          linear(format, rows, panels, 1 + random() % (format <= Format::int8 ? 520 : 70));
    for (const BlockFormat& format : block_formats())
      for (int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 37}) block_linear(format, rows);
    for (int size : {10, 64, 80})
      for (int group : {1, 3}) {
        for (int format = 0; format < 3; format++) {
          attention(CacheFormat(format), size, group);
          attention(CacheFormat(format), size, group, /*rope_size=*/6 * group);
        }
        encoder_attention(size, group);
        recurrence("delta_rule", k.delta_rule, size, size + group);
        recurrence("mamba2", k.mamba2, size, size + group);
      }
  }

  Floats noise(int n, float bound = 1) {
    Floats x(n);
    for (float& v : x) v = int32_t(random()) * 0x1p-31f * bound;
    return x;
  }
  const float* maybe(const Floats& x) { return random() % 2 ? x.data() : nullptr; }

  // Outputs are kept with their slack, so that a store past the end shows too.
  static Floats blank(int n) { return Floats(n + kLanes, -7); }
  void keep(const std::string& kernel, const void* data, size_t bytes) {
    outputs.push_back({kernel + shape, std::vector<uint32_t>(bytes / 4)});
    std::memcpy(outputs.back().bits.data(), data, bytes);
  }
  void keep(const std::string& kernel, const Floats& y) { keep(kernel, y.data(), 4 * y.size()); }
  static std::string tag(const char* name, int n) {
    return std::string(" ") + name + "=" + std::to_string(n);
  }

  void rowwise(int n) {
    for (int bound : {1, 8, 200}) {  // the last saturates the exponentials
      shape = tag("n", n) + tag("bound", bound);
      Floats x = noise(2 * n, bound), a = noise(2 * n), b = noise(n), y = blank(2 * n);
      k.add(x.data(), a.data(), n, y.data());
      keep("add", y);
      for (bool centre : {false, true}) {
        k.norm(x.data(), a.data(), maybe(b), centre, 1e-5f, n, y.data());
        keep("norm" + tag("centre", centre), y);
      }
      for (int kind = 0; kind <= int(Activation::relu); kind++) {
        k.activate(Activation(kind), x.data(), .7f, 1.5f, maybe(a), n, y.data());
        keep("activate" + tag("kind", kind), y);
      }
      k.add_scaled(x.data(), .3f, n, y.data());
      keep("add_scaled", y);
      const float* taps[] = {x.data(), x.data() + n};
      k.convolve(taps, 2, a.data(), n, n, y.data());
      keep("convolve", y);
      k.rope(x.data(), a.data(), n, y.data());
      keep("rope", y);
      const float peak = k.peak(x.data(), n);
      keep("peak", {peak});
      y.back() = k.exponentiate(x.data(), peak, 1.3f, n, y.data());
      keep("exponentiate", y);
      Floats scratch(padded_width(n));
      std::vector<int8_t> integers(padded_width(n) + kLanes);
      keep("has outliers", {float(k.hadamard_rotate(x.data(), a.data(), n, scratch.data()))});
      keep("int4 scale", {k.round_to_int4(scratch.data(), scratch.size(), integers.data())});
      keep("int4", integers.data(), integers.size());
      keep("int8 scale", {k.round_to_int8(scratch.data(), scratch.size(), true, integers.data())});
      keep("int8", integers.data(), integers.size());
      keep("remainder", scratch);
      x[random() % n] = bound == 1 ? NAN : -INFINITY;
      keep("peak of a fault", {float(std::isnan(k.peak(x.data(), n)))});  // any NaN will do
    }
  }

  // The vpmaddubsw GEMM relies on the bounds of `round_to_int8`, so all integers come from it.
  float quantized_noise(int n, std::vector<int8_t>& y) {
    Floats x = noise(n), factors(n, 1), scratch(y.size());
    // An outlier rotates to a flat row, which puts every int16 lane at its bound.
    if (random() % 4 == 0) x[random() % n] = 1000;
    k.hadamard_rotate(x.data(), factors.data(), n, scratch.data());
    return k.round_to_int8(scratch.data(), y.size(), false, y.data());
  }

  void linear(Format format, int rows, int panels, int n) {
    const int width = panels * kPanel - random() % kPanel;
    shape =
        tag("format", int(format)) + tag("rows", rows) + tag("inputs", n) + tag("outputs", width);
    Floats scales(panels * kPanel), bias = noise(width), y = blank(rows * (width + 3));
    Matrix m{format, n, width, nullptr, scales.data(), maybe(bias)};
    Bytes w(panels * m.panel_bytes());
    m.panels = w.data();
    Gemm p{m, rows, nullptr, 0, y.data(), size_t(width + 3)};

    if (m.is_quantized()) {
      const int padded = padded_width(n);
      std::vector<int8_t> q(padded);
      for (int o = 0; o < panels * kPanel; o++) {
        scales[o] = quantized_noise(n, q) / hadamard_width(padded);
        uint8_t* lane = &w[o / kPanel * m.panel_bytes() + o % kPanel * 4];
        for (size_t i = 0; i < m.panel_bytes() / kPanel; i++)
          lane[i / 4 * 4 * kPanel + i % 4] = format == Format::int4 ? random() : q[i] + 128;
      }
      p.x_stride = quantized_row_bytes(n);
      Bytes x(rows * p.x_stride);
      // The layout is private to a table, so `arrange` is judged by the GEMM.
      for (int r = 0; r < rows; r++)
        k.arrange(q.data(), padded, quantized_noise(n, q), &x[r * p.x_stride]);
      p.x = x.data();
      p.adds_to_y = random() % 2;
      k.int8_gemm(p);
      if (format == Format::int4) {
        Bytes unpacked(2 * w.size());
        k.unpack(m, unpacked.data());
        keep("unpack", unpacked.data(), unpacked.size());
      }
      return keep("int8_gemm", y);
    }
    // Random bits reach subnormals. Clearing each exponent's top bit keeps the weights below 2.
    for (size_t i = 0; i < w.size(); i += 4) {
      const uint32_t bits = random() & 0xBFFFBFFF;
      std::memcpy(&w[i], &bits, 4);
    }
    Floats x = noise(rows * (n + 5)), row = blank(n);
    p.x = reinterpret_cast<const uint8_t*>(x.data());
    p.x_stride = (n + 5) * sizeof(float);
    k.float_gemm(p);
    p.adds_to_y = random() % 2;
    k.float_gemm(p);
    keep("float_gemm", y);
    k.lookup(m, random() % width, row.data());
    keep("lookup", row);
  }

  void recurrence(const char* name, decltype(Kernels::delta_rule) kernel, int keys, int values) {
    shape = tag("keys", keys) + tag("values", values);
    Floats block(delta_block_floats(keys, values)), scratch(delta_scratch_floats(keys, values));
    for (int position = 0, rows; position < 40; position += rows) {
      rows = 1 + random() % (kBlockTokens - position % kBlockTokens);
      const size_t stride = keys + values;
      Floats q = noise(rows * stride), x = noise(rows * stride), y = blank(rows * stride);
      DeltaRows d{keys,
                  values,
                  position % kBlockTokens,
                  rows,
                  position ? block.data() : nullptr,
                  block.data(),
                  q.data(),
                  x.data(),
                  x.data() + keys,
                  stride,
                  stride,
                  stride,
                  {},
                  {},
                  y.data(),
                  stride,
                  -std::fabs(q[0]),
                  x[0],
                  .01f,
                  2};
      for (int r = 0; r < rows; r++) d.steps[r] = 8 * q[r], d.rates[r] = x[r];
      kernel(d, scratch.data());
      keep(name, y);
    }
  }

  void encoder_attention(int size, int window) {
    const int32_t buckets[] = {0, 1, 2, 3, 4};
    Floats scratch(encoder_scratch_floats(size));
    for (int length : {1, 5, 17, 64, 131})
      for (int format = 0; format < 2; format++) {
        shape = tag("head_size", size) + tag("length", length) + tag("format", format);
        const size_t stride = 3 * size + 1;
        const Floats x = noise(length * stride, 3), bias = noise(5);
        Floats y = blank(length * stride);
        const int reach = window == 1 ? length : 9 * window;
        k.encoder_attention[format]({{x.data(), stride},
                                     {x.data() + size, stride},
                                     {x.data() + 2 * size, stride},
                                     {y.data(), stride},
                                     size,
                                     length,
                                     0,
                                     length,
                                     reach,
                                     reach,
                                     .2f,
                                     maybe(bias),
                                     buckets,
                                     2},
                                    scratch.data());
        keep("encoder_attention", y);
      }
  }

  // With a `rope_size`, latent attention.
  void block_linear(const BlockFormat& f, int rows) {
    const int n = f.subscale_bits ? kSuperblock * (1 + random() % 2) : 32 * (1 + random() % 20);
    const int width = 1 + random() % (5 * kPanel);
    shape = tag("bits", f.bits) + tag("group", f.group) + tag("rows", rows) + tag("inputs", n);
    Floats bias = noise(width), x = noise(rows * n), y = blank(rows * (width + 3));
    Matrix m{Format::blocks, n, width, nullptr, nullptr, maybe(bias), &f};
    Bytes w(ceil_div(width, kPanel) * m.panel_bytes());
    for (uint8_t& byte : w) byte = rows % 2 ? random() : 255;  // the largest codes fill 16-bit sums
    if (rows % 2 == 0) std::fill_n(x.begin(), n, 1);
    for (size_t panel = 0; panel < w.size(); panel += m.panel_bytes())
      for (int first = 0; first < n; first += kSuperblock) {
        uint8_t* block = &w[panel + first / kSuperblock * f.superblock_bytes()];
        const int inputs = std::min(kSuperblock, n - first);
        // Clearing each exponent's top bit keeps the scales finite.
        for (int i = 1; i < f.fields_at(inputs); i += 2) block[i] &= 0xBF;
        for (int i = 0; f.has_byte_scales() && i < f.codes_at(inputs); i++) block[i] &= 0x7E;
      }
    m.panels = w.data();
    if (f.is_fp8) {
      k.fp8_gemm({m, rows, reinterpret_cast<uint8_t*>(x.data()), n * sizeof(float), y.data(),
                  size_t(width + 3)});
      return keep("fp8_gemm", y);
    }
    const size_t stride = activation_blocks_bytes(n);
    Bytes quantized(rows * stride);
    for (int r = 0; r < rows; r++)
      k.quantize_blocks(&x[r * n], n, f.activation_group(),
                        reinterpret_cast<ActivationBlock*>(&quantized[r * stride]));
    keep("quantize_blocks", quantized.data(), quantized.size());
    k.block_gemm({m, rows, quantized.data(), stride, y.data(), size_t(width + 3)});
    keep("block_gemm", y);
  }

  void attention(CacheFormat format, int size, int group, int rope_size = 0) {
    const AttentionKernels& a = (rope_size ? k.latent_attention : k.attention)[int(format)];
    const std::string type = tag("format", int(format));
    shape = tag("head_size", size) + tag("group", group) + tag("rope_size", rope_size);
    std::vector<int32_t> blocks(18);
    std::iota(blocks.begin(), blocks.end(), 0);
    std::shuffle(blocks.begin(), blocks.end(), random);
    const size_t block_bytes = head_cache_bytes(std::max(size, rope_size), format) + 64,
                 stride = group * size + 3;
    Bytes memory(blocks.size() * block_bytes);
    const HeadCache cache{memory.data(), block_bytes, blocks.data(), size, rope_size};
    Floats scratch(latent_scratch_floats(size, rope_size));
    for (int position = 0; position < int(blocks.size()) * kBlockTokens; position++) {
      const Floats head = noise(2 * size, 1 + position % 5);
      a.store(cache, position, head.data(), head.data() + size, scratch.data());
    }
    keep(type + " store", memory.data(), memory.size());

    for (int position : {0, 13, 63, 125, 128, 250})
      for (int tokens : {1, 2, 3, 4, 5, 6, 16}) {
        Floats x = noise(tokens * stride, 2), y = blank(tokens * stride);
        const int first_row = random() % group;
        const Floats rope = noise(tokens * group * rope_size);
        a.attend(cache,
                 {x.data(), stride, y.data(), stride, group, first_row, tokens * group, position,
                  tokens % 2 || rope_size ? 1000 : 37, .2f, tokens % 3 ? 0 : 1.5f,
                  tokens > 4 ? x.data() : nullptr, rope.data(), size_t(group * rope_size)},
                 scratch.data());
        keep(type + " attend" + tag("position", position) + tag("tokens", tokens), y);
      }
  }
};

int main() {
  const std::vector<Output> expected = Trial(portable_kernels()).outputs;
  bool failed = false;
  for (const Kernels& kernels : usable_kernels()) {
    if (kernels.name == std::string("portable")) continue;
    const std::vector<Output> actual = Trial(kernels).outputs;
    size_t words = 0, mismatches = 0;
    for (size_t i = 0; i < expected.size(); i++) {
      const auto &want = expected[i].bits, &got = actual[i].bits;
      words += want.size();
      const auto [w, g] = std::ranges::mismatch(want, got);
      if (w == want.end()) continue;
      mismatches++;
      std::printf("%s differs in %s: word %td is %08x, not %08x\n", kernels.name,
                  expected[i].name.c_str(), w - want.begin(), *g, *w);
    }
    std::printf("%s: %s, %zu comparisons of %zu words, %zu mismatches\n", kernels.name,
                mismatches ? "FAILED" : "ok", expected.size(), words, mismatches);
    failed |= mismatches > 0;
  }
  return failed;
}
