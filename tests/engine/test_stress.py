"""A seeded state machine: all that callers can do to an engine, in any order, between its steps.

`--seeds 0:250` runs over 100,000 requests.
"""

import functools
import random
import time
from collections import Counter
from dataclasses import dataclass, field, replace

import pytest

import tiny
from checks import assert_idle, bits
from tuning import save_adapter
from warmline import LLM, SamplingParams
from warmline.engine.request import Request, RequestOptions
from warmline.engine.step import BLOCK_TOKENS
from warmline.errors import ContextLengthError
from warmline.program.ops import CacheGroup
from warmline.runtime import loader
from workloads import ALONE, random_params

FAMILIES = ["llama", "qwen3_5", "gemma3", "mistral", "gemma4_small"]
ADAPTERS = {
    "low": {"r": 2, "target_modules": ["q_proj", "v_proj"]},
    "wide": {"r": 20, "target_modules": "all-linear"},
    "dora": {"use_dora": True, "target_modules": ["up_proj"]},
}
NAMES = ("a", "b", "c")  # which those are loaded under
CONTEXT = 128
QUESTIONS = 40  # a seed, besides sessions' turns, since each is also answered alone


@dataclass(frozen=True, eq=False)
class Question:
    prompt: list[int]
    params: SamplingParams


@dataclass(eq=False)
class Flight:
    request: Request
    expected: tuple
    turn: object = None
    events: list = field(default_factory=list)


class Oracle:
    """Makes up questions, and answers each alone."""

    def __init__(self, llm, rng, counts):
        self._rng, self._counts, self._llm = rng, counts, llm
        self._stems = [[], tiny.random_tokens(rng, 90), tiny.random_tokens(rng, 4) * 20]
        self._asked, self._answers = [], {}

    def question(self):
        rng = self._rng
        if rng.randrange(QUESTIONS) < len(self._asked):
            return rng.choice(self._asked)
        stem = rng.choice(self._stems)[: rng.choice([9, 13, 15, 16, 29, 32, 46, 64, 100])]
        self._asked.append(
            Question(stem + tiny.random_tokens(rng, rng.choice([1, 1, 2, 17])), self.params())
        )
        return self._asked[-1]

    def params(self):
        rng, most = self._rng, self._rng.choice([0, 1, 4, 4, 6, 6, 9, 20])
        params = random_params(rng)
        return replace(
            params,
            max_tokens=most,
            min_tokens=min(most, params.min_tokens),
            n=rng.choice([1, 1, 1, 1, 2, 3]),
            logprobs=rng.choice([0, 0, 2]),
            prompt_logprobs=0 if rng.random() < 0.1 else None,
            structured_outputs={"regex": "[a-z ]{5,30}"} if rng.random() < 0.05 else None,
        )

    def answer(self, question, adapter):
        if (question, adapter) not in self._answers:
            (result,) = self._llm.generate(question.prompt, question.params, adapter)
            self._answers[question, adapter] = bits(result)
            self._stems.append(question.prompt + result.outputs[0].token_ids)
            self._counts["requests run alone"] += 1
        return self._answers[question, adapter]


