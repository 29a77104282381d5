// Decoders of GGML's vector-quantised formats, in which an index picks 4 or 8 weights from a
// codebook. Each is a BlockFormat::Expand.
#pragma once

#include "kernels/block_format.h"

namespace warmline::codebooks {

using Expand = void(const BlockFormat&, const uint8_t* blocks, UnpackedBlock&, uint16_t* scales);

Expand iq1_s, iq1_m, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s, tq1_0;

}  // namespace warmline::codebooks
