"""Tiny pre-quantised checkpoints, each beside a float one of its decoded weights.

The packers here go bit by bit, and share no code with the readers.
tests/long/test_quantizer_libraries.py makes the same layouts with the quantisers' own libraries.
"""

import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tiny
from families import save_family
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options

# Groups of 64 leave a short last one in down_proj.
SIZES = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4, "head_dim": 16}


def save_pair(source, folder, config, pack):
    """`pack(module, weight)` gives a module's tensors and their decoded weight, or None."""
    stored, decoded = load_file(source / "model.safetensors"), {}
    torch.manual_seed(0)
    for name, weight in sorted(stored.items()):
        module, decoded[name] = name.removesuffix(".weight"), weight
        if module.endswith(("_proj", "c_fc")) and (packed := pack(module, weight)):
            del stored[name]
            stored |= {f"{module}.{role}": tensor for role, tensor in packed[0].items()}
            decoded[name] = packed[1]
    return write_pair(source, folder, config, stored, decoded)


def write_pair(source, folder, config, stored, decoded):
    for name, tensors in (("stored", stored), ("decoded", decoded)):
        shutil.copytree(source, folder / name)
        tensors = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
        save_file(tensors, folder / name / "model.safetensors")
    tiny.edit_json(folder / "stored/config.json", quantization_config=config)
    return folder / "stored", folder / "decoded"


def assert_decodes_exactly(stored, decoded):
    """Whole, and in runs of rows that start and end within words. Returns the formats' names."""
    ours, theirs = (ModelPlan(folder, Options(dtype="float32")) for folder in (stored, decoded))
    assert not ours.checkpoint.unused
    for tensor in ours.program.tensors:
        expected = theirs.checkpoint.read(tensor)
        for rows in (slice(None), slice(3, 4), slice(5, 43)):
            if len(expected[rows]):
                np.testing.assert_array_equal(ours.checkpoint.read(tensor, rows), expected[rows])
    return {found.name for t in ours.program.tensors if (found := ours.checkpoint.format(t))}


def round_to_groups(weight, bits, size, is_symmetric, act_order=False, dtype=torch.float16):
    """Round-to-nearest. Codes are [output, input], and scales and zeros [output, group]."""
    inputs, top = weight.shape[1], 2**bits - 1
    g_idx = torch.arange(inputs) // (inputs if size == -1 else size)
    g_idx = g_idx[torch.randperm(inputs)] if act_order else g_idx
    groups = [weight[:, g_idx == group] for group in range(g_idx.max() + 1)]
    low, high = (torch.stack([end(g, 1) for g in groups], 1) for end in (torch.amin, torch.amax))
    scales = ((2 * torch.maximum(high, -low) if is_symmetric else high - low) / top).to(dtype)
    zeros = torch.full_like(low, 2 ** (bits - 1)) if is_symmetric else (-low / scales).round()
    zeros = zeros.clamp(1, top)
    codes = ((weight / scales[:, g_idx]).round() + zeros[:, g_idx]).clamp(0, top)
    decoded = (codes - zeros[:, g_idx]) * scales[:, g_idx].float()
    return SimpleNamespace(
        codes=codes.int(), scales=scales, zeros=zeros.int(), g_idx=g_idx.int(), decoded=decoded
    )


def words(codes, bits):
    """Packs each row into int32s, lowest bits first."""
    stream = (codes[..., None].long() >> torch.arange(bits) & 1).flatten(1)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[1] % 32))
    return (stream.unflatten(1, (-1, 32)) << torch.arange(32)).sum(2).int()


def gptq(module, weight, bits=4, size=32, sym=True, act_order=False, version=1):
    q = round_to_groups(weight, bits, size, sym, act_order)
    tensors = {"qweight": words(q.codes, bits).T, "scales": q.scales.T, "g_idx": q.g_idx}
    return tensors | {"qzeros": words(q.zeros.T - int(version == 1), bits)}, q.decoded


