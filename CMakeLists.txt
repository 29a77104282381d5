cmake_minimum_required(VERSION 3.18)
project(warmline LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Order matters: of an inline function that several files emit, the linker keeps the first copy,
# so those built for newer processors come last.
nanobind_add_module(_native NOMINSIZE NOSTRIP
  csrc/adapter.cpp csrc/bindings.cpp csrc/pool.cpp csrc/replay.cpp csrc/row_ops.cpp
  csrc/sampler.cpp csrc/stages.cpp csrc/weights.cpp
  csrc/kernels/usable.cpp csrc/kernels/portable.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(_native PRIVATE csrc/kernels/avx2.cpp csrc/kernels/avx512.cpp)
  target_compile_definitions(_native PRIVATE WARMLINE_X86)
  set_source_files_properties(csrc/kernels/avx2.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  # GCC 12 warns of its own AVX-512 headers.
  set_source_files_properties(csrc/kernels/avx512.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512vnni;-mfma;-Wno-uninitialized;-Wno-maybe-uninitialized")
endif()

# Contraction would round differently from one instruction set or loop shape to the next.
# Scratch and cache memory is read as several types.
target_compile_options(_native PRIVATE -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall)
target_link_libraries(_native PRIVATE Threads::Threads)
install(TARGETS _native LIBRARY DESTINATION warmline/backends/native)
