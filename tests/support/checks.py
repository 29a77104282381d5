"""Ways to read and compare results, shared by the tests."""

import resource
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import torch
import transformers

from warmline import SamplingParams
from warmline.runtime.loader import ModelPlan
from warmline.runtime.options import Options

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
RELEASED = Path(__file__).parents[1] / "released"  # what earlier releases wrote
SECONDS, MEMORY_BYTES = 1, 2**29  # that refusing an input may cost


def greedy(max_tokens, **settings):
    return SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, **settings)


def bits(result):
    """All of a result that the exactness promise covers."""
    return result.prompt_logprobs, result.outputs


def table(logprobs):
    """Positions by tokens, from results that report the whole vocabulary."""
    return np.array([[row[token].logprob for token in range(len(row))] for row in logprobs])


def prompt_table(llm, tokens, adapter=None):
    """The same for a prompt, without making an object for each of millions of entries."""
    (request,) = requests = llm._requests([tokens], greedy(0, prompt_logprobs=-1), adapter)
    request.logprobs_of = lambda score: score.logprobs[1:][np.argsort(score.tokens[1:])]
    (output,) = llm._loaded.run(requests)
    return np.array(output.prompt_logprobs[1:], float)


def divergence(exact, approximate):
    """The mean KL between two such tables."""
    return (np.exp(exact) * (exact - approximate)).sum(axis=1).mean()


def reference_model(model):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if getattr(loaded.config, "attn_logit_softcapping", None):  # which PyTorch's SDPA leaves out
        loaded.set_attn_implementation("eager")
    return loaded


def exact_table(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1).numpy()


def as_q8_0(model, weight_bits=8):
    """Rounds its linears' weights and inputs as llama.cpp does: Q8_0, or with 4 bits Q4_0."""

    def rounded(x, bits=8):
        groups = torch.nn.functional.pad(x, (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
        step = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        if bits == 4:  # the largest is level -8
            step = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8 + 1e-30
        levels = (groups / step).round().clamp(max=2 ** (bits - 1) - 1)
        return (levels * step).flatten(-2)[..., : x.shape[-1]].contiguous()

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            bits = 8 if name == "lm_head" else weight_bits
            module.weight = torch.nn.Parameter(rounded(module.weight.detach(), bits))
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    return model


def largest_error(result, reference):
    """Over every log probability that a result reports, in its prompt and its reply."""
    (reply,) = result.outputs
    with torch.no_grad():
        tokens = torch.tensor([result.prompt_token_ids + reply.token_ids[:-1]])
        expected = reference(tokens).logits[0].log_softmax(-1).numpy()
    return max(
        abs(entry.logprob - row[token])
        for row, entries in zip(expected, result.prompt_logprobs[1:] + reply.logprobs, strict=True)
        for token, entry in entries.items()
    )


@contextmanager
def cheaply():
    """The time is the processor's, so that a busy machine fails no more than an idle one."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux":  # where the limit covers mapped memory too
        most = psutil.Process().memory_info().data + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (most, before[1]))
    started = time.process_time()
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
    assert time.process_time() - started < SECONDS


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def assert_idle(llm):
    """No sequence is left, and no block has leaked."""
    scheduler = llm._loaded.engine.scheduler
    wait_until(lambda: not scheduler.running and not scheduler.waiting)
    pools = [group.pool for group in scheduler.kv_cache.groups]
    wait_until(lambda: all(pool.available == pool.size for pool in pools))


def record_steps(llm):
    """A list that gains each step that the backend is given."""
    backend, steps = llm._loaded.engine.backend, []
    submit = backend.submit
    backend.submit = lambda step: (steps.append(step), submit(step))
    return steps


def all_tokens(step, result):
    """Of a step's one sequence, which gave this result."""
    earlier = [*result.prompt_token_ids, *result.outputs[0].token_ids][: step.first_positions[0]]
    return earlier + step.tokens.values.tolist()


def rows_in(steps):
    return sum(int((step.ends - step.starts).sum()) for step in steps)


def cache_bytes(model, blocks, **options):
    return blocks * ModelPlan(model, Options(**options)).memory.block_bytes[0]
