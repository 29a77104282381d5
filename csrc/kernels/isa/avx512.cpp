// AVX-512 without VNNI: the vpmaddubsw GEMM, in tiles of 6 rows by 2 panels.
#include "kernels/isa/avx512_vectors.h"
// Over those vectors:
#include "kernels/gemm/maddubs_gemm.h"
#include "kernels/isa/shared.h"

namespace warmline {

Kernels avx512_kernels() {
  return kernels_with("avx512", 4, arrange_in_chunks, maddubs_gemm<6, 2>,
                      block_gemm<MaddubsDot, 4, 4, 2>);
}

}  // namespace warmline