class Callers:
    """The engine takes a step only when `step` asks, so a seed fixes the order of events."""

    def __init__(self, llm, oracle, folders, rng, counts):
        self._llm, self._oracle, self._folders = llm, oracle, folders
        self._rng, self._counts = rng, counts
        self._engine = llm._loaded.engine
        self._take_step, self._engine._step = self._engine._step, lambda: False
        self._flights, self._cancelled, self._arrivals = [], [], 0
        self._sessions = llm.sessions()
        self._loaded = {}  # a key of ADAPTERS, by name

    def run(self, requests):
        weights = {
            self.arrive: 20,
            self.step: self._rng.choice([4, 8, 16]),
            self.cancel: 3,
            self.swap_adapter: 1,
            self.take_turn: 1,
            self.change_session: 0.5,
        }
        while self._arrivals < requests:
            self._rng.choices(list(weights), list(weights.values()))[0]()
        deadline = time.monotonic() + 60
        while self._flights:
            assert time.monotonic() < deadline
            self.step()
        assert not any(flight.events for flight in self._cancelled)
        assert_idle(self._llm)
        self._counts["adapter page-ins"] += self._engine.scheduler.lora_slots.page_ins

    def arrive(self):
        rng, loaded, question = self._rng, self._llm._loaded, self._oracle.question()
        name = rng.choice([None, None, *self._loaded])
        expected = self._oracle.answer(question, self._loaded.get(name))
        _, replies = expected
        params = replace(question.params, prediction=rng.choice([None, replies[0].text]))
        delivery = RequestOptions(
            is_streamed=rng.random() < 0.5,
            adapter=loaded.adapters.get(name),
            cache_salt=rng.choice([None, None, None, "salt"]),
        )
        self._submit(Flight(loaded.request(question.prompt, params, delivery), expected))

    def take_turn(self):
        if not (session := self._idle_session()):
            self._sessions.append(session := self._llm.session())
        session.adapter = name = self._rng.choice([None, *self._loaded])
        params = replace(self._oracle.params(), n=1)
        try:
            turn = session._turn("the other", params, False, stream=self._rng.random() < 0.5)
        except ContextLengthError:
            session.rewind()
            return
        question = Question(turn.request.prompt_tokens, params)
        self._submit(
            Flight(turn.request, self._oracle.answer(question, self._loaded.get(name)), turn)
        )
        self._counts["session turns"] += 1

    def change_session(self):
        if not (session := self._idle_session()):
            return
        change = self._rng.choice(["forks", "forks", "rewinds", "deletions"])
        if change == "forks":
            self._sessions.append(session.fork())
            assert self._sessions[-1].token_ids == session.token_ids
        elif change == "rewinds":
            session.rewind(min(1, len(session.messages)))
        else:
            session.delete()
            self._sessions.remove(session)
        self._counts[f"session {change}"] += 1

    def swap_adapter(self):
        name = self._rng.choice(NAMES)
        if name in self._loaded and self._rng.random() < 0.3:
            self._llm.unload_adapter(name)
            del self._loaded[name]
        else:
            self._loaded[name] = self._rng.choice(list(ADAPTERS))
            self._llm.load_adapter(name, self._folders[self._loaded[name]])
        self._counts["adapter swaps"] += 1

    def cancel(self):
        if not self._flights:
            return
        flight = self._flights.pop(self._rng.randrange(len(self._flights)))
        self._engine.abort([flight.request])
        for said, whole in zip(joined(flight)[1], flight.expected[1], strict=True):
            assert said.logprobs == whole.logprobs[: len(said.logprobs)]
            assert whole.text.startswith(said.text)
        flight.events.clear()
        self._cancelled.append(flight)
        self._counts["cancels"] += 1

    def step(self):
        self._engine.call(functools.partial(self._take_steps, self._rng.choice([1, 2, 4, 12])))
        for flight in list(self._flights):
            if flight.events and isinstance(last := flight.events[-1], Exception):
                raise last
            if flight.events and flight.events[-1].finished:
                self._land(flight)

    def _take_steps(self, count):
        for _ in range(count):
            self._take_step()
            audit(self._engine.scheduler)

    def _submit(self, flight):
        self._flights.append(flight)
        self._engine.submit([flight.request], flight.events.append)
        self._arrivals += 1
        self._counts.update({"requests": 1, "requests with n > 1": flight.request.params.n > 1})

    def _land(self, flight):
        self._flights.remove(flight)
        assert joined(flight) == flight.expected
        if flight.turn:
            for event in flight.events:
                flight.turn.read(event.outputs[0])
            flight.turn.save()
        last = flight.events[-1]
        self._counts["preemptions"] += last.metrics.num_preemptions
        self._counts["guesses kept"] += last.metrics.num_accepted_tokens
        self._counts["cached tokens"] += last.num_cached_tokens

    def _idle_session(self):
        busy = {flight.turn._transcript.id for flight in self._flights if flight.turn}
        return self._rng.choice([s for s in self._sessions if s.id not in busy] or [None])


