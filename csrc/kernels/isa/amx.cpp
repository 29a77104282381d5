// AMX: AVX-512 VNNI's kernels, with tiles for the integer GEMMs and attention of many rows.
#include "kernels/amx/instructions.h"
#include "kernels/amx/self_check.h"
#include "kernels/isa/avx512_vectors.h"
// After the vectors and the instructions, which it is written over.
#include "kernels/amx/table.h"

namespace warmline {

Kernels amx_kernels() { return with_tiles(avx512_vnni_kernels()); }

}  // namespace warmline
