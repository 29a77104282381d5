// The kernels that all instruction sets share, compiled over the including file's vectors.
#pragma once

#include "attention.h"
#include "float_linear.h"
#include "quantize.h"
#include "rowwise.h"

namespace warmline {
namespace {

constexpr Kernels kernels_with(const char* name, int task_panels,
                               decltype(Kernels::arrange) arrange,
                               decltype(Kernels::int8_linear) int8_linear) {
  return {
      .name = name,
      .task_panels = task_panels,
      .lookup = lookup,
      .add = add,
      .norm = norm,
      .activate = activate,
      .rope = rope,
      .quantize = quantize,
      .arrange = arrange,
      .int8_linear = int8_linear,
      .float_linear = float_linear,
      .int16_attention = {store_head<Int16Cache>, attend<Int16Cache>},
      .float32_attention = {store_head<Float32Cache>, attend<Float32Cache>},
      .peak = peak,
      .exponentiate = exponentiate,
  };
}

}  // namespace
}  // namespace warmline
