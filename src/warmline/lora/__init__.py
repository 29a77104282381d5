"""Where vLLM keeps its names for adapters."""
