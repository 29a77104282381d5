"""The CPU backend: a program lowered once, and replayed by C++ kernels."""
