"""Writes a GGUF of random weights at a published model's widths, which llama.cpp loads too.

    python benchmarks/random_gguf.py qwen3-30b-a3b mixture4.Q4_K_M.gguf --layers 4

Tensors have the types of the model's usual file: Q4_K_M's mix, or gpt-oss's Q8_0 and MXFP4. Their
blocks are drawn already quantised, so writing is as fast as the disk. With fewer layers, the
vocabulary shrinks in proportion, so that the LM head keeps its share of the work.

Each layer adds little to the residual stream, so a token's routing depends on its own embedding
and is spread over all the experts. tests/long/test_random_gguf.py checks that with llama.cpp.
"""

import argparse
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from tokenizers.pre_tokenizers import ByteLevel

POOL_BLOCKS = 262_139  # a prime, so that a matrix's rows don't repeat when its blocks do
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    vocabulary: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int  # of each expert, if it has any
    experts: int = 0
    top_k: int = 0


SHAPES = {
    "qwen3-4b": Shape("qwen3", 36, 151_936, 2560, 32, 8, 128, 9728),
    "qwen3-30b-a3b": Shape("qwen3moe", 48, 151_936, 2048, 32, 4, 128, 768, 128, 8),
    "gpt-oss-20b": Shape("gpt-oss", 24, 201_088, 2880, 64, 8, 64, 2880, 32, 4),
}


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: Type = Type.F32
    deviation: float | None = None  # None for a norm, which is all ones


def write(file: Path, shape: Shape, layers: int) -> None:
    vocabulary = math.ceil(shape.vocabulary * layers / shape.layers / 128) * 128
    writer, random = gguf.GGUFWriter(file, shape.architecture), np.random.default_rng(0)
    _add_metadata(writer, shape, layers)
    _add_vocabulary(writer, vocabulary)
    tensors = [*_tensors(shape, layers, vocabulary)]
    for tensor in tensors:
        stored = gguf.quant_shape_to_byte_shape(tensor.shape, tensor.type)
        writer.add_tensor_info(
            tensor.name, stored, np.dtype(np.uint8), math.prod(stored), tensor.type
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors:
        writer.write_tensor_data(_values(tensor, random))
    writer.close()


def _add_metadata(writer: gguf.GGUFWriter, shape: Shape, layers: int) -> None:
    writer.add_name("random weights")
    writer.add_block_count(layers)
    writer.add_context_length(40_960)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.mlp * max(1, shape.top_k))
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.top_k)
        writer.add_expert_feed_forward_length(shape.mlp)
    if shape.architecture == "gpt-oss":
        writer.add_sliding_window(128)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_MXFP4_MOE)
    else:
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """Byte-level BPE: every byte, then words of two to four letters."""
    letters, alphabet = "abcdefghijklmnopqrstuvwxyz", sorted(ByteLevel.alphabet())
    spelled = ("".join(word) for length in (2, 3, 4) for word in product(letters, repeat=length))
    words = [*islice(spelled, size - len(alphabet) - len(SPECIAL_TOKENS))]
    ordinary = len(alphabet) + len(words)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(alphabet + words + SPECIAL_TOKENS)
    writer.add_token_types(
        [gguf.TokenType.NORMAL] * ordinary + [gguf.TokenType.CONTROL] * len(SPECIAL_TOKENS)
    )
    writer.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
    writer.add_bos_token_id(ordinary)
    writer.add_eos_token_id(size - 1)
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHATML)


