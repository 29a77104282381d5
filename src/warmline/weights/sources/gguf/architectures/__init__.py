"""The GGUF architectures, by their `general.architecture`."""

from types import MappingProxyType

from warmline.weights.sources.gguf.architectures import (
    gemma,
    gpt2,
    gpt_oss,
    granite,
    llama,
    mistral3,
    olmo,
    phi3,
    qwen,
    qwen3_5,
)

ARCHITECTURES = MappingProxyType(
    {
        "gemma2": gemma.GEMMA2,
        "gemma3": gemma.GEMMA3,
        "gemma4": gemma.GEMMA4,
        "gpt-oss": gpt_oss.GPT_OSS,
        "gpt2": gpt2.GPT2,
        "gptoss": gpt_oss.OLLAMA_GPT_OSS,
        "granite": granite.GRANITE,
        "granitemoe": granite.GRANITE,
        "llama": llama.LLAMA,
        "mistral3": mistral3.MISTRAL3,
        "olmo2": olmo.OLMO,
        "olmo3": olmo.OLMO,
        "phi3": phi3.PHI3,
        "qwen2": qwen.QWEN2,
        "qwen2moe": qwen.QWEN2_MOE,
        "qwen3": qwen.QWEN3,
        "qwen35": qwen3_5.DENSE,
        "qwen35moe": qwen3_5.MOE,
        "qwen3moe": qwen.QWEN3_MOE,
        "smollm3": llama.SMOLLM3,
    }
)
