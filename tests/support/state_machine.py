"""The stress test's state machine: callers of engines that step only when they are told to."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import tiny
from assortment import USERS
from checks import assert_idle, bits
from vision import IMAGE_TOKEN, asked, file_of, picture
from warmline import SamplingParams
from warmline.engine.request import Request, RequestOptions
from warmline.errors import ContextLengthError
from warmline.inputs.calibration_text import DOCUMENT
from warmline.runtime.pooling import Pooler
from workloads import random_params

NAMES = ("a", "b", "c")  # which adapters are loaded under
# Of one size, so that only their digests tell their tokens apart.
PICTURES = [file_of(picture(seed, 24, 24)) for seed in range(3)]
QUESTIONS = 40  # a model, besides sessions' turns, since each is also answered alone


@dataclass(frozen=True, eq=False)
class Question:
    prompt: list[int]
    params: SamplingParams
    images: tuple = ()


@dataclass(eq=False)
class Flight:
    request: Request
    expected: tuple
    turn: object = None
    is_strangers: bool = False
    events: list = field(default_factory=list)


class Oracle:
    """Makes up questions, and answers each alone."""

    def __init__(self, llm, stems, placeholder, rng, counts):
        """Models share `stems`, so that one which took another's blocks would show."""
        self._rng, self._counts, self._llm = rng, counts, llm
        self._stems, self.placeholder = stems, placeholder  # of an image, if the model takes any
        self._asked, self._answers = [], {}

    def question(self):
        rng = self._rng
        if rng.randrange(QUESTIONS) < len(self._asked):
            return rng.choice(self._asked)
        stem = rng.choice(self._stems)[: rng.choice([9, 13, 15, 16, 29, 32, 46, 64, 100])]
        prompt, images = stem + tiny.random_tokens(rng, rng.choice([1, 1, 2, 17])), ()
        if self.placeholder and rng.random() < 0.7:
            prompt, images = self._illustrated(prompt)
        self._asked.append(Question(prompt, self.params(), images))
        return self._asked[-1]

    def _illustrated(self, prompt):
        rng, loaded = self._rng, self._llm._loaded
        vision, at = loaded.plan.vision, rng.choice([0, 9, 16])
        files = vision.checker.check(rng.choices(PICTURES, k=rng.choice([1, 1, 2])))
        shown = loaded.encode(vision.expand(self.placeholder * len(files), files), False)
        text = [token for token in prompt[:60] if token < IMAGE_TOKEN]
        prompt = text[:at] + shown + text[at:]
        return prompt, vision.locate(prompt, files)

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
            loaded = self._llm._loaded
            options = RequestOptions(adapter=loaded.adapters.get(adapter), images=question.images)
            (result,) = loaded.run([loaded.request(question.prompt, question.params, options)])
            self._answers[question, adapter] = bits(result)
            tokens = question.prompt + result.outputs[0].token_ids
            self._stems.append([token for token in tokens if token < tiny.VOCABULARY])
            self._counts["requests run alone"] += 1
        return self._answers[question, adapter]


def run(everyone, rng, requests):
    """Until that many have arrived. The engines step at the same time, on what they share."""

    def step():
        list(pool.map(Callers.take_steps, everyone, rng.choices([1, 2, 4, 12], k=len(everyone))))
        for callers in everyone:
            callers.collect()

    weights = {action: weight for each in everyone for action, weight in each.actions().items()}
    weights[step] = rng.choice([4, 8, 16])
    with ThreadPoolExecutor(len(everyone)) as pool:
        while sum(callers.arrivals for callers in everyone) < requests:
            rng.choices(list(weights), list(weights.values()))[0]()
        deadline = time.monotonic() + 60
        while any(callers.flights for callers in everyone):
            assert time.monotonic() < deadline
            step()
    for callers in everyone:
        callers.finish()


