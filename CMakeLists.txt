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
  csrc/runtime/bindings.cpp csrc/runtime/communicator.cpp csrc/runtime/pool.cpp
  csrc/runtime/numa.cpp csrc/runtime/replay.cpp csrc/runtime/sampler.cpp csrc/formats/float_rows.cpp
  csrc/stages/attention.cpp csrc/stages/experts.cpp csrc/stages/gather.cpp csrc/stages/linears.cpp
  csrc/stages/lora.cpp csrc/stages/recurrence.cpp csrc/stages/row_ops.cpp csrc/stages/rows.cpp
  csrc/stages/encoder.cpp csrc/stages/router.cpp csrc/stages/weights.cpp
  csrc/formats/readers.cpp csrc/formats/stored_format.cpp csrc/kernels/gemm/codebooks.cpp
  csrc/kernels/amx/self_check.cpp csrc/kernels/isa/usable.cpp csrc/kernels/isa/portable.cpp)
target_include_directories(_native PRIVATE csrc)

function(add_kernels name)
  target_sources(_native PRIVATE csrc/kernels/isa/${name}.cpp)
  set_source_files_properties(csrc/kernels/isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

set(processor "${CMAKE_SYSTEM_PROCESSOR}")
if(CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")
endif()
if(processor MATCHES "^(x86_64|AMD64)$")
  target_compile_definitions(_native PRIVATE WARMLINE_X86)
  set(avx512 -mavx512f -mavx512bw -mfma)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")  # GCC 12 warns of its own AVX-512 headers
    list(APPEND avx512 -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx_vnni -mavx2 -mfma -mf16c -mavxvnni)
  add_kernels(avx512 ${avx512})
  add_kernels(avx512_vnni ${avx512} -mavx512vnni)
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles([[int main() { asm("tdpbsud %tmm2, %tmm1, %tmm0"); }]] knows_amx)
  if(knows_amx AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    set_source_files_properties(csrc/kernels/isa/usable.cpp
      PROPERTIES COMPILE_DEFINITIONS WARMLINE_AMX)
    add_kernels(amx ${avx512} -mavx512vnni -O2 -Wno-unused-function)
  endif()
elseif(processor MATCHES "^(aarch64|arm64)$")
  target_compile_definitions(_native PRIVATE WARMLINE_ARM)
  add_kernels(neon -march=armv8.2-a+dotprod)
  add_kernels(neon_i8mm -march=armv8.2-a+dotprod+i8mm)
endif()

# Contraction would round differently from one instruction set or loop shape to the next.
# Scratch and cache memory is read as several types.
target_compile_options(_native PRIVATE -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall)
target_link_libraries(_native PRIVATE Threads::Threads)
install(TARGETS _native LIBRARY DESTINATION warmline/backends/native)
