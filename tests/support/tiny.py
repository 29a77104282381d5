"""Small random checkpoints, written by transformers."""

import json

import tokenizers
import torch
import transformers

from warmline.inputs.calibration_text import DOCUMENT

VOCABULARY = 403  # not a whole number of panels, and more than the tokenizer has
EOS = 1
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": EOS, "pad_token_id": None}
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# No width is a multiple of 16, so every kernel's tail runs.
LLAMA = {
    "hidden_size": 72,
    "intermediate_size": 150,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 512,
}
GPT2 = {"n_embd": 72, "n_layer": 2, "n_head": 3, "n_positions": 512}


def save_llama(folder, *, shard_size="1GB", **fields):
    return _save(folder, transformers.LlamaConfig, LLAMA | fields, shard_size)


def save_gpt2(folder, **fields):
    return _save(folder, transformers.GPT2Config, GPT2 | fields, "1GB")


def _save(folder, config_class, fields, shard_size):
    config = config_class(**TOKENS | fields)
    return save(folder, transformers.AutoModelForCausalLM.from_config, config, shard_size)


def save(folder, make, config, shard_size="1GB"):
    torch.manual_seed(0)
    model = make(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():  # fresh norms and biases are ones and zeros
            if tensor.is_floating_point() and (
                name != "lm_head.weight" or not config.tie_word_embeddings
            ):
                tensor.add_(0.15 * torch.randn_like(tensor))
    model.save_pretrained(folder, max_shard_size=shard_size)

    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        [DOCUMENT], 400, 1, show_progress=False, special_tokens=["<|start|>", "<|end|>"]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<|start|>", "eos_token": "<|end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def edit_json(file, **fields):
    """Sets fields, and removes those that are None."""
    merged = json.loads(file.read_text()) | fields
    file.write_text(json.dumps({name: v for name, v in merged.items() if v is not None}))


def add_tokens(folder, markers):
    """As special ones. There is room for three."""
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    library.add_special_tokens(markers)
    library.save(str(folder / "tokenizer.json"))


def random_tokens(random, length):
    return [random.randrange(2, VOCABULARY) for _ in range(length)]
