// Compares the kernels that AMX replaces with another table's, on random inputs.
#pragma once

#include <random>

#include "kernels/kernels.h"

namespace warmline {

// To be called once, and only after the system has allowed this process to use tiles.
Kernels amx_kernels();

// Each method says whether the two tables gave the same bits, and wrote nothing else.
class Comparison {
 public:
  Comparison(const Kernels& trusted, const Kernels& tried) : trusted_(trusted), tried_(tried) {}

  bool int8_gemm(int rows, int inputs, int outputs, bool adds_to_y);
  bool block_gemm(const BlockFormat&, int rows, int inputs, int outputs);
  // `q` needs only its rows, positions and scales.
  bool attention(CacheFormat, int head_size, Queries q);

  // A case for each kernel and each tile instruction.
  bool self_check();

 private:
  std::vector<float> floats(size_t count);
  std::vector<uint8_t> bytes(size_t count);
  bool gemm(void (*Kernels::*kernel)(const Gemm&), Gemm);

  const Kernels &trusted_, &tried_;
  std::minstd_rand random_;
};

}  // namespace warmline
