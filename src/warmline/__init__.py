"""Warmline: a fast, exact LLM inference engine. What is listed here is the public interface."""

from warmline.api.llm import LLM, AsyncLLM
from warmline.api.session import AsyncSession, Session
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
from warmline.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from warmline.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncLLM",
    "AsyncSession",
    "CompletionOutput",
    "ConflictError",
    "ContextLengthError",
    "EngineError",
    "InputError",
    "LoRARequest",
    "LoadError",
    "Logprob",
    "NotFoundError",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
    "Session",
    "StorageError",
    "StructuredOutputsParams",
]
