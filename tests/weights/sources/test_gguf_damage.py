"""A GGUF that is damaged, or asks for what is not implemented, gets a quick error that names it."""

import random
import struct

import numpy as np
import pytest

from checks import cheaply
from gguf_files import Contents
from warmline import LoadError
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options
from warmline.weights.sources.gguf import header
from warmline.weights.sources.gguf.header import CutShort, parse_header


@pytest.fixture(scope="module")
def saved(llama, tmp_path_factory):
    return Contents(llama).write(tmp_path_factory.mktemp("gguf") / "model").read_bytes()


def load(file):
    plan = ModelPlan(file, Options(dtype="float32"))
    plan.tokenizer.encode("Some text.")
    for tensor in plan.program.tensors:
        plan.checkpoint.read(tensor)
    return plan


def assert_refused(file, message):
    with cheaply(), pytest.raises(LoadError, match=message):
        load(file)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", "qwen4", "'qwen4', which is not supported. The nearest is qwen"),
        ("general.type", "mmproj", "vision projector"),
        ("general.alignment", 48, "48 is not a power of two"),
        ("general.sampling.top_p", 7.0, "top_p"),
        ("tokenizer.ggml.pre", "klingon", "'klingon', which is not known"),
        ("tokenizer.ggml.pre", None, "'default', which is not known"),
        ("tokenizer.ggml.model", "rwkv", "of the kind 'rwkv'"),
        ("tokenizer.ggml.merges", ["no such"], "merges don't fit"),
        ("tokenizer.ggml.tokens", [1, 2], "tokens must be a list of str"),
        ("tokenizer.ggml.normalizer.lowercase", True, "lowercase, which is not supported"),
        ("prism.hadamard.version", 1, "Hadamard"),
        ("split.count", 3, "must keep their names"),
        ("llama.attention.clamp_kqv", 8.0, r"llama\.attention\.clamp_kqv = 8\.0: it may change"),
        ("llama.attention.causal", False, "causal = False"),
        ("llama.attention.value_length", 10, "value_length = 10"),
        ("llama.attention.head_count_kv", [2, 3], r"head_count_kv = \[2, 3\]"),
        ("llama.rope.scaling.type", "spiral", "'spiral'"),
        ("llama.embedding_length", "wide", "embedding_length = 'wide'"),
        ("llama.context_length", None, r"lacks llama\.context_length"),
        ("llama.block_count", 10**9, "from 1 to 1,024"),
        ("llama.block_count", 3, r"lacks the tensor blk\.2\."),
        ("llama.block_count", 1, r"no use for.* blk\.1\."),
        ("llama.feed_forward_length", 149, r"ffn_gate\.weight has the shape \[150, 72\]"),
        ("llama.attention.head_count_kv", 5, "^the GGUF's metadata.* num_key_value_heads = 5"),
        ("llama.rope.freq_base", -1.0, "^the GGUF's metadata.* rope_theta = -1"),
        ("llama.attention.head_count", 4, r"attn_(q|output)\.weight"),
    ],
)
def test_a_key_that_cannot_be_followed_is_named(key, value, message, llama, tmp_path):
    contents = Contents(llama)
    contents.keys[key] = value
    assert_refused(contents.write(tmp_path / "model"), message)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("blk.0.attn_q.scale", np.ones(1), r"no use for.* blk\.0\.attn_q\.scale"),
        ("blk.0.attn_q.weight", np.ones((140, 72)), r"no use for.* blk\.0\.attn_q\.weight"),
        ("output_norm.weight", np.full(72, np.nan), r"output_norm\.weight .* not finite"),
        ("rope_freqs.weight", -np.ones(10), "positive numbers"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(name, values, message, llama, tmp_path):
    contents = Contents(llama)
    contents.tensors[name] = values
    assert_refused(contents.write(tmp_path / "model"), message)


def test_an_absurd_count_of_experts_is_named(family_folder, tmp_path):
    contents = Contents(family_folder("mixtral"))
    contents.keys |= {"llama.expert_count": 4096, "llama.block_count": 1024}
    assert_refused(contents.write(tmp_path / "model"), "expert_count = 4096")


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "empty"), (b"<!doctype html>", "doctype.*web page"), (b"version https:", "Git LFS")],
)
def test_what_a_failed_download_leaves_is_named(data, message, tmp_path):
    (tmp_path / "model.gguf").write_bytes(data)
    assert_refused(tmp_path / "model.gguf", message)


