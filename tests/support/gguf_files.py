"""Small GGUFs, written by the `gguf` package under its own names for transformers' tensors.

tests/long/test_gguf_families.py checks the same families on what llama.cpp's converter writes.
"""

import json
import re
from collections import defaultdict

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

import tiny

ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
KEYS = {
    "block_count": "num_hidden_layers n_layer",
    "context_length": "max_position_embeddings n_positions",
    "embedding_length": "hidden_size n_embd",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "feed_forward_length": "intermediate_size n_inner",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.rope_pattern": "no_rope_layers",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_weights_norm": "norm_topk_prob",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
# Names that the converter changes before it looks them up.
RENAMED = {
    r"\.dt_bias$": ".dt_proj.bias",
    r"(layer_scalar|experts\.\w+_proj)$": r"\1.weight",
    r"^mtp\.layers\.0": "model.layers.MTP",
    r"^mtp\.fc": "blk.MTP.nextn.eh_proj",
    r"^mtp\.pre_fc_norm_(.)\w+": r"blk.MTP.nextn.\1norm",
    r"^mtp\.norm": "blk.MTP.nextn.shared_head_norm",
    r"model\.(layers\.\d+)\.block_sparse_moe\.experts": r"\1.feed_forward.experts",
}
GEMMA4_SCALES = {"scale": "ffn_gate_inp.scale", "per_expert_scale": "ffn_down_exps.scale"}


class Contents:
    """Of a GGUF, to change before it is written."""

    def __init__(self, folder):
        self.folder, self.config = folder, json.loads((folder / "config.json").read_text())
        self.architecture = ARCHITECTURES.get(kind := self.config["model_type"], kind)
        self.originals = load_file(folder / "model.safetensors")
        self.tensors = self.arranged(self.originals)
        self.keys = {f"{self.architecture}.{k}": v for k, v in self._own_keys().items()}

    def write(self, file, kind="F32", **options):
        """Matrices that are not whole blocks stay float32."""
        writer = gguf.GGUFWriter(file, self.architecture, **options)
        add_vocabulary(writer, self.folder)
        for key, value in self.keys.items():
            writer.kv_data[0].pop(key, None)
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, values in self.tensors.items():
            writer.add_tensor(name, *_stored(values, kind))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return file

    def save_decoded(self, folder, kind):
        """The checkpoint as the GGUF has it. Numbered weights show where each one is stored."""
        flat = np.concatenate([values.ravel() for values in self.originals.values()])
        ends = np.cumsum([values.size for values in self.originals.values()])

        def shaped(flat):
            pairs = zip(self.originals.items(), np.split(flat, ends[:-1]), strict=True)
            return {name: part.reshape(values.shape) for (name, values), part in pairs}

        with np.errstate(over="ignore"):
            numbers = self.arranged(shaped(np.arange(len(flat), dtype=float)))
        for name, values in self.tensors.items():
            stored, _, ggml_type = _stored(values, kind)
            if ggml_type.name != "F32":
                flat[numbers[name].astype(int)] = gguf.dequantize(stored, ggml_type)
        folder.mkdir()
        save_file(shaped(flat), folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(self.config))
        return folder

    def arranged(self, tensors):
        layers = self.config.get("num_hidden_layers") or self.config["n_layer"]
        architecture = next(a for a, n in gguf.MODEL_ARCH_NAMES.items() if n == self.architecture)
        names, experts, found = (
            gguf.get_tensor_name_map(architecture, layers + 1),
            defaultdict(dict),
            {},
        )
        for name, values in tensors.items():
            values = self._transformed(name, values)
            for pattern, replacement in RENAMED.items():
                name = re.sub(pattern, replacement.replace("MTP", str(layers)), name)
            if scale := re.search(r"(\d+)\.router\.(\w*scale)", name):
                found[f"blk.{scale[1]}.{GEMMA4_SCALES[scale[2]]}"] = values
            elif expert := re.fullmatch(r"(.*experts)\.(\d+)(.*)", name):
                experts[expert[1] + expert[3]][int(expert[2])] = values
            else:
                found[names.get_name(name, (".weight", ".bias")) or name] = values
        for name, each in experts.items():
            found[names.get_name(name, (".weight",))] = np.stack([each[i] for i in sorted(each)])
        return found

    def _transformed(self, name, values):
        config, architecture = self.config, self.architecture
        if architecture in ("llama", "smollm3") and re.search(r"[qk]_proj", name):
            halves = values.reshape(-1, 2, config["head_dim"] // 2, *values.shape[1:])
            return halves.swapaxes(1, 2).reshape(values.shape)
        if architecture == "gpt2" and re.search(r"\.c_\w+\.weight", name):
            return values.T
        if "linear_attn" in name and ".norm." not in name:
            values = -np.exp(values) if "A_log" in name else values.squeeze()
            return self._dealt(values.T).T if "out_proj" in name else self._dealt(values, name)
        adds_one = architecture.startswith(("gemma3", "qwen35")) and "linear_attn" not in name
        return values + 1 if adds_one and "norm" in name else values

    def _dealt(self, values, name=""):
        """The first value head of each key head, then the second of each, and so on."""
        key_heads, heads = (self.config[f"linear_num_{kind}_heads"] for kind in ("key", "value"))
        first = (
            2 * key_heads * self.config["linear_key_head_dim"] * bool(re.search("qkv|conv", name))
        )
        own, each = np.split(values[first:], heads), heads // key_heads
        return np.concatenate(
            [values[:first], *(h for turn in range(each) for h in own[turn::each])]
        )

    def _own_keys(self):
        config, kinds = self.config, self.config.get("layer_types", [])
        keys = {k: config[f] for k, fields in KEYS.items() for f in fields.split() if f in config}
        rope = config.get("rope_parameters", {})
        keys["rope.freq_base"] = (rope := rope.get("full_attention", rope)).get("rope_theta")
        if share := rope.get("partial_rotary_factor"):
            keys["rope.dimension_count"] = int(share * config["head_dim"])
        if rope.get("rope_type") == "longrope":
            keys["rope.scaling.original_context_length"] = config[
                "original_max_position_embeddings"
            ]
            keys["rope.scaling.attn_factor"] = rope["attention_factor"]
            for length in ("long", "short"):
                self.tensors[f"rope_factors_{length}.weight"] = np.array(rope[f"{length}_factor"])
        if "linear_attention" in kinds:
            keys["attention.recurrent_layers"] = [kind == "linear_attention" for kind in kinds]
            keys["ssm.inner_size"] = keys["ssm.time_step_rank"] * config["linear_value_head_dim"]
        if "mtp.fc.weight" in self.originals:
            keys |= {"block_count": keys["block_count"] + 1, "nextn_predict_layers": 1}
        if self.architecture.startswith("gemma"):
            keys["attention.sliding_window_pattern"] = [k == "sliding_attention" for k in kinds]
        if self.architecture == "gemma4":
            keys |= self._gemma4_keys()
        return keys

    def _gemma4_keys(self):
        config, layers = self.config, range(self.config["num_hidden_layers"])
        listed = {int(index): fields for index, fields in config["per_layer_config"].items()}
        own, size = [config | listed.get(i, {}) for i in layers], listed[layers[-1]]["head_dim"]
        self.tensors["rope_freqs.weight"] = np.where(np.arange(size // 2) < size // 8, 1, 1e30)
        return {
            "attention.head_count_kv": [fields["num_key_value_heads"] for fields in own],
            "feed_forward_length": [len(self.tensors[f"blk.{i}.ffn_up.weight"]) for i in layers],
            "attention.key_length_swa": config["head_dim"],
            **dict.fromkeys(
                ("attention.key_length", "attention.value_length", "rope.dimension_count"), size
            ),
        }


def as_gguf_adapter(base, folder):
    """Each B is arranged as the base weight is. No A of a Llama's is."""
    contents = Contents(base)
    contents.keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 12.0}
    contents.tensors, saved = {}, load_file(folder / "adapter_model.safetensors")
    for key in (key for key in saved if "lora_B" in key):
        plain = key.removeprefix("base_model.model.").replace(".lora_B", "")
        ((name, up),) = contents.arranged({plain: saved[key]}).items()
        down = saved[key.replace("lora_B", "lora_A")]
        contents.tensors |= {f"{name}.lora_a": down, f"{name}.lora_b": up}
    return contents


def _stored(values, kind):
    """As `add_tensor` takes them."""
    ggml_type = gguf.GGMLQuantizationType[kind]
    if values.ndim == 1 or values.shape[-1] % 32:
        ggml_type = gguf.GGMLQuantizationType.F32
    return gguf.quantize(np.ascontiguousarray(values, np.float32), ggml_type), None, ggml_type


def add_vocabulary(writer, folder):
    """Of a tiny checkpoint's tokenizer."""
    saved = json.loads((folder / "tokenizer.json").read_text())
    texts = {id: text for text, id in saved["model"]["vocab"].items()}
    control = {token["id"]: token["content"] for token in saved["added_tokens"]}
    ids = range(json.loads((folder / "config.json").read_text())["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([control.get(id) or texts.get(id, f"[PAD{id}]") for id in ids])
    writer.add_token_types([3 if id in control else 1 if id in texts else 5 for id in ids])
    writer.add_token_merges([" ".join(pair) for pair in saved["model"]["merges"]])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(tiny.EOS)
    writer.add_chat_template(tiny.TEMPLATE)
