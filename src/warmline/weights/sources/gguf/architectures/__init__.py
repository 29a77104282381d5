"""The GGUF architectures, by their `general.architecture`."""

from types import MappingProxyType

from warmline.weights.sources.gguf.architectures import (
    deepseek,
    gemma,
    glm,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mamba2,
    mistral3,
    olmo,
    phi3,
    qwen,
    qwen3_5,
    qwen3_next,
)

ARCHITECTURES = MappingProxyType(
    {
        "deepseek2": deepseek.DEEPSEEK2,
        "gemma2": gemma.GEMMA2,
        "gemma3": gemma.GEMMA3,
        "gemma4": gemma.GEMMA4,
        "glm4": glm.GLM4,
        "glm4moe": glm.GLM4_MOE,
        "gpt-oss": gpt_oss.GPT_OSS,
        "gpt2": gpt2.GPT2,
        "gptoss": gpt_oss.OLLAMA_GPT_OSS,
        "granite": granite.GRANITE,
        "granitehybrid": mamba2.GRANITE_HYBRID,
        "granitemoe": granite.GRANITE,
        "lfm2": lfm2.DENSE,
        "lfm2moe": lfm2.MOE,
        "llama": llama.LLAMA,
        "mistral3": mistral3.MISTRAL3,
        "nemotron_h": mamba2.NEMOTRON_H,
        "nemotron_h_moe": mamba2.NEMOTRON_H,
        "olmo2": olmo.OLMO,
        "olmo3": olmo.OLMO,
        "phi3": phi3.PHI3,
        "qwen2": qwen.QWEN2,
        "qwen2moe": qwen.QWEN2_MOE,
        "qwen3": qwen.QWEN3,
        "qwen35": qwen3_5.DENSE,
        "qwen35moe": qwen3_5.MOE,
        "qwen3moe": qwen.QWEN3_MOE,
        "qwen3next": qwen3_next.QWEN3_NEXT,
        "smollm3": llama.SMOLLM3,
    }
)
