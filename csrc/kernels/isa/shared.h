// The kernels that all instruction sets share, compiled over the including file's vectors.
#pragma once

#include "kernels/attention/encoder_attention.h"
#include "kernels/attention/latent_attention.h"
#include "kernels/attention/paged_attention.h"
#include "kernels/delta_rule.h"
#include "kernels/gemm/block_gemm.h"
#include "kernels/gemm/float_gemm.h"
#include "kernels/gemm/fp8_gemm.h"
#include "kernels/gemm/quantize.h"
#include "kernels/rowwise.h"

namespace warmline {
namespace {

constexpr Kernels kernels_with(const char* name, int task_panels,
                               decltype(Kernels::arrange) arrange,
                               decltype(Kernels::int8_gemm) gemm,
                               decltype(Kernels::block_gemm) block_gemm) {
  return {
      .name = name,
      .task_panels = task_panels,
      .lookup = lookup,
      .add = add,
      .add_scaled = add_scaled,
      .norm = norm,
      .activate = activate,
      .rope = rope,
      .convolve = convolve,
      .delta_rule = delta_rule,
      .mamba2 = mamba2,
      .hadamard_rotate = hadamard_rotate,
      .round_to_int8 = round_to_int8,
      .round_to_int4 = round_to_int4,
      .arrange = arrange,
      .int8_gemm = gemm,
      .unpack = unpack,
      .float_gemm = float_gemm,
      .quantize_blocks = quantize_blocks,
      .unpack_block = unpack_block,
      .block_gemm = block_gemm,
      .fp8_gemm = fp8_gemm,
      .attention = {attention_kernels<Int8Cache>(), attention_kernels<Int16Cache>(),
                    attention_kernels<Float32Cache>()},
      .latent_attention = {latent_attention_kernels<Int8Cache>(),
                           latent_attention_kernels<Int16Cache>(),
                           latent_attention_kernels<Float32Cache>()},
      .encoder_attention = {encoder_attention<Int16Words>, encoder_attention<Float32Words>},
      .peak = peak,
      .exponentiate = exponentiate,
  };
}

}  // namespace
}  // namespace warmline
