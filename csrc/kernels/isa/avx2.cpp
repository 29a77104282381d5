// AVX2: the vpmaddubsw GEMM, in tiles of 4 rows by one panel.
#include "kernels/isa/avx2_vectors.h"
// Over those vectors:
#include "kernels/gemm/maddubs_gemm.h"
#include "kernels/isa/shared.h"

namespace warmline {

Kernels avx2_kernels() {
  return kernels_with("avx2", 2, arrange_in_chunks, maddubs_gemm<4, 1>,
                      block_gemm<MaddubsDot, 4, 4, 1>);
}

}  // namespace warmline
