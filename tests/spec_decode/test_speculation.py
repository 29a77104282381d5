"""Whatever is drafted, a request gives the bits of plain decoding."""

import math
import random
from array import array
from dataclasses import replace

import pytest

import tiny
from checks import assert_idle, bits, cache_bytes, greedy, record_steps, rows_in
from drafting import save_head
from serving import MODEL, serving
from tuning import save_adapter
from warmline import LLM, SamplingParams
from warmline.engine.sequence import Sequence
from warmline.engine.step import Settings
from warmline.spec_decode.estimates import ForwardTime
from warmline.spec_decode.ngram import NgramDrafter
from warmline.spec_decode.speculator import Speculator
from warmline.tools.drafter_training.heads import KINDS
from workloads import ALONE, random_requests

PROMPT = tiny.random_tokens(random.Random(0), 40)
GRAMMARS = [None, None, {"regex": "([a-e]{2} )+end"}, {"json": {"type": "array"}}]
GRAMMARS += [{"grammar": 'start: a "END"\na[max_tokens=30]: /[a-z ]+/'}]  # has no rollback


@pytest.fixture(scope="module")
def drafters(llama, gpt2, tmp_path_factory):
    root = tmp_path_factory.mktemp("drafters")
    for kind in KINDS:
        save_head(llama, kind, root / kind)
    return {"ngram": "ngram", "itself": llama, "useless": gpt2} | {k: root / k for k in KINDS}


@pytest.fixture(scope="module")
def adapters(llama, tmp_path_factory):
    return {"a": save_adapter(llama, tmp_path_factory.mktemp("adapter"))}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["ngram", "itself", "useless", *KINDS])
def test_any_drafter_with_any_setting_equals_plain_decoding(name, seed, llama, drafters, adapters):
    rng = random.Random(f"{name} {seed}")
    prompts, params = random_requests(rng, 8)
    params = [replace(p, structured_outputs=rng.choice(GRAMMARS)) for p in params]
    names = rng.choices(["a", None, None], k=len(prompts))
    shared = {"dtype": rng.choice(["int8", "float32"]), "lora_modules": adapters}
    with LLM(llama, **shared, **ALONE) as llm:
        alone = llm.generate(prompts, params, names)
    # A prediction that is right but for a few letters.
    texts = ["".join(c for c in r.outputs[0].text if rng.random() > 0.03) for r in alone]
    params = [replace(p, prediction=text) for p, text in zip(params, texts, strict=True)]
    shared |= {"speculative_model": drafters[name]}
    with LLM(
        llama,
        **shared,
        num_speculative_tokens=[None, 1, 3, 20][seed],
        threads=rng.choice([1, 3]),
        max_num_seqs=rng.choice([1, 3, 64]),
        max_num_batched_tokens=rng.choice([17, 512]),
        num_scheduler_steps=rng.choice([None, 1, 5]),
        kv_cache_memory_bytes=cache_bytes(llama, rng.choice([20, 500]), **shared),
    ) as llm:
        for _ in ("cold", "warm"):
            results = llm.generate(prompts, params, names)
            assert [*map(bits, results)] == [*map(bits, alone)]
            assert seed == 0 or sum(result.metrics.num_draft_tokens for result in results)
        assert_idle(llm)


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_a_model_accepts_all_of_its_own_draft_tokens_whatever_the_noise(llama, temperature):
    params = SamplingParams(max_tokens=61, temperature=temperature, top_p=0.9, ignore_eos=True)
    params = replace(params, frequency_penalty=0.5)
    options = {"speculative_config": {"model": str(llama), "num_speculative_tokens": 4}}
    room = cache_bytes(llama, 14, **options)
    with LLM(llama, **options, kv_cache_memory_bytes=room) as llm:
        results = llm.generate([PROMPT, PROMPT[::-1], PROMPT[1:], PROMPT], params)
    assert any(result.metrics.num_preemptions for result in results)
    assert all(r.metrics.num_accepted_tokens == r.metrics.num_draft_tokens > 30 for r in results)


def test_everything_ends_at_a_stop_inside_accepted_draft_tokens(llama, tmp_path):
    def turn(**options):
        with LLM(llama, state_dir=tmp_path, **options) as llm:
            whole = llm.session().send("Hi", greedy(30)).outputs[0]
            session = llm.session()
            stop = next(
                whole.text[i : i + 3] for i in range(12, 40) if whole.text[i : i + 3].isascii()
            )
            result = session.send("Hi", greedy(30, logprobs=1, stop=stop))
            return bits(result), session.token_ids, session.messages

    drafted = turn(speculative_model=llama, num_speculative_tokens=25)
    assert drafted == turn(speculative_model="none")
    assert drafted[0][1][0].finish_reason == "stop"