def awq(module, weight):
    def shuffled(codes):
        return words(codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    q = round_to_groups(weight, 4, 32, False)
    tensors = {"qweight": shuffled(q.codes), "qzeros": shuffled(q.zeros), "scales": q.scales.T}
    return tensors, q.decoded


def packed_int(module, weight, bits=4, size=32, sym=True, act_order=False):
    q = round_to_groups(weight, bits, size, sym, act_order, torch.bfloat16)
    tensors = {"weight_packed": words(q.codes, bits), "weight_scale": q.scales}
    tensors |= {"weight_shape": torch.tensor(weight.shape)}
    tensors |= {} if sym else {"weight_zero_point": words(q.zeros.T, bits).T}
    return tensors | ({"weight_g_idx": q.g_idx} if act_order else {}), q.decoded


def int8(module, weight):
    q = round_to_groups(weight, 8, -1, True, dtype=torch.bfloat16)
    tensors = {"weight": (q.codes - 128).to(torch.int8), "weight_scale": q.scales}
    return tensors | {"input_scale": torch.ones(1)}, q.decoded


def fp8(module, weight, block=None, role="weight_scale"):
    """`block` is the rows and inputs that share a scale, which need not divide the matrix."""
    rows, inputs = (size or whole for size, whole in zip(block, weight.shape, strict=True))
    scales = (
        torch.nn.functional.max_pool2d(weight.abs()[None], (rows, inputs), ceil_mode=True) / 448
    )
    each = scales[0][torch.arange(len(weight)) // rows][:, torch.arange(weight.shape[1]) // inputs]
    codes = (weight / each).to(torch.float8_e4m3fn)
    return {
        "weight": codes,
        role: scales[0] if any(block) else scales.squeeze(),
    }, codes.float() * each


def fp8_by_transformers(module, weight, **settings):
    owner = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config(**settings))
    made = Fp8Quantize(owner).convert({"x.weight": weight})
    tensors = {name.removeprefix("x."): tensor for name, tensor in made.items()}
    return tensors, Fp8Dequantize(owner).convert(dict(tensors))["weight"].float()


def random_mxfp4(*shape):
    """Blocks and scales, and transformers' decoding of them, for [expert, output, input]."""
    blocks = torch.randint(256, (*shape[:-1], shape[-1] // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
    return blocks, scales, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def mxfp4(module, weight):
    blocks, scales, decoded = random_mxfp4(1, *weight.shape)
    return {"weight_packed": blocks[0].flatten(1), "weight_scale": scales[0]}, decoded[0].T


def save_gpt_oss_pair(folder):
    """As its publisher stores it: each stack of experts is a tensor of blocks and one of scales."""
    source = save_family("gpt_oss", folder / "float", hidden_size=64, intermediate_size=96)
    stored, decoded = (load_file(source / "model.safetensors") for _ in range(2))
    torch.manual_seed(0)
    for name in sorted(name for name in stored if name.endswith(("gate_up_proj", "down_proj"))):
        blocks, scales, decoded[name] = random_mxfp4(*stored.pop(name).mT.shape)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return write_pair(source, folder, {"quant_method": "mxfp4"}, stored, decoded)


def by_module(**packers):
    """By the last part of a module's name. The rest stay floats."""
    return lambda module, weight: (p := packers.get(module.split(".")[-1])) and p(module, weight)


def gptq_config(**fields):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True} | fields


def compressed(*groups, **fields):
    """Each group is its format, and its weights' settings."""
    return {
        "quant_method": "compressed-tensors",
        "format": groups[0][0] if len(groups) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{index}": {"targets": ["Linear"], "weights": weights}
            | ({"format": name} if len(groups) > 1 else {})
            for index, (name, weights) in enumerate(groups)
        },
        "ignore": ["lm_head"],
    } | fields


W4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
W8 = {"num_bits": 8, "type": "int", "strategy": "channel", "symmetric": True}
F8 = W8 | {"type": "float"}
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}

CASES = {  # the config, the packer, and the formats that result
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True},
        awq,
        {"uint4_g32"},
    ),
    "gptq": (gptq_config(), gptq, {"int4_g32"}),
    "gptq act-order": (
        gptq_config(group_size=64, sym=False, desc_act=True),
        partial(gptq, size=64, sym=False, act_order=True),
        {"uint4_g64", "uint4_g32"},
    ),
    "gptq v2 3-bit": (
        gptq_config(bits=3, sym=False, desc_act=True, checkpoint_format="gptq_v2"),
        partial(gptq, bits=3, sym=False, act_order=True, version=2),
        {"uint3_g32"},
    ),
    "gptq dynamic": (
        gptq_config(
            dynamic={
                r"-:.*\.k_proj": {},
                r"+:.*\.v_proj": {"bits": 8, "group_size": -1},
                r".*\.up_proj": {"bits": 2, "sym": False},
                r".*\.down_proj": {"bits": 3},
            }
        ),
        by_module(
            q_proj=gptq,
            v_proj=partial(gptq, bits=8, size=-1),
            up_proj=partial(gptq, bits=2, sym=False),
            down_proj=partial(gptq, bits=3),
        ),
        {"int4_g32", "int8_g64", "uint2_g32", "int3_g32"},
    ),
    "w4a16": (compressed(("pack-quantized", W4)), packed_int, {"int4_g32"}),
    "w4a16 asymmetric act-order": (
        compressed(("pack-quantized", W4 | {"symmetric": False, "actorder": "group"})),
        partial(packed_int, sym=False, act_order=True),
        {"uint4_g32"},
    ),
    "w8a8": (
        compressed(("int-quantized", W8), sparsity_config={"format": "dense"}, transform_config={}),
        int8,
        {"int8_g64", "int8_g160"},
    ),
    "mixed groups": (
        compressed(
            ("pack-quantized", W4),
            ("pack-quantized", W8),
            ("float-quantized", F8),
            ("float-quantized", F8 | {"strategy": "tensor"}),
            ("float-quantized", F8 | {"strategy": "block", "block_structure": [64, 64]}),
            ("mxfp4-pack-quantized", W4 | {"type": "float"}),
        ),
        by_module(
            q_proj=packed_int,
            k_proj=partial(packed_int, bits=8, size=-1),
            v_proj=partial(fp8, block=(1, None)),
            o_proj=partial(fp8, block=(None, None)),
            up_proj=mxfp4,
            down_proj=partial(fp8, block=(64, 64)),
        ),
        {"int4_g32", "int8_g64", "fp8", "mxfp4"},
    ),
    "block fp8": (
        BLOCK_FP8 | {"weight_block_size": [16, 32]},
        partial(fp8_by_transformers, weight_block_size=(16, 32)),
        {"fp8"},
    ),
    "block fp8 ue8m0": (
        BLOCK_FP8 | {"weight_block_size": [32, 32], "scale_fmt": "ue8m0"},
        partial(fp8_by_transformers, weight_block_size=(32, 32), scale_fmt="ue8m0"),
        {"fp8"},
    ),
    "block fp8 ragged": (
        BLOCK_FP8 | {"weight_block_size": [128, 128]},
        partial(fp8, block=(128, 128), role="weight_scale_inv"),
        {"fp8"},
    ),
}
