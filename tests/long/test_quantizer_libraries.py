r"""Checkpoints packed by the quantisers' own libraries, against those libraries' decoding.

Each test is skipped without its library. Most pin another PyTorch, so install them apart:

    pip install --no-deps --no-build-isolation --target /tmp/quantizers compressed-tensors loguru \
        auto-round auto-gptq autoawq gptqmodel threadpoolctl device-smi pypcre logbar \
        py-cpuinfo datasets pyarrow pandas dill multiprocess python-dateutil pytz pillow
    PYTHONPATH=/tmp/quantizers pytest tests/long/test_quantizer_libraries.py

compressed-tensors 0.13 can still write `actorder="group"`, which later versions dropped.
"""

import importlib
import importlib.util
import json
import random
import sys

import pytest
import torch
from safetensors.torch import load_file

import prequantized
import tiny
from checks import (
    as_q8_0,
    divergence,
    exact_table,
    greedy,
    largest_error,
    prompt_table,
    reference_model,
)
from prequantized import assert_decodes_exactly, gptq_config, round_to_groups, save_pair
from warmline import LLM


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.save_llama(tmp_path_factory.mktemp("float"), **prequantized.SIZES)


def import_alone(name, *skipped):
    """Without running these packages' __init__, which import every model and GPU kernel."""
    for package in skipped:
        if package not in sys.modules:
            if not (spec := importlib.util.find_spec(package)):
                pytest.skip(f"{package} is not installed")
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)


def check(stored, decoded):
    formats = assert_decodes_exactly(stored, decoded)
    assert formats
    prompt, reference = tiny.random_tokens(random.Random(0), 30), reference_model(decoded)
    with LLM(stored, dtype="float32", threads=1) as llm:
        (result,) = llm.generate(prompt, greedy(4, logprobs=5, prompt_logprobs=5))
    assert largest_error(result, reference) < 5e-3
    with LLM(stored, threads=1) as llm:
        assert formats <= set(llm.precision_plan.values())
        ours = prompt_table(llm, prompt)
    # As stored, only activations are rounded, which must cost less than Q8_0 does.
    exact = exact_table(reference, prompt)
    assert divergence(exact, ours) < divergence(exact, exact_table(as_q8_0(reference), prompt))


def linear_of(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


def saved_and_decoded(layer, inputs):
    """The layer's tensors, and the weights by which its own forward pass multiplies."""
    tensors = {
        role: getattr(layer, role)
        for role in ("qweight", "qzeros", "g_idx")
        if hasattr(layer, role)
    }
    tensors["scales"], layer.scales = layer.scales.half(), layer.scales.float()
    return tensors, layer(torch.eye(inputs)).T


def test_autoawq(source, tmp_path):
    gemm = import_alone("awq.modules.linear.gemm", "awq", "awq.modules.linear")

    def pack(module, weight):
        q = round_to_groups(weight, 4, 32, False)
        layer = gemm.WQLinear_GEMM.from_linear(
            linear_of(q.decoded), 4, 32, scales=q.scales.T, zeros=q.zeros.T
        )
        decoded = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32)
        return layer.state_dict(), decoded.T

    check(*save_pair(source, tmp_path, prequantized.CASES["awq"][0], pack))


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("size", "sym", "act_order"), [(64, False, True), (-1, True, False)])
def test_autogptq(bits, size, sym, act_order, source, tmp_path):
    library = import_alone(
        "auto_gptq.nn_modules.qlinear.qlinear_cuda", "auto_gptq", "auto_gptq.nn_modules"
    )

    def pack(module, weight):
        q = round_to_groups(weight, bits, size, sym, act_order)
        layer = library.QuantLinear(bits, size, *weight.shape[::-1], False)
        layer.pack(linear_of(q.decoded), q.scales.float(), q.zeros.float(), q.g_idx)
        tensors, decoded = saved_and_decoded(layer, weight.shape[1])
        return tensors | {"bias": torch.zeros(len(weight)).half()}, decoded

    config = gptq_config(bits=bits, group_size=size, sym=sym, desc_act=act_order)
    check(*save_pair(source, tmp_path, config, pack))


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_gptqmodel(bits, version, source, tmp_path):
    import_alone("gptqmodel", "gptqmodel").DEBUG_ON = False
    library = import_alone("gptqmodel.nn_modules.qlinear.torch", "gptqmodel", "gptqmodel.models")
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    dynamic = {r"-:.*\.k_proj": {}, r"+:.*\.up_proj": {"bits": 8, "group_size": 16}}
    config = QuantizeConfig(
        bits=bits,
        group_size=32,
        sym=False,
        desc_act=True,
        format=version,
        dynamic=dynamic,
        offload_to_disk=False,
    )

    def pack(module, weight):
        if config.dynamic_get(module) is False:
            return None
        own, size = (
            config.dynamic_get(module, "bits", bits),
            config.dynamic_get(module, "group_size", 32),
        )
        q = round_to_groups(weight, own, size, False, True)
        q.zeros[::7] = 0  # which version 1 can only store by borrowing
        q.scales[::7] /= 16  # those rows are all positive, and would swamp the others
        exact = (q.codes - q.zeros[:, q.g_idx]) * q.scales[:, q.g_idx].float()
        layer = library.TorchLinear(own, size, False, True, *weight.shape[::-1])
        layer.pack_original(linear_of(exact), q.scales.float(), q.zeros.float(), q.g_idx)
        layer.optimize = lambda *args, **settings: None  # which would compile it
        layer.post_init()
        scales, layer.scales = layer.scales, layer.scales.float()
        decoded = layer.dequantize_weight().T.clone()
        if version == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, config)
        tensors = {role: getattr(layer, role) for role in ("qweight", "qzeros", "g_idx")}
        return tensors | {"scales": scales}, decoded

    check(*save_pair(source, tmp_path, json.loads(json.dumps(config.to_dict())), pack))


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(
    ("packing", "name"),
    [("auto_round:auto_gptq", "qlinear_torch_zp"), ("auto_round", "qlinear_torch")],
)
def test_auto_round(bits, packing, name, source, tmp_path):
    library = pytest.importorskip(f"auto_round_extension.torch.{name}")

    def pack(module, weight):
        q = round_to_groups(weight, bits, 32, False)
        layer = library.QuantLinear(bits, 32, *weight.shape[::-1], False)
        layer.device = "cpu"
        layer.pack(linear_of(q.decoded), q.scales.float(), q.zeros.float(), device="cpu")
        return saved_and_decoded(layer, weight.shape[1])

    config = gptq_config(quant_method="auto-round", bits=bits, sym=False, packing_format=packing)
    check(*save_pair(source, tmp_path, config, pack))


