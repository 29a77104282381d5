#include "kernels/isa/avx512_vectors.h"
// Over those vectors:
#include "kernels/isa/shared.h"
#include "kernels/gemm/maddubs_gemm.h"

namespace warmline {

Kernels avx512_kernels() {
  return kernels_with("avx512", 4, arrange_in_chunks, strand_product<6, 2>);
}

}  // namespace warmline
