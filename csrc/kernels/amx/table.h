// The table of AMX kernels, over the including file's vectors and tile instructions.
#pragma once

#include "kernels/amx/attention.h"
#include "kernels/amx/block_gemm.h"
#include "kernels/amx/int8_gemm.h"

namespace warmline {
namespace {

// `kernels` must lay out activations as arrange_in_order<128> does.
Kernels with_tiles(Kernels kernels) {
  vector_kernels = kernels;
  kernels.rows_worth_unpacking = 2 * kLeastInt8Rows;
  kernels.attention[int(CacheFormat::int8)].attend = amx_attend<Int8Cache, CacheFormat::int8>;
  kernels.attention[int(CacheFormat::int16)].attend = amx_attend<Int16Cache, CacheFormat::int16>;
  return with_gemm(kernels, "amx", kernels.arrange, amx_int8_gemm, amx_block_gemm);
}

}  // namespace
}  // namespace warmline
