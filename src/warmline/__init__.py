"""Warmline: a fast, exact LLM inference engine. What is listed here is the public interface."""

from warmline.api import LLM, AsyncLLM
from warmline.errors import ContextLengthError, EngineError, InputError, LoadError
from warmline.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from warmline.sampling_params import SamplingParams

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "ContextLengthError",
    "EngineError",
    "InputError",
    "LoadError",
    "Logprob",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
]
