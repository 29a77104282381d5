"""Tiny encoders, classifiers and embedding decoders, and what transformers makes of them."""

import json

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny
from warmline.inputs.calibration_text import DOCUMENT

# No width is a multiple of 16, so every kernel's tail runs.
SHAPE = {"hidden_size": 72, "num_hidden_layers": 2, "num_attention_heads": 3}
BERT = SHAPE | {"intermediate_size": 150, "max_position_embeddings": 400}
SLIDING, FULL = "sliding_attention", "full_attention"
ENCODERS = {
    "bert": ("bert", BERT | {"pad_token_id": 0}),
    "xlm-roberta": ("xlm-roberta", BERT | {"pad_token_id": 0, "type_vocab_size": 1}),
    "distilbert": (
        "distilbert",
        {"dim": 72, "hidden_dim": 150, "n_layers": 2, "n_heads": 3, "max_position_embeddings": 400},
    ),
    "mpnet": ("mpnet", BERT),
    "modernbert": (
        "modernbert",
        BERT | {"local_attention": 38, "pad_token_id": 0, "classifier_pooling": "mean"},
    ),
    "nomic_bert": ("nomic_bert", BERT),
    "embeddinggemma": (
        "gemma3_text",
        tiny.LLAMA
        | {
            "use_bidirectional_attention": True,
            "query_pre_attn_scalar": 20,
            "sliding_window": 74,
            "layer_types": [SLIDING, FULL],
        },
    ),
}
MODELS = ENCODERS | {"qwen3": ("qwen3", tiny.LLAMA | {"pad_token_id": 0})}
# The longest passes a block of queries, and several of keys.
TEXTS = ["Tides", DOCUMENT[:90], DOCUMENT[100:420], DOCUMENT[:800], "Grüße 🙂"]


def save_model(name, folder, labels=0, **fields):
    model_type, own = MODELS[name]
    fields = {"vocab_size": tiny.VOCABULARY} | own | fields
    config = transformers.AutoConfig.for_model(model_type, **fields, num_labels=labels or 2)
    kind = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel
    tiny.save(folder, kind.from_config, config)
    if name != "qwen3":
        _save_wordpiece(folder)
    return folder


def _save_wordpiece(folder):
    """Ids 0 and 1 are never written, since RoBERTa and MPNet give padding no position."""
    special = ["[PAD]", "[MASK]", "[UNK]", "[CLS]", "[SEP]"]
    letters = sorted(set(DOCUMENT.lower()) - set(" \n"))
    words = sorted({word for word in DOCUMENT.lower().split() if word.isascii() and word.isalpha()})
    tokens = list(dict.fromkeys([*special, *letters, *(f"##{c}" for c in letters), *words]))
    vocabulary = {token: id for id, token in enumerate(tokens[: tiny.VOCABULARY])}
    tokenizers.BertWordPieceTokenizer(vocabulary).save(str(folder / "tokenizer.json"))
    settings = {f"{token[1:-1].lower()}_token": token for token in special}
    settings |= {"tokenizer_class": "BertTokenizer"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def save_modules(folder, pooling, dense=(), normalize=True, **settings):
    """As sentence-transformers does. `dense` has each layer's inputs, outputs and activation."""
    configs = [("Transformer", None), ("Pooling", pooling)]
    for inputs, outputs, activation in dense:
        function = f"torch.nn.modules.activation.{activation}"
        shape = {"in_features": inputs, "out_features": outputs, "bias": activation != "Identity"}
        configs.append(("Dense", shape | {"activation_function": function}))
    modules = []
    for index, (kind, config) in enumerate(configs + [("Normalize", None)] * normalize):
        path = f"{index}_{kind}" if index else ""
        modules.append({"idx": index, "name": str(index), "path": path})
        modules[-1]["type"] = f"sentence_transformers.models.{kind}"
        if config:
            (folder / path).mkdir()
            (folder / path / "config.json").write_text(json.dumps(config))
        if kind == "Dense":
            linear = torch.nn.Linear(config["in_features"], config["out_features"], config["bias"])
            weights = {f"linear.{name}": t for name, t in linear.state_dict().items()}
            save_file(weights, folder / path / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    return folder


def dense_layer(folder, path, x):
    weights = load_file(folder / path / "model.safetensors")
    return x @ weights["linear.weight"].numpy().T + np.asarray(weights.get("linear.bias", 0))


def load(folder, classifier=False):
    kind = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModel
    return kind.from_pretrained(folder, dtype=torch.float32).eval()


@torch.no_grad()
def hidden_states(model, ids):
    return model(input_ids=torch.tensor([ids])).last_hidden_state[0].numpy()


def vectors(outputs):
    return np.array([output.outputs.embedding for output in outputs], np.float32)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)
