#!/usr/bin/env bash
# Runs twins.cpp on an emulated Arm processor. Debian packages: g++-aarch64-linux-gnu qemu-user.
set -euo pipefail

here=$(dirname "$(realpath "$0")")
kernels=$here/../../csrc/kernels
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT
cd "$build"

compile() {
  "${CXX:-aarch64-linux-gnu-g++}" -std=gnu++20 -O3 -DNDEBUG -DWARMLINE_ARM -Wall \
    -ffp-contract=off -fno-math-errno -fno-strict-aliasing -I"$kernels" "$@"
}
compile -c "$here/twins.cpp" "$kernels/usable.cpp" "$kernels/portable.cpp"
compile -c "$kernels/neon.cpp" -march=armv8.2-a+dotprod
compile -c "$kernels/neon_i8mm.cpp" -march=armv8.2-a+dotprod+i8mm
compile -static twins.o usable.o portable.o neon.o neon_i8mm.o -o twins
qemu-aarch64 -cpu max ./twins | tee results
grep -q '^neon_i8mm: ok' results
