// The table of kernels that each instruction set fills in, and the data layouts that they share.
// Every table gives the same bits as the reference kernels in isa/portable.cpp.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "kernels/block_format.h"

namespace warmline {

constexpr int kLanes = 16;        // floats per vector on every instruction set: sums keep one order
constexpr int kPanel = kLanes;    // outputs of a linear whose weights are stored together
constexpr int kBlockTokens = 16;  // positions per KV cache block
constexpr int kQueryRows = 48;    // most query heads, over all tokens, in one attention task
constexpr int kSegment = 128;     // positions per split of split-KV attention
constexpr int kMaxHadamard = 512;            // inputs per Hadamard transform
constexpr int kMostTaskPanels = 4;           // bounds Kernels::task_panels
constexpr int kMostGemmRows = 96;            // in one call, for block-quantised weights
constexpr int kMaxQuantizedWidth = 1 << 19;  // a sum over more inputs could pass 32 bits
constexpr int kMaxOutputs = 1 << 24;

constexpr int ceil_div(int n, int unit) { return (n + unit - 1) / unit; }
constexpr int round_up(int n, int unit) { return ceil_div(n, unit) * unit; }

// For rows that lie too far apart for the processor to look ahead by itself.
static inline void prefetch_floats(const float* x, int n) {
  for (int i = 0; i < n; i += kLanes) __builtin_prefetch(x + i);
}

enum class Format { int4, int8, bfloat16, float16, float32, blocks };
enum class CacheFormat { int8, int16, float32 };
enum class Activation { none, sigmoid, tanh, silu, gelu, gelu_tanh, relu2, relu };

// int4's code table: the Lloyd-Max levels of a normal distribution, which a row of weights nearly
// has after its Hadamard rotation. Eight of the largest stay within kInt16LaneNorm
// (gemm/quantize.h).
constexpr int8_t kLevels[16] = {-63, -48, -37, -29, -22, -15, -9, -3, 3, 9, 15, 22, 29, 37, 48, 63};

// A quantised row is padded with zeros to this width. Its Hadamard rotation is block-diagonal, in
// the widest power of two that divides it.
constexpr int padded_width(int width) { return round_up(width, 64); }
constexpr int hadamard_width(int padded) {
  return (padded & -padded) < kMaxHadamard ? (padded & -padded) : kMaxHadamard;
}

// Weights, in panels of 16 outputs. A float panel is [input][16]. An int8 panel is
// [input / 4][16][4], each weight plus 128, with one scale an output. An int4 panel is
// [input / 8][16][4]: a byte's low half is an index of kLevels, and its high half is the one for
// four inputs later. For `blocks`, see block_format.h.
struct Matrix {
  Format format;
  int inputs, outputs;
  const uint8_t* panels;
  const float* scales;  // of quantised weights
  const float* bias;    // or null
  const BlockFormat* blocks = nullptr;

  // By Warmline, with a Hadamard rotation and one scale per row.
  constexpr bool is_quantized() const { return format <= Format::int8; }
  constexpr size_t panel_bytes() const {
    if (blocks) return blocks->panel_bytes(inputs);
    if (is_quantized()) return size_t(padded_width(inputs)) * kPanel >> (format == Format::int4);
    return size_t(inputs) * kPanel * (format == Format::float32 ? 4 : 2);
  }
  // The outputs of some panels, as a matrix.
  constexpr Matrix part(int first_panel, int count) const {
    const int first = first_panel * kPanel, left = outputs - first;
    return {format,
            inputs,
            left < count * kPanel ? left : count * kPanel,
            panels + first_panel * panel_bytes(),
            scales ? scales + first : nullptr,
            bias ? bias + first : nullptr,
            blocks};
  }
};

// A quantised activation row begins with this. What follows is private to the instruction set.
struct QuantizedHeader {
  float scale;
  int32_t correction;     // 128 * the row's sum: the weights' zero-point correction
  uint32_t spills;        // see gemm/maddubs_gemm.h
  uint8_t has_remainder;  // a second int8 row follows, which holds the rounding error
};
constexpr int kHeaderBytes = 64;
// Room for the largest layout. A row takes an odd number of cache lines, so that rows don't share
// cache sets.
constexpr int layout_bytes(int width) {
  return round_up(kHeaderBytes + padded_width(width) / 4 * 13, 64);
}
constexpr int quantized_row_bytes(int width) { return 2 * layout_bytes(width) | 64; }

// Of a row of the quantised activations that a matrix reads; 0 if it reads floats.
constexpr int quantized_input_bytes(const Matrix& matrix) {
  if (matrix.is_quantized()) return quantized_row_bytes(matrix.inputs);
  return matrix.blocks && !matrix.blocks->is_fp8 ? activation_blocks_bytes(matrix.inputs) : 0;
}

// The arguments of a GEMM (matmul): y[rows][outputs] = x[rows][inputs] * matrix^T + bias.
struct Gemm {
  Matrix matrix;
  int rows;
  const uint8_t* x;  // floats, or quantised rows for a quantised matrix
  size_t x_stride;   // bytes
  float* y;
  size_t y_stride;
  bool adds_to_y = false;
  const uint8_t* origin = nullptr;  // the int4 panels, if the matrix was unpacked from some

