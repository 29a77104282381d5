// AMX's instructions in plain C++, as Intel's manual defines them. What would fault, aborts.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "kernels/isa/prelude.h"

namespace amx_model {

struct Register {
  int rows = 0, row_bytes = 0;
  uint8_t bytes[16][64] = {};
};
inline thread_local Register registers[8];
inline thread_local long products = 0;
inline bool is_broken = false;  // as a processor might be, for the self-check to find

inline void fault_unless(bool condition, const char* problem) {
  if (!condition) std::fprintf(stderr, "fault: %s\n", problem), std::abort();
}

inline Register& configured(int t) {
  fault_unless(registers[t].rows > 0 && registers[t].row_bytes % 4 == 0, "a tile has no shape");
  return registers[t];
}

inline void release() { std::fill_n(registers, 8, Register{}); }

inline void configure(const uint8_t* config) {
  release();
  fault_unless(config[0] == 1, "no such palette");
  for (int i = 1; i < 64; i++)
    fault_unless(!config[i] || (i >= 16 && i < 32) || (i >= 48 && i < 56),
                 "a reserved byte is set");
  for (int t = 0; t < 8; t++) {
    const int rows = config[48 + t], row_bytes = config[16 + 2 * t] | config[17 + 2 * t] << 8;
    fault_unless(rows <= 16 && row_bytes <= 64 && !rows == !row_bytes, "a tile is too large");
    registers[t] = {rows, row_bytes};
  }
}

inline void zero(int t) { std::memset(configured(t).bytes, 0, sizeof(Register::bytes)); }

inline void load(int t, const uint8_t* rows, size_t stride) {
  Register& to = configured(t);
  for (int r = 0; r < to.rows; r++) std::memcpy(to.bytes[r], rows + r * stride, to.row_bytes);
}

inline void store(int t, uint8_t* rows, size_t stride) {
  const Register& from = configured(t);
  for (int r = 0; r < from.rows; r++) std::memcpy(rows + r * stride, from.bytes[r], from.row_bytes);
}

template <class AByte, class BByte>
void multiply(int to, int left, int right) {
  Register &c = configured(to), &a = configured(left), &b = configured(right);
  fault_unless(to != left && to != right && left != right, "a tile is used twice");
  fault_unless(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows,
               "the tiles' shapes don't match");
  products++;
  for (int r = 0; r < c.rows; r++)
    for (int n = 0; n < c.row_bytes; n += 4) {
      uint32_t sum;
      std::memcpy(&sum, &c.bytes[r][n], 4);
      for (int k = 0; k < a.row_bytes - is_broken; k++)
        sum += AByte(a.bytes[r][k]) * BByte(b.bytes[k / 4][n + k % 4]);
      std::memcpy(&c.bytes[r][n], &sum, 4);
    }
}

}  // namespace amx_model

namespace warmline {
namespace {
namespace tile {

using amx_model::release;
inline void configure(const void* config) {
  amx_model::configure(static_cast<const uint8_t*>(config));
}
template <int T>
void zero() {
  amx_model::zero(T);
}
template <int T>
void load(const void* rows, size_t stride) {
  amx_model::load(T, static_cast<const uint8_t*>(rows), stride);
}
template <int T>
void store(void* rows, size_t stride) {
  amx_model::store(T, static_cast<uint8_t*>(rows), stride);
}
template <int C, int A, class AByte, int B, class BByte>
void multiply() {
  amx_model::multiply<AByte, BByte>(C, A, B);
}

}  // namespace tile
}  // namespace
}  // namespace warmline
