#!/usr/bin/env bash
# Builds the native module with a sanitizer, beside a copy of the package, and tests that: each
# op and stored format, and the state machine, whose models share one thread pool.
# Usage, in the test environment: under_sanitizers.sh address,undefined|thread [pytest arguments]
# It needs GCC, CMake and `pip install nanobind`.
set -euo pipefail

root=$(realpath "$(dirname "$0")/../..")
sanitizers=$1
shift
build=$root/build/${sanitizers%%,*}
flags="-O1 -g1 -fsanitize=$sanitizers -fno-sanitize-recover=all"
cmake -S "$root" -B "$build" -DCMAKE_CXX_FLAGS="$flags" -DPython_EXECUTABLE="$(command -v python)" \
  -Dnanobind_DIR="$(python -m nanobind --cmake_dir)"
cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-2}"
rm -rf "$build/warmline"
cp -r "$root/src/warmline" "$build"
cmake --install "$build" --prefix "$build"

runtime=$([[ $sanitizers == thread ]] && echo libtsan.so || echo libasan.so)
packages=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
cd "$root"
# With -S, an editable install can't bring its own module. Python itself never frees everything.
# Child processes go without the sanitizer, whose shadow memory would pass their cap.
# So do ranks, which therefore can't load this module.
pytest='import os, sys, pytest; del os.environ["LD_PRELOAD"]; sys.exit(pytest.main())'
PYTHONPATH=$build:$packages ASAN_OPTIONS=detect_leaks=0 \
  TSAN_OPTIONS=halt_on_error=1:ignore_noninstrumented_modules=1 \
  LD_PRELOAD="$(g++ -print-file-name=$runtime) $(g++ -print-file-name=libstdc++.so)" \
  WARMLINE_BOUNDS_SEEDS=${WARMLINE_BOUNDS_SEEDS:-100} setarch -R python -S -c "$pytest" \
  --capture=sys -k 'not ranks' tests/engine/{test_stress,test_images}.py \
  tests/backends/native/{test_native_bounds,test_kernels,test_stored_kernels,test_experts}.py "$@"