  constexpr int panels() const { return ceil_div(matrix.outputs, kPanel); }
};

// One KV head of one layer in the paged KV cache. A block holds keys [dimension][position], values
// [position][dimension], then a scale for each key and each value. Integer formats interleave pairs
// along the first axis, which is the one that is summed over, to suit vpmaddwd.
struct HeadCache {
  uint8_t* base;  // this head in block 0
  size_t block_bytes;
  const int32_t* blocks;  // of one sequence
  int head_size;
  int rope_size = 0;  // of a latent cache, whose layout is in latent_attention.h
};
constexpr int head_cache_bytes(int head_size, CacheFormat format) {
  return 2 * kBlockTokens * ((round_up(head_size, kLanes) << int(format)) + 4);
}
constexpr int latent_cache_bytes(int latent_size, int rope_size, CacheFormat format) {
  return (head_cache_bytes(latent_size, format) + head_cache_bytes(rope_size, format)) / 2;
}

// Queries of one sequence that share a KV head (grouped-query attention). Row r is head r % group
// of token r / group.
struct Queries {
  const float* x;  // the group's first head of token 0
  size_t x_stride;
  float* y;
  size_t y_stride;
  int group, first_row, end_row;
  int first_position;  // of token 0
  int window;          // sliding window: positions that a query sees, its own included
  float scale;
  float soft_cap = 0;            // if not 0, scores become soft_cap * tanh(score / soft_cap)
  const float* sinks = nullptr;  // per head of the group: a logit that only joins the softmax's sum
  const float* rope = nullptr;   // the RoPE part of latent attention's queries, like `x`
  size_t rope_stride = 0;

  constexpr int rows() const { return end_row - first_row; }
  constexpr int end_of(int row) const { return first_position + (first_row + row) / group + 1; }
  constexpr int begin_of(int row) const { return end_of(row) > window ? end_of(row) - window : 0; }
  constexpr int first_segment() const { return begin_of(0) / kSegment; }
  constexpr int segments() const {
    return ceil_div(end_of(rows() - 1), kSegment) - first_segment();
  }
};
// The size of one query's partial result for one segment.
constexpr int partial_floats(int head_size) { return round_up(head_size, kLanes) + kLanes; }
constexpr int attention_scratch_floats(int head_size) {
  return 3 * kQueryRows * partial_floats(head_size);
}
constexpr int latent_scratch_floats(int latent_size, int rope_size) {
  return attention_scratch_floats(latent_size) + (kQueryRows + 1) * partial_floats(rope_size) +
         partial_floats(latent_size);
}

struct AttentionKernels {
  void (*store)(const HeadCache&, int position, const float* key, const float* value,
                float* scratch);
  void (*attend)(const HeadCache&, const Queries&, float* scratch);
  // `attend` as split-KV (flash-decoding), so that threads can share one query's segments.
  // `partials` is [segment][row].
  void (*attend_split)(const HeadCache&, const Queries&, int first, int end, float* partials,
                       float* scratch);
  void (*merge_splits)(int head_size, const Queries&, const float* partials, float* scratch);
};

template <class T>
struct StridedRows {
  T* data;
  size_t stride;