@pytest.mark.parametrize(
    "groups",
    [
        {"W4A16": {"group_size": 32}},
        {"W4A16_ASYM": {"group_size": 32}},
        {"W4A16_ASYM": {"group_size": 32, "actorder": "weight"}},
        {"W4A16_ASYM": {"group_size": 32, "actorder": "group"}},
        {"W8A16": {"group_size": 32}},
        {"W8A8": {}},
        {"W8A8": {"symmetric": False}},
        {"W4A8": {"group_size": 32}},
        {"FP8": {}},
        {"FP8_DYNAMIC": {}},
        {"FP8_BLOCK": {"block_structure": [32, 32]}},
        {"MXFP4A16": {}},
        {"W4A16": {"group_size": 32}, "FP8_DYNAMIC": {}},
    ],
    ids=str,
)
def test_compressed_tensors(groups, source, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    schemes = {}
    for (preset, changes), target in zip(
        groups.items(), ["Linear", "re:.*mlp.*_proj"], strict=False
    ):
        scheme = schemes[preset] = quantization.preset_name_to_scheme(preset, [target])
        try:
            scheme.weights = quantization.QuantizationArgs(**dict(scheme.weights) | changes)
        except ValueError as error:
            pytest.skip(str(error))
    model, ignore = reference_model(source), ["lm_head", "re:.*0.self_attn.k_proj"]
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups=schemes, ignore=ignore)
    )
    linears = {n: m for n, m in model.named_modules() if hasattr(m, "quantization_scheme")}
    for linear in linears.values():
        _observe(linear, quantization.utils.calculate_qparams)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    stored = {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}
    compressor.update_config(str(tmp_path))
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    compressor.decompress_model(model)
    decoded = load_file(source / "model.safetensors")
    decoded |= {f"{name}.weight": linear.weight.data.float() for name, linear in linears.items()}
    check(*prequantized.write_pair(source, tmp_path, config, stored, decoded))


def _observe(linear, calculate_qparams):
    """Sets scales from each group's extremes, as llm-compressor's min-max observer does."""
    weight, settings = linear.weight.data, linear.quantization_scheme.weights
    if hasattr(linear, "weight_g_idx"):
        linear.weight_g_idx.data = (torch.randperm(weight.shape[1]) // settings.group_size).int()
        weight = weight[:, linear.weight_g_idx.argsort()]
    rows, groups = (*linear.weight_scale.shape, 1)[:2]
    blocks = weight.reshape(rows, len(weight) // rows, groups, -1)
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings)
    linear.weight_scale.data = scales.reshape(linear.weight_scale.shape)
    linear.weight_zero_point.data = zeros.reshape(linear.weight_scale.shape)
    linear.quantization_status = type(linear.quantization_status).FROZEN
