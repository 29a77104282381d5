"""vLLM's way to name an adapter in a call."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    """Loads `lora_path` under `lora_name` when it is first used. The id has no use here."""

    lora_name: str
    lora_int_id: int = 0
    lora_path: str = ""