def test_a_draft_model_does_not_prefill_a_shared_prefix_again(llama):
    with LLM(llama, speculative_model=llama, num_speculative_tokens=1) as llm:
        llm.generate(PROMPT * 4, greedy(3))
        steps = record_steps(llm)
        llm.generate([*PROMPT * 4, 5], greedy(3))
    assert rows_in(step for step in steps if step.program) == 2


def test_a_prediction_over_http(llama, smollm):
    with serving(smollm._loaded.plan.name, num_speculative_tokens=8) as server:
        ask = {"model": MODEL, "temperature": 0, "max_tokens": 28}
        ask["messages"] = [{"role": "user", "content": "Why is the sky blue?"}]

        def accepted():
            lines = server.http.get("/metrics").text.splitlines()
            name = "vllm:spec_decode_num_accepted_tokens_total"
            return float(next(line for line in lines if line.startswith(name)).split()[-1])

        text = server.openai.chat.completions.create(**ask).choices[0].message.content
        before, prediction = accepted(), {"type": "content", "content": text}
        again = server.openai.chat.completions.create(**ask, prediction=prediction)
        assert again.choices[0].message.content == text
        assert accepted() - before == 24


class Scripted:
    """Drafts token 7, and says that it takes a tenth of a round."""

    def __init__(self):
        self.calls = 0
        self.prior = lambda confidence: 0.6
        self.extend_seconds = lambda drafts: 0.01
        self.prefill_seconds = lambda sequence: 0

    def extend(self, drafts):
        self.calls += 1
        for draft in drafts:
            draft.add(7, 0)


def draft_lengths(drafter, streams, next_tokens):
    """Over 60 steps on a machine where seven rows cost as much as reading the weights."""
    speculator, lengths = Speculator([drafter], None), []
    sequences = [Sequence(array("i", [7] * 40), 999, Settings()) for _ in range(streams)]
    for _ in range(60):
        speculator.record_step(streams, 1, 0.1 * (1 + (streams / 7) ** 2) ** 0.5)
        speculator._probing_seconds = 0
        drafts = speculator.propose(dict.fromkeys(sequences, 15), streams, 500)
        lengths.append(len(drafts.get(sequences[0], ())))
        for sequence in sequences:
            speculator.record_tokens(sequence, next_tokens)
    return lengths


def test_the_length_follows_acceptance_and_cost():
    assert draft_lengths(Scripted(), 1, [7] * 16)[-1] > 8
    assert draft_lengths(NgramDrafter(), 1, [7] * 16)[-1] > 8
    useless, crowded = Scripted(), Scripted()
    assert not any(draft_lengths(useless, 1, [8])[10:])
    assert not any(draft_lengths(crowded, 32, [7] * 16))
    assert (useless.calls < 15, crowded.calls) == (True, 0)


def test_one_early_miss_does_not_rule_a_costly_drafter_out():
    drafter = Scripted()
    drafter.extend_seconds = lambda drafts: 0.045
    speculator = Speculator([drafter], None)
    sequence = Sequence(array("i", [7] * 40), 999, Settings())
    for token in (8, *[7] * 12):
        speculator.record_step(1, 1, 0.1)
        drafts = speculator.propose({sequence: 15}, 1, 500)
        speculator.record_tokens(sequence, [token])
    assert drafts


@pytest.mark.parametrize("equal_at", [2, 7, 20, 40])
def test_the_cost_of_a_round_is_known_after_a_prompt_and_two_tokens(equal_at):
    curve = ForwardTime()
    for rows in (45, 1, 1):
        curve.record(rows, math.hypot(equal_at, rows))
    assert curve.seconds(1) == pytest.approx(math.hypot(equal_at, 1), rel=0.1)


def test_lookup_goes_on_copying_after_a_changed_token():
    speculator, source = Speculator([NgramDrafter()], 3), list(range(100, 130))
    sequence = Sequence(array("i", source + source[:10]), 999, Settings())
    assert speculator.propose({sequence: 3}, 1, 9) == {sequence: [110, 111, 112]}
    sequence.tokens.extend([110, 7])
    assert speculator.propose({sequence: 3}, 1, 9) == {sequence: [112, 113, 114]}
