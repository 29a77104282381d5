"""Compiles the Triton kernels for GPUs, with no GPU. As a script, it is the compiling process."""

import inspect
import json
import os
import subprocess
import sys

# The most shared memory that a thread block may have. RTX 30 and 40 cards have sm_86's.
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
TYPES = {"float": "fp", "bfloat": "bf", "int": "i", "uint": "u"}


class Launches:
    """Stands in for triton_sources, and notes each launch's types and constants."""

    def __init__(self, sources):
        self._sources, self.seen = sources, {}

    def __getattr__(self, name):
        parameters = inspect.signature(getattr(self._sources, name).fn).parameters
        return _Kernel(name, parameters, self.seen)


class _Kernel:
    def __init__(self, name, parameters, seen):
        self.name, self.parameters, self.seen = name, parameters, seen

    def __getitem__(self, grid):
        return self

    def __call__(self, *arguments, **options):
        signature, constants = {}, {}
        for name, value in zip(self.parameters, arguments, strict=True):
            if name.isupper() or value is None:
                signature[name], constants[name] = "constexpr", value
            elif isinstance(value, int | float):
                signature[name] = "fp32" if isinstance(value, float) else "i32"
            else:
                kind = str(value.dtype).removeprefix("torch.").rstrip("0123456789")
                signature[name] = f"*{TYPES[kind]}{8 * value.itemsize}"
                value.zero_() if name == "winners" else None  # they are used as indices
        launch = (self.name, signature, constants, options)
        self.seen[repr(launch)] = launch


def assert_compile_and_fit(launches, architectures, folder):
    """In another process, since this one's Triton may be set to interpret."""
    subprocess.run(
        [sys.executable, __file__, *map(str, architectures)],
        input=json.dumps(list(launches)),
        text=True,
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)},
        check=True,
    )


def main():
    import triton
    from triton.backends.compiler import GPUTarget

    from warmline.backends.torch import triton_sources

    too_large = []
    for name, signature, constants, options in json.load(sys.stdin):
        # As on a GPU, where aligned pointers let loads be pipelined through shared memory.
        pointers = (index for index, kind in enumerate(signature.values()) if "*" in kind)
        aligned = {(index,): [["tt.divisibility", 16]] for index in pointers}
        kernel = getattr(triton_sources, name)
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        for architecture in map(int, sys.argv[1:]):
            compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
            assert compiled.asm["cubin"]
            line = f"{name}, sm_{architecture}: {compiled.metadata.shared:,} bytes, {constants}"
            print(line, flush=True)
            if compiled.metadata.shared > SHARED_BYTES[architecture]:
                too_large.append(line)
    assert not too_large, too_large


if __name__ == "__main__":
    main()
