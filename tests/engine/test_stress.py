"""A seeded state machine: all that callers can do to engines, in any order, between their steps.

Each seed puts three models on one host, for several users: a float one, one that is a GGUF, a
mixture or takes images, and an embedder. `--seeds 0:150` runs over 100,000 requests.
"""

import functools
import random
from contextlib import ExitStack, closing
from unittest import mock

import pytest

import assortment
import tiny
from assortment import CHAT_MODELS, USERS, VISION
from state_machine import ChatCallers, EmbeddingCallers, Oracle, run
from tuning import save_adapter, save_per_expert_adapter
from warmline import LLM
from warmline.engine.step import BLOCK_TOKENS
from warmline.program.ops import CacheGroup
from warmline.runtime import loader
from warmline.runtime.host import Host
from warmline.runtime.loaded_model import LoadedModel
from warmline.runtime.options import Options
from warmline.runtime.pooling import Pooler
from workloads import ALONE

FAMILIES = ["llama", "qwen3_5", "gemma3", "mistral", "gemma4_small"]
ADAPTERS = {
    "low": {"r": 2, "target_modules": ["q_proj", "v_proj"]},
    "wide": {"r": 20, "target_modules": "all-linear"},
    "dora": {"use_dora": True, "target_modules": ["up_proj"]},
}
PLACEHOLDERS = {
    "vision": "<|vision_start|><|image_pad|><|vision_end|>",
    "gemma_vision": "<start_of_image>",
}
CONTEXT = 128


@pytest.fixture(scope="module")
def model_of(family_folder, tmp_path_factory):
    save = functools.cache(lambda name: assortment.save(name, tmp_path_factory.mktemp(name)))
    return lambda name: family_folder(name) if name in FAMILIES else save(name)


@pytest.fixture(scope="module")
def adapters_of(model_of, tmp_path_factory):
    @functools.cache
    def save(name):
        root, model = tmp_path_factory.mktemp("adapters"), assortment.original(model_of(name))
        if name in VISION:  # which transformers does not load as a causal LM
            return {n: save_per_expert_adapter(model, root / n, [n]) for n in ("o_proj", "up_proj")}
        kinds = ADAPTERS if name in (*FAMILIES, "gguf") else {"low": ADAPTERS["low"]}
        return {n: save_adapter(model, root / n, size=0.2, **kind) for n, kind in kinds.items()}

    return save


def small_cache(rng, plan, context_length, specs, config, is_shared):
    """Each pool apart, since a share of one budget leaves one of them roomy."""
    times = rng.choice([1, 3, 8, 8])
    for spec in specs:
        plan = plan.with_blocks(spec.group, spec.reserved_blocks(context_length) * times)
    return plan.with_blocks(CacheGroup.FULL, CONTEXT // BLOCK_TOKENS + rng.choice([0, 3, 12]))


def random_options(rng, name, model_of):
    least = 16 if name == "gemma_vision" else 7  # it reads an image in one step
    drafters = [model_of(name), model_of(name if name in VISION else "qwen3_5")]
    return {
        "max_num_batched_tokens": rng.choice([least, 17, 64, 512]),
        "max_num_seqs": rng.choice([2, 8, 64, 64]),
        "num_scheduler_steps": rng.choice([None, 1, 8, 40]),
        "speculative_model": rng.choice(["none", "ngram", "ngram", *drafters]),
        "num_speculative_tokens": rng.choice([None, 3, 20]),
        "max_loras": rng.choice([1, 2]),
        "max_cpu_loras": rng.choice([2, 8]),
        "enable_prefix_caching": rng.random() < 0.9,
    }


def on_host(host, model, options, user):
    """An `LLM` as a server would hold it, with that user's sessions."""
    with mock.patch("warmline.api.llm.LoadedModel", functools.partial(LoadedModel, host=host)):
        llm = LLM(model, **options)
    llm._loaded.sessions = host.sessions.of(user)
    return llm


def test_each_result_equals_the_request_alone(any_seed, model_of, adapters_of, counts, monkeypatch):
    rng, (lap, index) = random.Random(any_seed), divmod(any_seed, len(FAMILIES))
    names = FAMILIES[index], CHAT_MODELS[(index + lap) % len(CHAT_MODELS)]
    requests = min(120 + 5 * any_seed, 400)  # on each side of a restart
    stems, oracles = [[], tiny.random_tokens(rng, 90), tiny.random_tokens(rng, 4) * 20], {}
    with ExitStack() as references:
        for name in names:
            alone = LLM(
                model_of(name), max_model_len=CONTEXT, lora_modules=adapters_of(name), **ALONE
            )
            references.enter_context(alone)
            oracles[name] = Oracle(alone, stems, PLACEHOLDERS.get(name), rng, counts)
        embedder = references.enter_context(LLM(model_of("embedder"), **ALONE))._loaded

        @functools.cache
        def vector_alone(text):
            list(embedder.run(requests := Pooler(embedder).embed(text).requests))
            return requests[0].vectors[0].tobytes()

        for is_last in (False, True):
            with ExitStack() as stack, monkeypatch.context() as patch:
                disk_bytes = rng.choice([0, 400_000, 10**9])
                host = stack.enter_context(closing(Host(Options(disk_cache_bytes=disk_bytes))))
                shared = {"max_model_len": CONTEXT, "threads": rng.choice([1, 1, 1, 2])}
                options = shared | {"max_num_seqs": rng.choice([2, 64])}
                llm = stack.enter_context(on_host(host, model_of("embedder"), options, USERS[2]))
                everyone = [EmbeddingCallers(llm, vector_alone, rng, counts)]
                patch.setattr(loader, "plan_kv_cache", functools.partial(small_cache, rng))
                for name, user in zip(names, USERS, strict=False):
                    options = shared | random_options(rng, name, model_of)
                    llm = stack.enter_context(on_host(host, model_of(name), options, user))
                    everyone.append(ChatCallers(llm, oracles[name], adapters_of(name), rng, counts))
                    if is_last:
                        stack.callback(lambda llm=llm: [each.delete() for each in llm.sessions()])
                run(everyone, rng, requests)