class Callers:
    """Of one model. Its engine steps only when asked, so a seed fixes the order of events."""

    def __init__(self, llm, rng, counts):
        self._llm, self._rng, self._counts = llm, rng, counts
        self._engine = llm._loaded.engine
        self._take_step, self._engine._step = self._engine._step, lambda: False
        self.flights, self._cancelled, self.arrivals = [], [], 0

    def actions(self):
        """With their weights."""
        return {self.arrive: 20, self.cancel: 3}

    def cancel(self):
        if not self.flights:
            return
        flight = self.flights.pop(self._rng.randrange(len(self.flights)))
        self._engine.abort([flight.request])
        self._check_beginning(flight)
        flight.events.clear()
        self._cancelled.append(flight)
        self._counts["cancels"] += 1

    def take_steps(self, count):
        def take():
            for _ in range(count):
                self._take_step()
                audit(self._engine.scheduler)

        self._engine.call(take)

    def collect(self):
        for flight in list(self.flights):
            if flight.events and isinstance(last := flight.events[-1], Exception):
                raise last
            if flight.events and flight.events[-1].finished:
                self.flights.remove(flight)
                self._land(flight)

    def finish(self):
        assert not any(flight.events for flight in self._cancelled)
        assert_idle(self._llm)
        self._counts["adapter page-ins"] += self._engine.scheduler.lora_slots.page_ins
        self._counts["images encoded"] += self._engine.encoder.images_encoded

    def _submit(self, flight, user):
        flight.request.assign_to(user)
        self.flights.append(flight)
        self._engine.submit([flight.request], flight.events.append)
        self.arrivals += 1
        self._counts["requests"] += 1


class EmbeddingCallers(Callers):
    def __init__(self, llm, alone, rng, counts):
        super().__init__(llm, rng, counts)
        self._alone = alone

    def arrive(self):
        start, length = self._rng.choice([0, 7, 400]), self._rng.choice([3, 20, 60, 150])
        text = DOCUMENT[start : start + length]
        (request,) = Pooler(self._llm._loaded).embed(text).requests
        self._submit(Flight(request, self._alone(text)), self._rng.choice(USERS))

    def _check_beginning(self, flight):
        assert not flight.events

    def _land(self, flight):
        assert flight.request.vectors[0].tobytes() == flight.expected
        self._counts["embeddings"] += 1


class ChatCallers(Callers):
    def __init__(self, llm, oracle, folders, rng, counts):
        super().__init__(llm, rng, counts)
        self._oracle, self._folders = oracle, folders
        self._sessions = llm.sessions()
        self._loaded = {}  # a key of `folders`, by name

    def actions(self):
        return super().actions() | {
            self.swap_adapter: 1,
            self.take_turn: 1,
            self.change_session: 0.5,
        }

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
            images=question.images,
        )
        stranger = rng.randbytes(8).hex()
        (user,) = rng.choices([*USERS, stranger], [12, 4, 1, 1])
        request = loaded.request(question.prompt, params, delivery)
        self._submit(Flight(request, expected, is_strangers=user == stranger), user)

    def take_turn(self):
        if not (session := self._idle_session()):
            self._sessions.append(session := self._llm.session())
        session.adapter = name = self._rng.choice([None, *self._loaded])
        params = replace(self._oracle.params(), n=1)
        pictures = self._rng.sample(
            PICTURES, self._rng.randrange(2) * bool(self._oracle.placeholder)
        )
        content = asked(*pictures, "the other")["content"]
        try:
            turn = session._turn(content, params, False, stream=self._rng.random() < 0.5)
        except ContextLengthError:
            session.rewind()
            return
        question = Question(turn.request.prompt_tokens, params, turn.request.options.images)
        expected = self._oracle.answer(question, self._loaded.get(name))
        self._submit(Flight(turn.request, expected, turn), turn._transcript.user)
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
            self._loaded[name] = self._rng.choice(list(self._folders))
            self._llm.load_adapter(name, self._folders[self._loaded[name]])
        self._counts["adapter swaps"] += 1

    def _check_beginning(self, flight):
        for said, whole in zip(joined(flight)[1], flight.expected[1], strict=True):
            assert said.logprobs == whole.logprobs[: len(said.logprobs)]
            assert whole.text.startswith(said.text)

    def _land(self, flight):
        assert joined(flight) == flight.expected
        if flight.turn:
            for event in flight.events:
                flight.turn.read(event.outputs[0])
            flight.turn.save()
        last = flight.events[-1]
        assert not (flight.is_strangers and last.num_cached_tokens)
        self._counts["replies with n > 1"] += flight.request.params.n > 1
        self._counts["replies to images"] += bool(flight.request.options.images)
        self._counts["preemptions"] += last.metrics.num_preemptions
        self._counts["guesses kept"] += last.metrics.num_accepted_tokens
        self._counts["cached tokens"] += last.num_cached_tokens

    def _idle_session(self):
        busy = {flight.turn._transcript.id for flight in self.flights if flight.turn}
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
