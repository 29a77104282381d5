#include "kernels/isa/avx2_vectors.h"
// Over those vectors:
#include "kernels/isa/shared.h"
#include "kernels/gemm/maddubs_gemm.h"

namespace warmline {

Kernels avx2_kernels() { return kernels_with("avx2", 2, arrange_in_chunks, strand_product<4, 1>); }

}  // namespace warmline
