"""Tiny random vision-language checkpoints, pictures, and transformers' answers to them."""

import base64
import io
import json

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

import tiny

TEXT = {
    "vocab_size": 440,
    "hidden_size": 72,
    "intermediate_size": 150,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 5,
}
TOWER = {"hidden_size": 48, "intermediate_size": 70, "patch_size": 4}
SIGLIP = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32}
QWEN = TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 72}
QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2500}}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 3]}
LOCAL = {"sliding_window": 12, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
IMAGE_TOKEN = 400  # the first that is added to the tiny tokenizer
# By model_type: its config, its image processor and that one's settings, and its tokens.
MODELS = {
    "idefics3": (
        {"text_config": TEXT | {"model_type": "llama"}, "vision_config": SIGLIP, "scale_factor": 2},
        ("Idefics3", {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}),
        ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"],
    ),
    "gemma3": (
        {
            "text_config": TEXT | LOCAL | {"head_dim": 20},
            "vision_config": SIGLIP | {"vision_use_head": False},
            "mm_tokens_per_image": 16,
        },
        ("Gemma3", {"size": {"height": 32, "width": 32}}),
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    ),
    "gemma4": (
        {
            "text_config": TEXT
            | LOCAL
            | {
                "head_dim": 20,
                "global_head_dim": 24,
                "hidden_size_per_layer_input": 8,
                "vocab_size_per_layer_input": 440,
                "use_bidirectional_attention": "vision",
            },
            "vision_config": TOWER
            | {
                "num_hidden_layers": 2,
                "num_attention_heads": 2,
                "num_key_value_heads": 2,
                "head_dim": 24,
                "pooling_kernel_size": 2,
                "position_embedding_size": 160,
                "use_clipped_linears": True,
                "standardize": True,
            },
        },
        ("Gemma4", {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}),
        ["<|image|>", "<|image>", "<image|>"],
    ),
    "mistral3": (
        {
            "text_config": TEXT | {"model_type": "mistral", "sliding_window": None},
            "vision_config": SIGLIP
            | {"model_type": "pixtral", "image_size": 48, "num_hidden_layers": 3},
        },
        ("Pixtral", {"patch_size": {"height": 8, "width": 8}, "size": {"longest_edge": 48}}),
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
    ),
    "qwen2_5_vl": (
        {
            "text_config": TEXT | {"rope_parameters": MROPE},
            "vision_config": QWEN | {"window_size": 24, "fullatt_block_indexes": [1]},
        },
        ("Qwen2VL", QWEN_PIXELS),
        QWEN_TOKENS,
    ),
    "qwen3_vl": (
        {
            "text_config": TEXT | {"head_dim": 18, "rope_parameters": MROPE},
            "vision_config": QWEN
            | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]},
        },
        ("Qwen2VL", QWEN_PIXELS),
        QWEN_TOKENS,
    ),
    "qwen3_5": (
        {
            "text_config": TEXT
            | {
                "head_dim": 36,
                "rope_parameters": MROPE | {"partial_rotary_factor": 0.5},
                "layer_types": ["linear_attention", "full_attention", "full_attention"],
                "linear_num_key_heads": 2,
                "linear_num_value_heads": 2,
                "linear_key_head_dim": 16,
                "linear_value_head_dim": 16,
            },
            "vision_config": QWEN | {"num_position_embeddings": 25},
        },
        ("Qwen2VL", QWEN_PIXELS),
        QWEN_TOKENS,
    ),
}


def save(name, folder):
    fields, (processor, settings), tokens = MODELS[name]
    key = "image_token_index" if name in ("gemma3", "mistral3") else "image_token_id"
    fields = json.loads(json.dumps(fields))  # transformers edits what it is given
    config = transformers.AutoConfig.for_model(name, **fields, **{key: IMAGE_TOKEN})
    tiny.save(folder, _make, config)
    tiny.add_tokens(folder, tokens)
    assert token_ids(folder, tokens[0]) == [IMAGE_TOKEN]
    getattr(transformers, f"{processor}ImageProcessorPil")(**settings).save_pretrained(folder)
    return folder


def _make(config):
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, buffer in model.named_buffers():  # Gemma 4 leaves these for training to set
        for suffix, value in {"_min": -2, "_max": 2, "std_bias": 0, "std_scale": 1}.items():
            if name.endswith(suffix):
                buffer.fill_(value)
    return model


def token_ids(folder, text):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def picture(seed, width=50, height=37):
    """Smooth enough to survive resizing, and different everywhere."""
    coarse = np.random.default_rng(seed).integers(256, size=(7, 9, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def file_of(image, format="PNG", **settings):
    image.save(file := io.BytesIO(), format, **settings)
    return file.getvalue()


def url_of(image):
    data = image if isinstance(image, bytes) else file_of(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asked(*parts):
    """A user's message, from texts, and from images or their files."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": url_of(part)}}
        for part in parts
    ]
    return {"role": "user", "content": content}


def reference_logprobs(name, folder, tokens, images):
    """transformers' own, at each position. It checks the number of image tokens too."""
    kind = getattr(transformers, f"{MODELS[name][1][0]}ImageProcessorPil")
    given = [images] if name == "idefics3" else images
    inputs = dict(kind.from_pretrained(folder)(given, return_tensors="pt"))
    inputs = {k: v for k, v in inputs.items() if not k.startswith("num_")}
    ids = torch.tensor([tokens])
    if name not in ("idefics3", "mistral3"):
        types = "token_type_ids" if name == "gemma3" else "mm_token_type_ids"
        inputs[types] = (ids == IMAGE_TOKEN).long()
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(input_ids=ids, **inputs).logits[0].log_softmax(1)