TENSOR, TOKENS = b"output_norm.weight", b"tokenizer.ggml.tokens"


@pytest.mark.parametrize(
    ("after", "skipped", "code", "value", "message"),
    [
        (b"GGUF", 0, "I", 1, "version 1"),
        (b"GGUF", 0, "I", 3 << 24, "big-endian"),
        (b"GGUF", 4, "Q", header.MAX_TENSORS + 1, "131,073 tensors"),
        (b"GGUF", 12, "Q", 2**63, "keys, and the limit"),
        (b"GGUF", 20, "Q", 2**40, "bytes in a name"),
        (TOKENS, 0, "I", 77, "unknown value type 77"),
        (TOKENS, 4, "I", 9, "unknown value type 9"),
        (TOKENS, 8, "Q", header.MAX_ARRAY_ITEMS + 1, "items in tokenizer.ggml.tokens"),
        (TOKENS, 16, "Q", 2**64 - 1, "its header claims"),
        (TENSOR, 0, "I", 2**31, "axes"),
        (TENSOR, 4, "Q", 2**62, r"cut short or damaged.* output_norm\.weight"),
        (TENSOR, 4, "Q", 0, r"the shape \[0\]"),
        (TENSOR, 12, "I", 4, "GGML type 4, which is not supported"),
        (TENSOR, 12, "I", 12, "not whole blocks of q4_k"),
        (TENSOR, 16, "Q", 2**60, "cut short or damaged"),
        (TENSOR, 16, "Q", 33, "misaligned"),
        (TENSOR, 16, "Q", 32, "overlaps"),
    ],
)
def test_an_absurd_number_is_named(after, skipped, code, value, message, saved, tmp_path):
    data = bytearray(saved)
    struct.pack_into(f"<{code}", data, data.index(after) + len(after) + skipped, value)
    (tmp_path / "model").write_bytes(data)
    assert_refused(tmp_path / "model", message)


def test_a_cut_file_is_refused_wherever_it_ends(saved, tmp_path):
    size = parse_header(saved).size
    for end in range(4, size - 32, 37):
        with pytest.raises(CutShort):
            parse_header(saved[:end])
    for end in (4, 1000, size, len(saved) - 100):
        (tmp_path / "model").write_bytes(saved[:end])
        assert_refused(tmp_path / "model", "cut short")


def test_noise_in_a_header_gives_a_model_or_a_load_error(any_seed, saved, tmp_path, counts):
    rng, size = random.Random(any_seed), parse_header(saved).size
    # Most of a header is the vocabulary, so half of the noise goes to what follows it.
    rest = saved.index(b"tokenizer.ggml.bos_token_id")
    for trial in range(60):
        data = bytearray(saved)
        for _ in range(rng.choice([1, 1, 3])):
            at, width = rng.randrange(rng.choice([4, rest]), size), rng.choice([1, 1, 4, 8])
            noise = rng.choice([rng.randbytes(width), b"\xff" * width, bytes(width), b"\x01"])
            data[at : at + len(noise)] = noise
        (file := tmp_path / str(trial)).write_bytes(data)
        try:
            with cheaply():
                load(file)
            counts["GGUFs loaded"] += 1
        except LoadError:
            counts["GGUFs refused"] += 1
        file.unlink()
    assert counts["GGUFs refused"] > 20


def test_a_key_of_any_type_gives_a_model_or_a_load_error(any_seed, family_folder, tmp_path, counts):
    rng = random.Random(any_seed)
    contents = Contents(family_folder(["gemma4_large", "qwen3_5_moe", "mixtral"][any_seed % 3]))
    usual = dict(contents.keys)
    names = [
        "model",
        "pre",
        "token_type",
        "scores",
        "eos_token_id",
        "eos_token_ids",
        "add_bos_token",
    ]
    keys = [*usual, *(f"tokenizer.ggml.{name}" for name in names), "general.sampling.temp"]
    values = [None, 0, 1, 3, -1, 2**31 - 1, 0.5, np.inf, True, "llama", [0], [1] * 9, [0.5], ["x"]]
    for trial in range(40):
        contents.keys = usual | {rng.choice(keys): rng.choice(values)}
        try:
            with cheaply():
                ModelPlan(contents.write(tmp_path / str(trial)), Options(dtype="float32"))
            counts["GGUFs loaded"] += 1
        except LoadError:
            counts["GGUFs refused"] += 1
    assert counts["GGUFs refused"] > 10
