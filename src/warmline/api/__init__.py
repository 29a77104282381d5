"""The Python interface."""

from warmline.api.llm import LLM, AsyncLLM

__all__ = ["LLM", "AsyncLLM"]
