"""A prompt and its replies: decides where each ends, and turns their tokens into outputs."""

import secrets
import time
import uuid
from array import array
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

from numpy.typing import NDArray

from warmline.engine.sequence import Sequence
from warmline.engine.step import Outcome, Score, Settings
from warmline.engine.thinking_budget import ThinkingBudget
from warmline.errors import ContextLengthError, InputError
from warmline.inputs.detokenizer import Detokenizer
from warmline.inputs.grammar import AnswerCheck, Constraint, Grammar, GrammarCompiler
from warmline.inputs.pooling_prompts import PoolingPrompt
from warmline.inputs.prompt_image import PromptImage
from warmline.inputs.thinking import ThinkingFormat
from warmline.inputs.tokenizer import Tokenizer
from warmline.lora.adapter import Adapter
from warmline.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from warmline.sampling_params import SamplingParams

# Called on the engine's thread. After an exception, the request sends nothing more.
Listener = Callable[[RequestOutput | Exception], None]

GREEDY_BELOW = 1e-5  # a temperature whose inverse would overflow the logits


@dataclass(frozen=True)
class ModelConfig:
    """What requests need to know of the model."""

    tokenizer: Tokenizer
    vocabulary: int
    context_length: int
    eos_tokens: frozenset[int]
    defaults: SamplingParams
    grammars: GrammarCompiler

    def check_prompt(self, tokens: list[int], room: int) -> None:
        if not tokens:
            raise InputError("the prompt is empty")
        if len(tokens) + room > self.context_length:
            # Clients know an overflow by these first words, and read the two numbers.
            raise ContextLengthError(
                f"prompt is too long: {len(tokens)} tokens > {self.context_length - room} maximum. "
                f"The context holds only {self.context_length:,}, reply included; shorten the "
                "prompt, or raise max_model_len or kv_cache_memory_bytes"
            )
        self.check_tokens("the prompt", tokens)

    def predicted_tokens(self, text: str) -> tuple[int, ...]:
        """They are only drafts, so what the reply could never hold is left out."""
        tokens = self.tokenizer.encode(text[: 16 * self.context_length], add_special_tokens=False)
        return tuple(token for token in tokens if token < self.vocabulary)

    def check_tokens(self, where: str, tokens: list[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocabulary:
                raise InputError(
                    f"{where} has the token id {token}, "
                    f"outside the vocabulary of {self.vocabulary:,}"
                )


@dataclass(frozen=True)
class RequestOptions:
    """What a route adds to a prompt and its sampling settings."""

    is_streamed: bool = False
    adapter: Adapter | None = None
    cache_salt: str | None = None  # requests share blocks only if theirs are equal
    owner: str | None = None  # the stored conversation that it continues
    markers: tuple[str, ...] = ()  # special tokens that stay in the text, for a parser to read
    thinking: ThinkingFormat | None = None  # stop strings and schemas apply only after the thought
    thinking_budget: int | None = None  # tokens
    dropped_messages: int = 0
    images: tuple[PromptImage, ...] = ()
    # Numbers of prompt tokens after which later requests will resume, and so need recurrent state.
    snapshot_positions: tuple[int, ...] = ()
    # For tools, which read arrays from the finished `Request`: its `prompt_scores` from this
    # position on, and these of the hidden states that the model stores.
    raw_scores_from: int | None = None
    hidden_states: tuple[str, ...] = ()
    pooling: PoolingPrompt | None = None  # asks for the program's result, as `vectors`
    program: int = 0  # as in `Step`


class Request:
    def __init__(
        self,
        model: ModelConfig,
        prompt: str | None,
        tokens: list[int],
        params: SamplingParams,
        options: RequestOptions,
        grammar: Grammar | None,
        fingerprint: bytes,
    ) -> None:
        model.check_prompt(tokens, room=0 if params.max_tokens == 0 else 1)
        model.check_tokens("stop_token_ids", list(params.stop_token_ids or ()))
        model.check_tokens("logit_bias", list(params.logit_bias or ()))

        self.id = uuid.uuid4().hex
        self.prompt, self.prompt_tokens, self.params = prompt, tokens, params
        self.options = options
        self.metrics = RequestMetrics(time.monotonic())
        self._tokenizer = model.tokenizer
        self.prompt_scores: list[Score] = []  # that no output has taken
        self.hidden_states: dict[str, NDArray[Any]] = {}
        self.vectors: list[NDArray[Any]] = []
        self._owes_prompt_logprobs = (
            params.prompt_logprobs is not None and options.raw_scores_from is None
        )

        eos_tokens = () if params.ignore_eos else model.eos_tokens
        room = model.context_length if params.max_tokens is None else params.max_tokens
        seed = secrets.randbits(64) if params.seed is None else int(params.seed)
        weights = fingerprint + (options.adapter.digest if options.adapter else bytes(32))
        root_hash = sha256(weights + ascii(options.cache_salt).encode()).digest()
        # Adapters leave the vision tower alone, so they share an image's embeddings.
        images = _salted(options.images, fingerprint + ascii(options.cache_salt).encode())
        constraint = model.grammars.compile(grammar) if grammar else None
        skipped = model.tokenizer.special_ids if params.skip_special_tokens else frozenset()
        skipped -= {*map(model.tokenizer.id_of, options.markers)}
        prediction = model.predicted_tokens(params.prediction) if params.prediction else ()
        logit_bias = dict(params.logit_bias or {})
        self.choices = [
            Choice(
                self,
                index,
                Sequence(
                    tokens=array("i", tokens),
                    max_length=min(model.context_length, len(tokens) + room),
                    settings=_with_pooling(
                        _settings(params, index, seed, len(tokens), model.vocabulary),
                        options.pooling,
                    ),
                    root_hash=root_hash,
                    stop_tokens=(*eos_tokens, *(params.stop_token_ids or ())),
                    logit_bias=logit_bias,
                    is_streamed=options.is_streamed,
                    owner=options.owner,
                    program=options.program,
                    adapter=options.adapter,
                    prediction=prediction,
                    snapshot_positions=options.snapshot_positions,
                    scored=options.raw_scores_from or 0,
                    images=images,
                ),
                Detokenizer(model.tokenizer, params.stop_strings, skipped, options.thinking),
                constraint.copy() if constraint else None,
                grammar.check if grammar else None,
                model,
            )
            for index in range(params.n)
        ]

    def assign_to(self, user: str) -> None:
        """Before it is submitted. It will share the cache only with that user's requests."""
        for sequence in (choice.sequence for choice in self.choices):
            sequence.user = user
            sequence.root_hash = sha256(b"user" + sequence.root_hash + user.encode()).digest()
            sequence.images = _salted(sequence.images, b"user" + user.encode())

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    def take_output(self) -> RequestOutput | None:
        """All that is new since the last output, if it is time for another."""
        finished = self.finished
        is_ready = not self._owes_prompt_logprobs or self.choices[0].has_news
        if not (finished or (self.options.is_streamed and is_ready)):
            return None
        outputs = [choice.take_output() for choice in self.choices if choice.has_news]
        if not outputs:
            return None
        prompt_logprobs = None
        if self._owes_prompt_logprobs:
            prompt_logprobs = [None, *map(self.logprobs_of, self.prompt_scores)]
            self.prompt_scores, self._owes_prompt_logprobs = [], False
        self.metrics.num_preemptions = sum(c.sequence.preemptions for c in self.choices)
        if finished:
            self.metrics.finished_time = time.monotonic()
        return RequestOutput(
            request_id=self.id,
            finished=finished,
            prompt=self.prompt,
            prompt_token_ids=self.prompt_tokens,
            prompt_logprobs=prompt_logprobs,
            num_cached_tokens=self.choices[0].sequence.cached_tokens,
            metrics=copy(self.metrics),
            outputs=outputs,
            num_dropped_messages=self.options.dropped_messages,
            adapter=self.options.adapter.name if self.options.adapter else None,
        )

    def logprobs_of(self, score: Score) -> dict[int, Logprob]:
        ranks = (score.rank, *range(1, len(score.tokens)))
        entries = zip(score.tokens.tolist(), score.logprobs.tolist(), ranks, strict=True)
        text = self._tokenizer.token_text
        return {token: Logprob(logprob, rank, text(token)) for token, logprob, rank in entries}


class Choice:
    """One of a request's `n` replies."""

    def __init__(
        self,
        request: Request,
        index: int,
        sequence: Sequence,
        text: Detokenizer,
        constraint: Constraint | None,
        check: AnswerCheck | None,
        model: ModelConfig,
    ) -> None:
        self.request, self.index, self.sequence = request, index, sequence
        self.finish_reason: str | None = None
        self.has_news = False
        self.thinking_tokens = 0  # up to the end of its thought's closing markup
        self._stop_reason: int | str | None = None
        self._text = text
        self._constraint, self._check = constraint, check
        self._vocabulary, self._budget = model.vocabulary, None
        if (budget := request.options.thinking_budget) is not None:
            self._budget = ThinkingBudget(budget, text, model.tokenizer)
        sequence.draft_masks = constraint.preview if constraint else None
        self._restrict_next_step(generated=0)
        self._tokens: list[int] = []
        self._scores: list[Score] = []
        self._cumulative_logprob = 0.0

    def accept(self, rows: int, outcome: Outcome) -> list[int]:
        """Takes the sampled tokens up to where the reply ends, and returns those."""
        sequence = self.sequence
        sequence.scored += len(outcome.prompt_scores)
        self.request.prompt_scores += outcome.prompt_scores
        if outcome.vectors is not None:
            self.request.vectors.extend(outcome.vectors)

        kept: list[int] = []
        for token in outcome.tokens:
            kept.append(token)
            length = len(sequence.tokens) + len(kept)
            if token in sequence.stop_tokens:
                is_callers = token in (self.request.params.stop_token_ids or ())
                self.finish_reason, self._stop_reason = "stop", token if is_callers else None
                break
            was_thinking = self._text.splitter.is_thinking
            stop = self._text.push(token, may_stop=length > sequence.settings.min_length)
            if was_thinking or self._text.splitter.is_thinking:
                self.thinking_tokens = length - sequence.settings.prompt_length
            if stop:
                self.finish_reason, self._stop_reason = "stop", stop
                break
            if self._constraint and self._constraint.advance(token):
                self.finish_reason = "stop"
                break
        if kept and not self.finish_reason:
            self._restrict_next_step(length - sequence.settings.prompt_length)
        is_full = len(sequence.tokens) + len(kept) == sequence.max_length
        if is_full and rows == sequence.pending:
            self.finish_reason = self.finish_reason or "length"

        self._tokens += kept
        for score in outcome.scores[: len(kept)]:
            self._scores.append(score)
            self._cumulative_logprob += float(score.logprobs[0])
        self.has_news |= bool(kept or self.finish_reason)
        return kept

    def _restrict_next_step(self, generated: int) -> None:
        sequence, forced = self.sequence, None
        if self._budget:
            sequence.max_step_tokens = self._budget.free_tokens(generated)
            forced = self._budget.forced_token(generated)
        if forced is None:
            sequence.mask = self._constraint.mask() if self._constraint else b""
        else:  # in whole 32-bit words, as a grammar's masks are
            sequence.mask = (1 << forced).to_bytes(-(-self._vocabulary // 32) * 4, "little")
            sequence.max_step_tokens = 1

    def needs_check(self, output: CompletionOutput) -> bool:
        """A reply that the cap or the caller's own stop has cut is not expected to be valid."""
        return bool(self._check) and output.finish_reason == "stop" and output.stop_reason is None

    def check_answer(self) -> None:
        """It waits for a child process, so the caller's thread runs it and not the engine's."""
        if self._check and (problem := self._check("".join(self._text.answer_pieces))):
            raise InputError(
                f"the model's reply breaks a part of the schema that no grammar can hold: {problem}"
            )

    def take_output(self) -> CompletionOutput:
        is_scored = self.request.params.logprobs is not None
        output = CompletionOutput(
            index=self.index,
            text=self._text.take(final=self.finish_reason is not None),
            token_ids=self._tokens,
            logprobs=[*map(self.request.logprobs_of, self._scores)] if is_scored else None,
            cumulative_logprob=self._cumulative_logprob if is_scored else None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
        )
        self._tokens, self._scores, self.has_news = [], [], False
        return output


def _salted(images: tuple[PromptImage, ...], salt: bytes) -> tuple[PromptImage, ...]:
    return tuple(replace(image, digest=sha256(salt + image.digest).digest()) for image in images)


def _with_pooling(settings: Settings, prompt: PoolingPrompt | None) -> Settings:
    if prompt is None:
        return settings
    second = settings.second_segment if prompt.second_segment is None else prompt.second_segment
    return settings._replace(pooled_from=prompt.pooled_from, second_segment=second)


def _settings(
    params: SamplingParams, index: int, seed: int, prompt_length: int, vocabulary: int
) -> Settings:
    def count(logprobs: int | None) -> int:
        return -1 if logprobs is None else vocabulary if logprobs == -1 else logprobs

    temperature = 1.0 if params.temperature is None else params.temperature
    return Settings(
        # A large odd stride keeps the choices of nearby seeds apart.
        seed=(seed + index * 0xD1B54A32D192ED03) % 2**64,
        temperature=temperature if temperature >= GREEDY_BELOW else 0,
        top_p=params.top_p or 1,
        min_p=params.min_p or 0,
        top_k=max(0, params.top_k or 0),
        repetition_penalty=params.repetition_penalty or 1,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        prompt_length=prompt_length,
        min_length=prompt_length + (params.min_tokens or 0),
        logprobs=count(params.logprobs),
        prompt_logprobs=count(params.prompt_logprobs) if index == 0 else -1,
    )
