"""Tensor parallelism: a group of ranks, each a backend in a process, is itself a backend."""
