"""Multi-step decoding: each forward pass (round) reads the last one's samples on the device."""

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
from warmline.backends.torch.adapters import LoraScope
from warmline.backends.torch.batch import MAX_SAMPLES, Batch, bucket, buckets, locate_rows
from warmline.backends.torch.graphs import Graphs
from warmline.backends.torch.interpreter import Interpreter
from warmline.engine.step import NO_ADAPTER, Outcome, Score, Step

LOGIT_ROWS = 64  # rows of logits computed at a time, which bounds their memory

Work = tuple[Hashable, Callable[[], None]]


@dataclass
class PendingStep:
    """A submitted step, and what will be read from the device once it is over."""

    step: Step
    # Chunks of rows: their sequences (-1 for padding), lengths, ranks, tokens and logprobs.
    prompt_scores: list[tuple[Tensor, ...]] = field(default_factory=list)
    scores: list[tuple[Tensor, ...]] = field(default_factory=list)
    vectors: dict[int, Tensor] = field(default_factory=dict)  # by sequence
    ending: tuple[Tensor, ...] = ()  # each sequence's length, failure and new tokens

    def outcomes(self) -> list[Outcome]:
        step = self.step
        lengths, failures, tokens = (tensor.cpu().numpy() for tensor in self.ending)
        prompts = _by_sequence(self.prompt_scores, step.settings["prompt_logprobs"])
        replies = _by_sequence(self.scores, step.settings["logprobs"])
        outcomes = []
        for index, known in enumerate(step.known):
            prompt, reply = list(prompts[index].values()), replies[index]
            failed = failures[index] or any(np.isnan(score.logprobs[0]) for score in prompt)
            scores = [reply[length] for length in range(known, lengths[index]) if reply]
            vectors = self.vectors[index].cpu().numpy() if index in self.vectors else None
            failed = failed or (vectors is not None and not np.isfinite(vectors).all())
            sampled = tokens[index, : lengths[index] - known].tolist()
            outcomes.append(Outcome(sampled, prompt, scores, bool(failed), vectors))
        return outcomes


