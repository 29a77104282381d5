// The table of kernels that each instruction set fills in. Every table gives the same bits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace warmline {

constexpr int kLanes = 16;        // of a vector on every instruction set, so sums keep one order
constexpr int kPanel = kLanes;    // outputs of a linear whose weights are stored together
constexpr int kBlockTokens = 16;  // positions in a cache block
constexpr int kQueryRows = 48;    // most query heads, over all tokens, in one attention task
constexpr int kMaxRotation = 512;

constexpr int ceil_div(int n, int unit) { return (n + unit - 1) / unit; }
constexpr int round_up(int n, int unit) { return ceil_div(n, unit) * unit; }

enum class Format { int8, bfloat16, float16, float32 };
enum class Activation { silu, gelu, gelu_tanh, relu };

// An int8 row is padded with zeros to this width, and rotated in the widest pieces that divide it.
constexpr int padded_width(int width) { return round_up(width, 64); }
constexpr int rotation_width(int padded) {
  return (padded & -padded) < kMaxRotation ? (padded & -padded) : kMaxRotation;
}

// Weights, in panels of 16 outputs. A float panel is [input][16]. An int8 panel is
// [input / 4][16][4], each weight plus 128, with one scale an output.
struct Matrix {
  Format format;
  int inputs, outputs;
  const uint8_t* panels;
  const float* scales;  // int8 only
  const float* bias;    // or null

  constexpr size_t panel_bytes() const {
    if (format == Format::int8) return size_t(padded_width(inputs)) * kPanel;
    return size_t(inputs) * kPanel * (format == Format::float32 ? 4 : 2);
  }
};

// A quantised activation row begins with this. What follows is private to the instruction set.
struct QuantizedHeader {
  float scale;
  int32_t excess;  // what the weights' offset of 128 adds to each sum
  int32_t spills;  // AVX2 only
};
constexpr int kHeaderBytes = 64;
// Room for the largest layout, in an odd number of cache lines so that rows don't share cache sets.
constexpr int quantized_row_bytes(int width) {
  return round_up(kHeaderBytes + padded_width(width) / 4 * 13, 64) | 64;
}

// Some rows times some panels.
struct Product {
  Matrix matrix;
  int first_panel, end_panel, rows;
  const uint8_t* x;  // floats, or quantised rows for an int8 matrix
  size_t x_stride;   // bytes
  float* y;
  size_t y_stride;
  bool adds_to_y = false;  // of float weights only
};

// One key head of one layer in the paged cache. In a block it is a run of 32-bit words, each one
// float or two int16: keys [dimension][position], values [position][dimension], then a scale for
// each key and each value. The two int16 of a word are neighbours on the first axis, which is the
// one that is summed over.
struct HeadCache {
  uint8_t* base;  // this head in block 0
  size_t block_bytes;
  const int32_t* blocks;  // of one sequence
  int head_size;
};
constexpr int head_cache_bytes(int head_size, int element_bytes) {
  return 2 * kBlockTokens * (round_up(head_size, kLanes) * element_bytes + 4);
}

// Queries of one sequence that share a key head. Row r is head r % group of token r / group.
struct Queries {
  const float* x;  // the group's first head of token 0
  size_t x_stride;
  float* y;
  size_t y_stride;
  int group, first_row, end_row;
  int first_position;  // of token 0
  float scale;
};
constexpr int attention_scratch_floats(int head_size) {
  return 2 * kQueryRows * round_up(head_size, kLanes);
}

struct AttentionKernels {
  void (*store)(const HeadCache&, int position, const float* key, const float* value,
                float* scratch);
  void (*attend)(const HeadCache&, const Queries&, float* scratch);
};

struct Kernels {
  const char* name;
  int task_panels;  // panels that the linears like to be given at once

  void (*lookup)(const Matrix& table, int row, float* y);
  void (*add)(const float* a, const float* b, int n, float* y);
  // RMS norm, or layer norm if `centre`. The bias may be null.
  void (*norm)(const float* x, const float* weight, const float* bias, bool centre, float epsilon,
               int n, float* y);
  // y = activation(x) * times, where `times` may be null.
  void (*activate)(Activation, const float* x, const float* times, int n, float* y);
  // Turns pairs (i, i + half) of one head. `angles` is `half` cosines, then `half` sines.
  void (*rope)(const float* x, const float* angles, int half, float* y);

  // Rotates x * factors and rounds it to padded_width(n) integers; returns their scale.
  // Serves weights and activations alike.
  float (*quantize)(const float* x, const float* factors, int n, float* scratch, int8_t* y);
  // Lays a quantised activation row out for int8_linear.
  void (*arrange)(const int8_t* x, int padded, float scale, uint8_t* row);
  void (*int8_linear)(const Product&);
  void (*float_linear)(const Product&);

  AttentionKernels int16_attention, float32_attention;

  // The largest of x, or NaN if any is not finite.
  float (*peak)(const float* x, int n);
  // y = exp((x - peak) * factor); returns their sum.
  float (*exponentiate)(const float* x, float peak, float factor, int n, float* y);
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels;

// Those that this processor can run, fastest first.
std::vector<const Kernels*> usable_kernels();

}  // namespace warmline