  constexpr T* operator[](size_t row) const { return data + row * stride; }
};

constexpr int kEncoderQueries = 256, kEncoderKeys = 64;  // in a task; packed at a time

// Some queries of one head of a sequence whose keys and values are all in the batch.
struct EncoderHead {
  StridedRows<const float> queries, keys, values;  // from the sequence's first position
  StridedRows<float> y;
  int head_size, length;
  int first_query, end_query;
  int before, after;  // how many positions a query sees on each side of its own
  float scale;
  // A relative position bias, or null. A key that is d positions after the query adds
  // bias[buckets[bucket_reach + d]] to its score, with d clamped to the reach.
  const float* bias;
  const int32_t* buckets;
  int bucket_reach;
};
constexpr int encoder_scratch_floats(int head_size) {
  return 2 * (kEncoderQueries + kEncoderKeys) * round_up(head_size, kLanes);
}

// One value head of a gated delta rule or of Mamba-2, for rows in one block. See delta_rule.h.
struct DeltaRows {
  int key_size, value_size;
  int first, rows;        // `first` is a position in the block
  const float* previous;  // the block before, which may be the same memory; null at the start
  float* block;
  const float *queries, *keys, *values;
  size_t query_stride, key_stride, value_stride;
  float steps[kBlockTokens], rates[kBlockTokens];  // before their softplus and their sigmoid
  float* y;
  size_t y_stride;
  float a;                                        // a row's decay is exp(a * step)
  float skip = 0, least_step = 0, most_step = 0;  // Mamba-2's D, and its limits on the step
};
constexpr int delta_block_floats(int key_size, int value_size) {
  return (key_size + kBlockTokens) * (round_up(value_size, kLanes) + kLanes);
}
constexpr int delta_scratch_floats(int key_size, int value_size) {
  return 2 * kBlockTokens * (round_up(key_size, kLanes) + round_up(value_size, kLanes) + kLanes);
}

struct Kernels {
  const char* name;
  int task_panels;                // panels per GEMM task of the thread pool
  int rows_worth_unpacking = 12;  // with fewer, int4 weights are expanded in registers each time

  void (*lookup)(const Matrix& table, int row, float* y);
  void (*add)(const float* a, const float* b, int n, float* y);
  // y += x * factor
  void (*add_scaled)(const float* x, float factor, int n, float* y);
  // RMS norm, or layer norm if `centre`. The bias may be null.
  void (*norm)(const float* x, const float* weight, const float* bias, bool centre, float epsilon,
               int n, float* y);
  // y = activation(x * inner) * outer * times, where `times` may be null.
  void (*activate)(Activation, const float* x, float inner, float outer, const float* times, int n,
                   float* y);
  // RoPE on pairs (i, i + half) of one head. `angles` is `half` cosines, then `half` sines.
  void (*rope)(const float* x, const float* angles, int half, float* y);
  // A depthwise convolution: y = the sum of taps[k] * weights[k], with a row of weights per tap.
  void (*convolve)(const float* const* taps, int count, const float* weights, size_t stride, int n,
                   float* y);
  void (*delta_rule)(const DeltaRows&, float* scratch);
  void (*mamba2)(const DeltaRows&, float* scratch);

  // The Hadamard rotation of x * factors, into padded_width(n) floats, for weights and activations
  // alike. Returns whether a few outliers hold nearly all of the row's energy, so that one int8
  // rounding would lose the other values.
  bool (*hadamard_rotate)(const float* x, const float* factors, int n, float* y);
  // Both return the row's scale. The first can leave the rounding error in x; the second writes
  // indices of kLevels.
  float (*round_to_int8)(float* x, int padded, bool keeps_error, int8_t* y);
  float (*round_to_int4)(const float* x, int padded, int8_t* y);
  // Lays a quantised activation row out for int8_gemm.
  void (*arrange)(const int8_t* x, int padded, float scale, uint8_t* row);
  void (*int8_gemm)(const Gemm&);
  // Writes an int4 matrix's panels as int8 ones.
  void (*unpack)(const Matrix&, uint8_t* panels);
  void (*float_gemm)(const Gemm&);

  // For block-quantised weights. Activations get a scale for each `group` of them.
  void (*quantize_blocks)(const float* x, int n, int group, ActivationBlock* y);
  void (*unpack_block)(const BlockFormat&, const uint8_t* superblock, int inputs, UnpackedBlock&);
  void (*block_gemm)(const Gemm&);
  void (*fp8_gemm)(const Gemm&);

  AttentionKernels attention[3];         // by CacheFormat
  AttentionKernels latent_attention[3];  // `store` takes the RoPE key, then the latent
  void (*encoder_attention[2])(const EncoderHead&, float* scratch);  // in int16, and in float32

  // The largest of x, or NaN if any is not finite.
  float (*peak)(const float* x, int n);
  // y = exp((x - peak) * factor); returns their sum.
  float (*exponentiate)(const float* x, float peak, float factor, int n, float* y);
};

// Each may be called only on a processor that has its instructions.
Kernels portable_kernels();
Kernels avx2_kernels();
Kernels avx_vnni_kernels();
Kernels avx512_kernels();
Kernels avx512_vnni_kernels();
Kernels neon_kernels();
Kernels neon_i8mm_kernels();

// Those that this processor can run, fastest first.
std::vector<Kernels> usable_kernels();

}  // namespace warmline