def _by_sequence(chunks: list[tuple[Tensor, ...]], counts: NDArray[Any]) -> list[dict[int, Score]]:
    """Scores by sequence, then by length. A later round overwrites a rejected draft token's."""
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
        widths = {interpreter.body_output.width for interpreter in programs}
        self._hidden = {width: torch.zeros((self._rows, width), device=device) for width in widths}
        self._logits = torch.zeros((self._logit_rows, batch.stops.shape[1]), device=device)
        # The sequence, length and token of each sample in a round, with room for padding.
        self._samples = torch.zeros(
            (3, self._rows + self._logit_rows), dtype=torch.int64, device=device
        )
        self._first_sample = torch.zeros((), dtype=torch.int64, device=device)
        self._failed = torch.zeros(len(batch.tokens), dtype=torch.bool, device=device)

    def capture(self) -> None:
        """Captures each CUDA graph on padding rows, largest first so the rest reuse its memory."""
        for program, interpreter in enumerate(self._programs):
            if interpreter.program.output != "logits":  # whose steps are all prefill, and eager
                continue
            scopes: list[LoraScope] = ["nothing"] if program else ["linears", "nothing"]
            for rows, scope in product(buckets(self._rows)[::-1], scopes):
                self._graphs.capture(*self._body(program, rows, scope))
            for rows, scope, is_plain in product(
                buckets(self._logit_rows)[::-1], scopes, (False, True)
            ):
                self._graphs.capture(*self._tail(program, rows, scope, is_plain))
        self._graphs.capture("advance", self._advance)

    def launch(self, step: Step, rounds: int, scope: LoraScope) -> PendingStep:
        batch, known, pending = self._batch, step.known, PendingStep(step)
        counts = np.minimum(step.ends - known + 1, step.limits).clip(min=0)
        batch.load(step, counts)
        self._failed.zero_()
        first_new, is_plain = batch["known"][:, None].clone(), sampler.is_plain(step)
        rows, samples = int((step.ends - step.starts).sum()), int(counts.sum())
        for round in range(rounds):
            self._graphs.run(*self._body(step.program, bucket(rows, self._rows), scope))
            if round == 0:
                pending.prompt_scores += self._score_prompts(step, scope)
                pending.vectors = dict(self._read_results(step, scope))
            for first in range(0, samples, self._logit_rows):
                height = bucket(samples - first, self._logit_rows)
                self._first_sample.fill_(first)
                self._graphs.run(*self._tail(step.program, height, scope, is_plain))
                if (listed := int(step.settings["logprobs"].max())) >= 0:
                    sequence, length, token = self._samples[:, first : first + height].clone()
                    pending.scores.append(
                        (sequence, length, *sampler.score(self._logits[:height], token, listed))
                    )
            self._graphs.run("advance", self._advance)
            rows = samples = int((counts > 0).sum())
        new = first_new + torch.arange(int(step.limits.max()), device=first_new.device)
        tokens = batch.tokens.gather(1, new.clamp(max=batch.tokens.shape[1] - 1))
        pending.ending = (batch["known"].clone(), self._failed.clone(), tokens)
        return pending

    def _body(self, program: int, count: int, scope: LoraScope) -> Work:
        interpreter = self._programs[program]

        def work() -> None:
            hidden = interpreter.hidden(self._batch.placed_rows(count), scope)
            self._hidden[hidden.shape[1]][:count] = hidden

        return ("eager" if self._batch.placed else "body", program, count, scope), work

    def _tail(self, program: int, count: int, scope: LoraScope, is_plain: bool) -> Work:
        return ("tail", program, count, scope, is_plain), partial(
            self._sample, program, count, scope, is_plain
        )

    def _sample(self, program: int, count: int, scope: LoraScope, is_plain: bool) -> None:
        batch = self._batch
        places = self._first_sample + torch.arange(count, device=self._logits.device)
        sequence, index, is_live = locate_rows(batch.sample_counts(), places)
        length = batch["known"][sequence] + index
        self._logits[:count] = logits = self._logits_of(program, sequence, length, is_live, scope)
        token = sampler.sample(
            logits, batch, sequence, length, places * is_live, is_plain, self._kernels
        )
        self._samples[:, places] = torch.stack([torch.where(is_live, sequence, -1), length, token])

    def _logits_of(
        self, program: int, sequence: Tensor, length: Tensor, is_live: Tensor, scope: LoraScope
    ) -> Tensor:
        """The logits of the token that follows the first `length` tokens of each `sequence`."""
        batch, interpreter = self._batch, self._programs[program]
        rows = batch.rows(len(sequence))
        row = (rows.counts.cumsum(0) - batch["end"])[sequence] + length - 1
        hidden = self._hidden[interpreter.body_output.width][row * is_live]
        slot = torch.where(is_live, batch["slot"][sequence], NO_ADAPTER)
        return interpreter.logits(hidden, replace(rows, slot=slot), scope)

    def _score_prompts(self, step: Step, scope: LoraScope) -> Iterator[tuple[Tensor, ...]]:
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
            logits = self._logits_of(step.program, sequence, length, sequence >= 0, scope)
            token = self._batch.tokens[sequence, length].long()
            yield (
                sequence,
                length,
                *sampler.score(logits, token, int(settings["prompt_logprobs"].max())),
            )

    def _read_results(self, step: Step, scope: LoraScope) -> Iterator[tuple[int, Tensor]]:
        """The rows that the program declares, of each sequence that asks for them."""
        output, device = self._programs[step.program].program.output, self._logits.device
        for index in np.flatnonzero(step.settings["pooled_from"] >= 0).tolist():
            first, end = int(step.settings["pooled_from"][index]), int(step.known[index])
            wanted = {"every_row": (first, end), "first_row": (first, first + 1)}
            first, end = wanted.get(output, (end - 1, end))
            first, end = max(first, int(step.starts[index])), min(end, int(step.ends[index]))
            if first < end:
                length = torch.arange(first + 1, end + 1, device=device)
                sequence = torch.full_like(length, index)
                yield index, self._logits_of(step.program, sequence, length, sequence >= 0, scope)

    def _advance(self) -> None:
        """Verifies drafts: accepts samples up to and including the first that differs."""
        batch, counts = self._batch, self._batch.sample_counts()[:, None]
        index = torch.arange(MAX_SAMPLES, device=counts.device)
        tokens = self._samples[2][(counts.cumsum(0) - counts + index) * (index < counts)]
        positions, is_finite = batch["known"][:, None] + index, tokens >= 0
        positions = positions.clamp(max=batch.tokens.shape[1] - 1)
        drafted, tokens = batch.tokens.gather(1, positions), tokens.clamp(min=0)
        goes_on = is_finite & ~batch.stops.gather(1, tokens) & (index + 1 < batch["limit"][:, None])
        leads_on = goes_on & (index + 1 < counts) & (tokens == drafted)
        last, has_sampled = leads_on.cumprod(1).sum(1, keepdim=True), counts[:, 0] > 0
        batch.tokens.scatter_(1, positions, torch.where(index < counts, tokens.int(), drafted))

        has_failed = has_sampled & ~is_finite.gather(1, last)[:, 0]
        taken = (last[:, 0] + 1) * has_sampled - has_failed.long()
        self._failed |= has_failed
        batch["known"].add_(taken)
        batch["limit"].sub_(taken)
        batch["end"].copy_(torch.where(has_sampled, batch["known"], batch["end"]))
        batch["start"].copy_(batch["end"] - (has_sampled & goes_on.gather(1, last)[:, 0]).long())
        batch.is_masked.zero_()
