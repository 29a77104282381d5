"""The GGUF architectures, by their `general.architecture`."""

from types import MappingProxyType

from warmline.weights.sources.gguf.architectures import gemma, gpt2, llama, phi3, qwen, qwen3_5

ARCHITECTURES = MappingProxyType(
    {
        "gemma3": gemma.GEMMA3,
        "gemma4": gemma.GEMMA4,
        "gpt2": gpt2.GPT2,
        "llama": llama.LLAMA,
        "phi3": phi3.PHI3,
        "qwen2": qwen.QWEN2,
        "qwen3": qwen.QWEN3,
        "qwen35": qwen3_5.DENSE,
        "qwen35moe": qwen3_5.MOE,
        "qwen3moe": qwen.QWEN3_MOE,
        "smollm3": llama.SMOLLM3,
    }
)