def _tensors(shape: Shape, layers: int, vocabulary: int) -> Iterator[Tensor]:
    hidden, is_gpt_oss = shape.hidden, shape.architecture == "gpt-oss"
    usual, finer = (Type.Q8_0, Type.Q8_0) if is_gpt_oss else (Type.Q4_K, Type.Q6_K)
    is_tied, branch = not shape.experts, 0.2 / math.sqrt(layers)

    def linear(name: str, size: tuple[int, ...], type: Type, gain: float = 1) -> Iterator[Tensor]:
        yield Tensor(f"{name}.weight", size, type, gain / math.sqrt(size[-1]))
        if is_gpt_oss and name != "output":
            yield Tensor(f"{name}.bias", size[:-1], deviation=gain / 100)

    yield Tensor("token_embd.weight", (vocabulary, hidden), finer if is_tied else usual, 1)
    for layer in range(layers):
        at, eighth = f"blk.{layer}", layers // 8
        # llama-quantize's rule for Q4_K_M: the outer eighths, and every third layer between.
        is_finer = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
        sensitive = finer if is_finer else usual
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        yield Tensor(f"{at}.attn_norm.weight", (hidden,))
        yield from linear(f"{at}.attn_q", (queries, hidden), usual)
        yield from linear(f"{at}.attn_k", (keys, hidden), usual)
        yield from linear(f"{at}.attn_v", (keys, hidden), sensitive)
        yield from linear(f"{at}.attn_output", (hidden, queries), usual, branch)
        if is_gpt_oss:
            yield Tensor(f"{at}.attn_sinks.weight", (shape.heads,), deviation=1)
            yield Tensor(f"{at}.post_attention_norm.weight", (hidden,))
        else:
            yield Tensor(f"{at}.attn_q_norm.weight", (shape.head_size,))
            yield Tensor(f"{at}.attn_k_norm.weight", (shape.head_size,))
            yield Tensor(f"{at}.ffn_norm.weight", (hidden,))
        stack, suffix = ((shape.experts,), "_exps") if shape.experts else ((), "")
        if shape.experts:
            yield from linear(f"{at}.ffn_gate_inp", (shape.experts, hidden), Type.F32)
        wide, narrow = (Type.MXFP4, Type.MXFP4) if is_gpt_oss else (usual, sensitive)
        yield from linear(f"{at}.ffn_gate{suffix}", (*stack, shape.mlp, hidden), wide)
        yield from linear(f"{at}.ffn_up{suffix}", (*stack, shape.mlp, hidden), wide)
        yield from linear(f"{at}.ffn_down{suffix}", (*stack, hidden, shape.mlp), narrow, branch)
    yield Tensor("output_norm.weight", (hidden,))
    if not is_tied:
        yield from linear("output", (vocabulary, hidden), finer)


def _values(tensor: Tensor, random: np.random.Generator) -> NDArray[Any]:
    if tensor.deviation is None:
        return np.ones(tensor.shape, np.float32)
    if tensor.type == Type.F32:
        return random.normal(0, tensor.deviation, tensor.shape).astype(np.float32)
    count = math.prod(tensor.shape) // gguf.GGML_QUANT_SIZES[tensor.type][0]
    first = random.integers(POOL_BLOCKS)
    return _repeated_pool(tensor.type, tensor.deviation, count)[first : first + count]


@functools.cache
def _repeated_pool(type: Type, deviation: float, count: int) -> NDArray[np.uint8]:
    """Random blocks, whose weights have a mean of 0 and about this standard deviation.

    There are enough for a tensor of `count` to start anywhere in the pool, so none is copied.
    """
    size = (POOL_BLOCKS, gguf.GGML_QUANT_SIZES[type][1])
    blocks = np.random.default_rng(int(type)).integers(256, size=size, dtype=np.uint8)

    def set_scale(scale: float) -> None:
        halves = np.array([scale, 7.5 * scale], np.float16).view(np.uint8)
        if type == Type.Q4_K:  # d and dmin, for weights of d * sub-scale * (q - 7.5)
            blocks[:, :4] = halves
        elif type == Type.Q6_K:
            blocks[:, -2:] = halves[:2]
        elif type == Type.Q8_0:
            blocks[:, :2] = halves[:2]
        else:  # MXFP4: a power of two
            blocks[:, 0] = 127 + round(math.log2(scale))

    if type == Type.Q4_K:  # each sub-block's 6-bit minimum equals its scale
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = blocks[:, 12:16] % 16 * 17
    if type == Type.Q8_0:  # llama.cpp's kernels count on no weight being -128
        blocks[blocks == 128] = 0
    set_scale(1)
    set_scale(deviation / gguf.dequantize(blocks[:1000], type).std())
    return np.resize(blocks, (POOL_BLOCKS + count, size[1]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("file", type=Path)
    parser.add_argument("--layers", type=int, help="default: all")
    arguments = parser.parse_args()
    chosen = SHAPES[arguments.shape]
    write(arguments.file, chosen, arguments.layers or chosen.layers)
