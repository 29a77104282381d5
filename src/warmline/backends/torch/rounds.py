"""A step's rounds, which feed on their own samples without waiting for the device."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmline.backends.torch import sampler
from warmline.backends.torch.adapters import Kind
from warmline.backends.torch.batch import MOST_SAMPLES, Batch, bucket, buckets, spread
from warmline.backends.torch.graphs import Graphs
from warmline.backends.torch.interpreter import Interpreter
from warmline.engine.step import NO_ADAPTER, Outcome, Score, Step

LOGIT_ROWS = 64  # computed at a time

Work = tuple[Hashable, Callable[[], None]]


@dataclass
class Underway:
    """A submitted step, and what will be read from the device once it is over."""

    step: Step
    # Each has rows' sequences (-1 for padding), lengths, ranks, tokens and log probabilities.
    prompt_scores: list[tuple[Tensor, ...]] = field(default_factory=list)
    scores: list[tuple[Tensor, ...]] = field(default_factory=list)
    ending: tuple[Tensor, ...] = ()  # each sequence's length, failure and new tokens

    def outcomes(self) -> list[Outcome]:
        step = self.step
        lengths, failures, tokens = (tensor.cpu().numpy() for tensor in self.ending)
        prompts = _by_sequence(self.prompt_scores, step.settings["prompt_logprobs"])
        replies = _by_sequence(self.scores, step.settings["logprobs"])
        outcomes = []
        for index, known in enumerate(step.tokens.lengths - step.drafts):
            prompt, reply = list(prompts[index].values()), replies[index]
            failed = failures[index] or any(np.isnan(score.logprobs[0]) for score in prompt)
            scores = [reply[length] for length in range(known, lengths[index]) if reply]
            outcomes.append(
                Outcome(
                    tokens[index, : lengths[index] - known].tolist(), prompt, scores, bool(failed)
                )
            )
        return outcomes


def _by_sequence(chunks: list[tuple[Tensor, ...]], counts: NDArray[Any]) -> list[dict[int, Score]]:
    """And by length, where a later round's takes the place of a rejected guess's."""
    found: list[dict[int, Score]] = [{} for _ in counts]
    for chunk in chunks:
        for index, length, rank, tokens, logprobs in zip(
            *(t.cpu().numpy() for t in chunk), strict=True
        ):
            if index >= 0 and (listed := counts[index] + 1):
                found[index][length] = Score(int(rank), tokens[:listed], logprobs[:listed])
    return found


class Rounds:
    def __init__(
        self, programs: list[Interpreter], batch: Batch, graphs: Graphs, kernels: ModuleType
    ) -> None:
        self._programs, self._batch, self._graphs, self._kernels = programs, batch, graphs, kernels
        self._rows, device = len(batch.is_masked), batch.tokens.device
        self._logit_rows = min(self._rows, LOGIT_ROWS)
        widths = {interpreter.program.hidden.width for interpreter in programs}
        self._hidden = {width: torch.zeros((self._rows, width), device=device) for width in widths}
        self._logits = torch.zeros((self._logit_rows, batch.stops.shape[1]), device=device)
        # Of the samples of a round, and after them, of the padding: sequence, length and token.
        self._samples = torch.zeros(
            (3, self._rows + self._logit_rows), dtype=torch.int64, device=device
        )
        self._first_sample = torch.zeros((), dtype=torch.int64, device=device)
        self._failed = torch.zeros(len(batch.tokens), dtype=torch.bool, device=device)

    def capture(self) -> None:
        """On padding alone. The largest come first, so that the rest reuse their memory."""
        for program in range(len(self._programs)):
            kinds: list[Kind] = ["nothing"] if program else ["linears", "nothing"]
            for rows, kind in product(buckets(self._rows)[::-1], kinds):
                self._graphs.capture(*self._body(program, rows, kind))
            for rows, kind, is_plain in product(
                buckets(self._logit_rows)[::-1], kinds, (False, True)
            ):
                self._graphs.capture(*self._tail(program, rows, kind, is_plain))
        self._graphs.capture("advance", self._advance)

    def launch(self, step: Step, rounds: int, kind: Kind) -> Underway:
        batch, known, underway = self._batch, step.tokens.lengths - step.drafts, Underway(step)
        counts = np.minimum(step.ends - known + 1, step.limits).clip(min=0)
        batch.load(step, counts)
        self._failed.zero_()
        first_new, is_plain = batch["known"][:, None].clone(), sampler.is_plain(step)
        rows, samples = int((step.ends - step.starts).sum()), int(counts.sum())
        for round in range(rounds):
            self._graphs.run(*self._body(step.program, bucket(rows, self._rows), kind))
            if round == 0:
                underway.prompt_scores += self._score_prompts(step, kind)
            for first in range(0, samples, self._logit_rows):
                height = bucket(samples - first, self._logit_rows)
                self._first_sample.fill_(first)
                self._graphs.run(*self._tail(step.program, height, kind, is_plain))
                if (listed := int(step.settings["logprobs"].max())) >= 0:
                    sequence, length, token = self._samples[:, first : first + height].clone()
                    underway.scores.append(
                        (sequence, length, *sampler.score(self._logits[:height], token, listed))
                    )
            self._graphs.run("advance", self._advance)
            rows = samples = int((counts > 0).sum())
        new = first_new + torch.arange(int(step.limits.max()), device=first_new.device)
        tokens = batch.tokens.gather(1, new.clamp(max=batch.tokens.shape[1] - 1))
        underway.ending = (batch["known"].clone(), self._failed.clone(), tokens)
        return underway

    def _body(self, program: int, count: int, kind: Kind) -> Work:
        interpreter = self._programs[program]

        def work() -> None:
            hidden = interpreter.hidden(self._batch.rows(count), kind)
            self._hidden[hidden.shape[1]][:count] = hidden

        return ("body", program, count, kind), work

    def _tail(self, program: int, count: int, kind: Kind, is_plain: bool) -> Work:
        return ("tail", program, count, kind, is_plain), partial(
            self._sample, program, count, kind, is_plain
        )

    def _sample(self, program: int, count: int, kind: Kind, is_plain: bool) -> None:
        batch = self._batch
        places = self._first_sample + torch.arange(count, device=self._logits.device)
        sequence, index, is_live = spread(batch.sample_counts(), places)
        length = batch["known"][sequence] + index
        self._logits[:count] = logits = self._logits_of(program, sequence, length, is_live, kind)
        token = sampler.sample(
            logits, batch, sequence, length, places * is_live, is_plain, self._kernels
        )
        self._samples[:, places] = torch.stack([torch.where(is_live, sequence, -1), length, token])

    def _logits_of(
        self, program: int, sequence: Tensor, length: Tensor, is_live: Tensor, kind: Kind
    ) -> Tensor:
        """For the token that follows that many of each sequence's."""
        batch, interpreter = self._batch, self._programs[program]
        rows = batch.rows(len(sequence))
        row = (rows.counts.cumsum(0) - batch["end"])[sequence] + length - 1
        hidden = self._hidden[interpreter.program.hidden.width][row * is_live]
        slot = torch.where(is_live, batch["slot"][sequence], NO_ADAPTER)
        return interpreter.logits(hidden, replace(rows, slot=slot), kind)

    def _score_prompts(self, step: Step, kind: Kind) -> Iterator[tuple[Tensor, ...]]:
        settings = step.settings
        firsts, ends = (
            np.maximum(step.starts, step.scored_from),
            np.minimum(step.ends, settings["prompt_length"] - 1),
        )
        scored = np.flatnonzero(settings["prompt_logprobs"] >= 0)
        wanted = [
            (index, position + 1)
            for index in scored
            for position in range(firsts[index], ends[index])
        ]
        for first in range(0, len(wanted), self._logit_rows):
            sequence, length = torch.tensor(
                wanted[first : first + self._logit_rows], device=self._logits.device
            ).T
            logits = self._logits_of(step.program, sequence, length, sequence >= 0, kind)
            token = self._batch.tokens[sequence, length].long()
            yield (
                sequence,
                length,
                *sampler.score(logits, token, int(settings["prompt_logprobs"].max())),
            )

    def _advance(self) -> None:
        """Keeps each sequence's samples up to the first that differs from its draft."""
        batch, counts = self._batch, self._batch.sample_counts()[:, None]
        index = torch.arange(MOST_SAMPLES, device=counts.device)
        tokens = self._samples[2][(counts.cumsum(0) - counts + index) * (index < counts)]
        positions, is_finite = batch["known"][:, None] + index, tokens >= 0
        positions = positions.clamp(max=batch.tokens.shape[1] - 1)
        guesses, tokens = batch.tokens.gather(1, positions), tokens.clamp(min=0)
        goes_on = is_finite & ~batch.stops.gather(1, tokens) & (index + 1 < batch["limit"][:, None])
        leads_on = goes_on & (index + 1 < counts) & (tokens == guesses)
        last, has_sampled = leads_on.cumprod(1).sum(1, keepdim=True), counts[:, 0] > 0
        batch.tokens.scatter_(1, positions, torch.where(index < counts, tokens.int(), guesses))

        has_failed = has_sampled & ~is_finite.gather(1, last)[:, 0]
        taken = (last[:, 0] + 1) * has_sampled - has_failed.long()
        self._failed |= has_failed
        batch["known"].add_(taken)
        batch["limit"].sub_(taken)
        batch["end"].copy_(torch.where(has_sampled, batch["known"], batch["end"]))
        batch["start"].copy_(batch["end"] - (has_sampled & goes_on.gather(1, last)[:, 0]).long())
        batch.is_masked.zero_()
