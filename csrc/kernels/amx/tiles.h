// What the AMX kernels share. Tiles only ever sum integers, which is exact. Floats are then scaled
// by vectors, in the order that the other instruction sets take, so the bits are theirs.
//
// Layout: registers 0 to 3 hold sums (C), 4 and 5 rows of activations (A), and 6 and 7 weights (B).
// Tile: up to 16 rows, by 16 outputs, by up to 64 inputs.
#pragma once

#include "kernels/vector_math.h"

namespace warmline {
namespace {

constexpr int kTileHeight = 16, kTileInputs = 64;

Kernels vector_kernels;  // for the shapes that tiles don't suit

// Configures the registers while it lives. Releasing them keeps context switches cheap.
class TileShape {
 public:
  TileShape(int rows, int inputs) {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    for (int t = 0; t < 8; t++) {
      config.row_bytes[t] = t == 4 || t == 5 ? inputs : 4 * kPanel;
      config.rows[t] = t < 6 ? rows : inputs / 4;
    }
    tile::configure(&config);
  }
  ~TileShape() { tile::release(); }
};

// Rows cut into tiles of one height. The last moves back over the one before, to stay inside them.
struct RowTiles {
  int rows, count = ceil_div(rows, kTileHeight), height = ceil_div(rows, count);

  int first(int index) const { return std::min(index * height, rows - height); }
};

// AMX has no int16 product, so an int16 is 256 * its signed high byte + its unsigned low byte.
// Each lane of a plane gets a byte of a's first int16, b's first, a's second and b's second.
INLINE void split_bytes(Ints a, Ints b, uint8_t* low, uint8_t* high) {
  const Ints even = splat(0x00FF00FF), odd = splat(int32_t(0xFF00FF00));
  store(low, (a & even) | (shift_left(b, 8) & odd));
  store(high, (shift_right(a, 8) & even) | (b & odd));
}

}  // namespace
}  // namespace warmline