def joined(flight):
    """What has come so far, in the form of `bits`."""
    replies = [replace(r, text="", token_ids=[], logprobs=[]) for r in flight.expected[1]]
    for piece in (piece for event in flight.events for piece in event.outputs):
        before = replies[piece.index]
        replies[piece.index] = replace(
            piece,
            text=before.text + piece.text,
            token_ids=before.token_ids + piece.token_ids,
            logprobs=before.logprobs + piece.logprobs,
        )
    return flight.events[0].prompt_logprobs if flight.events else None, replies


def audit(scheduler):
    """Each reference count is the number of sequences that hold the block, or pin the LoRA slot."""
    (full, *windowed), slots, running = (
        scheduler.kv_cache.groups,
        scheduler.lora_slots,
        scheduler.running,
    )
    assert full.pool._ref_counts == Counter(block for s in running for block in s.blocks)
    for group in windowed:
        assert group.pool._ref_counts == Counter(block for s in running for block in group._held(s))
        assert group._reservations.keys() == set(running)
    adapted = [s for s in (*running, *scheduler.waiting) if s.adapter]
    assert slots._wanted == Counter(s.adapter for s in adapted)
    pinned = {slot: slot.pins for slot in slots._slots.values() if slot.pins}
    assert pinned == Counter(s.lora_slot for s in adapted if s.lora_slot)
    assert slots._pinned == len(pinned)


@pytest.fixture(scope="module")
def adapters_of(tmp_path_factory):
    @functools.cache
    def save(model):
        root = tmp_path_factory.mktemp("adapters")
        return {n: save_adapter(model, root / n, size=0.2, **kind) for n, kind in ADAPTERS.items()}

    return save


def small_cache(rng, plan, context_length, specs, config, is_shared):
    """Each pool apart, since a share of one budget leaves one of them roomy."""
    times = rng.choice([1, 3, 8, 8])
    for spec in specs:
        plan = plan.with_blocks(spec.group, spec.reserved_blocks(context_length) * times)
    return plan.with_blocks(CacheGroup.FULL, CONTEXT // BLOCK_TOKENS + rng.choice([0, 3, 12]))


def random_options(rng, model, recurrent_model):
    return {
        "max_model_len": CONTEXT,
        "threads": rng.choice([1, 1, 1, 2]),
        "max_num_batched_tokens": rng.choice([7, 17, 64, 512]),
        "max_num_seqs": rng.choice([2, 8, 64, 64]),
        "num_scheduler_steps": rng.choice([None, 1, 8, 40]),
        "speculative_model": rng.choice(["none", "ngram", "ngram", model, recurrent_model]),
        "num_speculative_tokens": rng.choice([None, 3, 20]),
        "max_loras": rng.choice([1, 2]),
        "max_cpu_loras": rng.choice([2, 8]),
        "enable_prefix_caching": rng.random() < 0.9,
        "disk_cache_bytes": rng.choice([0, 400_000, 10**9]),
    }


def test_each_result_equals_the_request_alone(
    any_seed, family_folder, adapters_of, counts, monkeypatch
):
    rng, model = random.Random(any_seed), family_folder(FAMILIES[any_seed % len(FAMILIES)])
    folders, requests = adapters_of(model), min(50 + 5 * any_seed, 250)  # on each side of a restart
    with LLM(model, max_model_len=CONTEXT, lora_modules=folders, **ALONE) as alone:
        oracle = Oracle(alone, rng, counts)
        monkeypatch.setattr(loader, "plan_kv_cache", functools.partial(small_cache, rng))
        for is_last in (False, True):
            with LLM(model, **random_options(rng, model, family_folder("qwen3_5"))) as llm:
                Callers(llm, oracle, folders, rng, counts).run(requests)
                for session in llm.sessions() if is_last else ():
                    session.delete()
