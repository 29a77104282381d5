"""Warmline: a fast, exact LLM inference engine. What is listed here is the public interface."""

from importlib import import_module
from typing import TYPE_CHECKING

from warmline.errors import (
    ConflictError,
    ContextLengthError,
    EngineError,
    InputError,
    LoadError,
    NotFoundError,
    StorageError,
)
from warmline.lora.request import LoRARequest
from warmline.outputs import (
    ClassificationOutput,
    CompletionOutput,
    EmbeddingOutput,
    Logprob,
    PoolingRequestOutput,
    RequestMetrics,
    RequestOutput,
    ScoringOutput,
)
from warmline.pooling_params import PoolingParams
from warmline.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncLLM",
    "AsyncSession",
    "ClassificationOutput",
    "CompletionOutput",
    "ConflictError",
    "ContextLengthError",
    "EmbeddingOutput",
    "EngineError",
    "InputError",
    "LoRARequest",
    "LoadError",
    "Logprob",
    "NotFoundError",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "Session",
    "StorageError",
    "StructuredOutputsParams",
]

if TYPE_CHECKING:
    from warmline.api.llm import LLM, AsyncLLM
    from warmline.api.session import AsyncSession, Session
else:

    def __getattr__(name: str) -> object:
        """These import the whole engine, which `__main__` does in its own order."""
        for module, kind in (("llm", "LLM"), ("session", "Session")):
            if name in (kind, f"Async{kind}"):
                return getattr(import_module(f"warmline.api.{module}"), name)
        raise AttributeError(f"module 'warmline' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
