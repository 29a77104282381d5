// AVX-512 VNNI: the vpdpbusd GEMM in tiles of 6 rows by 4 panels, and attention on vpdpwssd.
#include "kernels/isa/avx512_vectors.h"

namespace warmline {
namespace {

INLINE Ints dot4_accumulate(Ints sum, Ints weights, Ints inputs) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum.all) : "v"(weights.all), "v"(inputs.all));
  return sum;
}

}  // namespace
}  // namespace warmline

#include "kernels/attention/encoder_attention.h"
#include "kernels/attention/latent_attention.h"
#include "kernels/attention/paged_attention.h"
#include "kernels/gemm/block_gemm.h"
#include "kernels/gemm/vnni_gemm.h"

namespace warmline {

Kernels avx512_vnni_kernels() {
  Kernels kernels = avx512_kernels();
  kernels.encoder_attention[0] = encoder_attention<Int16Words>;
  kernels.attention[int(CacheFormat::int8)] = attention_kernels<Int8Cache>();
  kernels.attention[int(CacheFormat::int16)] = attention_kernels<Int16Cache>();
  kernels.latent_attention[int(CacheFormat::int8)] = latent_attention_kernels<Int8Cache>();
  kernels.latent_attention[int(CacheFormat::int16)] = latent_attention_kernels<Int16Cache>();
  kernels.rows_worth_unpacking = INT32_MAX;  // idle ports expand them for free
  return with_gemm(kernels, "avx512_vnni", arrange_in_order<128>, vnni_gemm<6, 4>,
                   block_gemm<VnniDot<dot4_accumulate>, 8, 6, 2>);
}

}  // namespace warmline
