"""A tiny model of each kind, and a team's server for them all: what the long runs share."""

import json

import encoders
import vision
from families import save_family
from gguf_files import Contents
from tuning import save_adapter

# Rows of whole blocks, or a GGUF would keep them in float32.
BLOCKS = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_attention_heads": 4}
GGUFS = {
    "gguf": ("Q4_0", "llama", {}),
    "hybrid": ("Q8_0", "qwen3_5_moe", {"linear_value_head_dim": 16, "moe_intermediate_size": 32}),
}
VISION = {"vision": "qwen3_vl", "gemma_vision": "gemma3"}  # M-RoPE, and bidirectional images
CHAT_MODELS = (*GGUFS, "mixture", *VISION)
MODELS = (*CHAT_MODELS, "embedder")
USERS = ("ada", "bob", "eve")  # the first is an admin


def save(name, folder):
    """Returns what `LLM` takes."""
    if name in GGUFS:
        kind, family, changes = GGUFS[name]
        source = save_family(family, folder / "original", **BLOCKS | changes)
        return Contents(source).write(folder / "model.gguf", kind)
    if name == "embedder":
        return encoders.save_modules(encoders.save_model("bert", folder), {"pooling_mode": "mean"})
    return vision.save(VISION[name], folder) if name in VISION else save_family("qwen3_moe", folder)


def original(model):
    """The checkpoint that peft can read."""
    return model.parent / "original" if model.suffix == ".gguf" else model


def team_config(folder):
    """Saves every model, and an adapter named `tuned`. Returns the server's config file."""
    models = {name: {"model": str(save(name, folder / name))} for name in MODELS}
    adapter = save_adapter(folder / "gguf/original", folder / "adapters/tuned")
    models["gguf"]["lora_modules"] = {"tuned": str(adapter)}
    models["hybrid"]["keep_alive"] = 0  # so that one model keeps coming and going
    users = {user: {"key": f"key-of-{user}", "admin": user == USERS[0]} for user in USERS}
    config = {"models": models, "users": users, "state_dir": str(folder / "state")}
    (folder / "team.yaml").write_text(json.dumps(config))
    return folder / "team.yaml"


def signed(user):
    return {"authorization": f"Bearer key-of-{user}"}
