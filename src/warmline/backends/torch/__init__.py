"""The same programs in PyTorch: on a GPU with Triton kernels and CUDA graphs, or on a CPU."""
