#!/usr/bin/env bash
# Runs compare_kernels.cpp on an emulated Arm processor. Debian packages: g++-aarch64-linux-gnu qemu-user.
set -euo pipefail

here=$(dirname "$(realpath "$0")")
csrc=$here/../../csrc
kernels=$csrc/kernels/isa
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT
cd "$build"

compile() {
  "${CXX:-aarch64-linux-gnu-g++}" -std=gnu++20 -O3 -DNDEBUG -DWARMLINE_ARM -Wall \
    -ffp-contract=off -fno-math-errno -fno-strict-aliasing -I"$csrc" "$@"
}
compile -c "$here/compare_kernels.cpp" "$kernels/usable.cpp" "$kernels/portable.cpp"
compile -c "$kernels/neon.cpp" -march=armv8.2-a+dotprod
compile -c "$kernels/neon_i8mm.cpp" -march=armv8.2-a+dotprod+i8mm
compile -static compare_kernels.o usable.o portable.o neon.o neon_i8mm.o -o compare_kernels
qemu-aarch64 -cpu max ./compare_kernels | tee results
grep -q '^neon_i8mm: ok' results
