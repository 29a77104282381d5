"""Distils the target's probabilities into a head, over the tokens that the target used most."""

import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from warmline.program.ops import Embed
from warmline.runtime.loader import ModelPlan
from warmline.system.progress import track
from warmline.tools.drafter_training.heads import KINDS, Eagle3, Head, Target
from warmline.tools.drafter_training.samples import Sample, layer_ids

DRAFT_VOCABULARY = 8192
BATCH_SIZE = 2
SHARPNESS = 1.5  # multiplies the target's logits: only its likeliest tokens are worth drafting


def train(kind: str, model: ModelPlan, samples: Sequence[Sample], epochs: int) -> Head:
    torch.manual_seed(0)
    target = target_of(model, samples)
    head, teacher = KINDS[kind](target), target.head[target.ids] * SHARPNESS
    # Hidden channels differ in size a thousandfold, so EAGLE-3 trains on standardised ones.
    sizes = torch.cat([s.layers[s.prompt_length :] for s in samples[:32]]).float().std(0) + 1e-6

    shuffled = [random.Random(epoch).sample(samples, len(samples)) for epoch in range(epochs)]
    batches = [e[at : at + BATCH_SIZE] for e in shuffled for at in range(0, len(e), BATCH_SIZE)]
    rate = 1e-3 * min(1, 768 / target.hidden)
    optimizer = torch.optim.AdamW(
        head.parameters(), rate, (0.9, 0.95), weight_decay=0.1, fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1 - step / len(batches))
    )
    for batch in track(batches, "Training"):
        hidden = pad_sequence([sample.hidden for sample in batch], batch_first=True)
        losses = [
            0.7**depth
            * functional.cross_entropy(
                logits, (hidden.roll(-1 - depth, 1)[is_scored].float() @ teacher.T).softmax(-1)
            )
            for depth, (is_scored, logits) in enumerate(_draft_logits(head, batch, sizes))
            if len(logits)
        ]
        if losses:
            torch.stack(losses).sum().backward()
        torch.nn.utils.clip_grad_norm_(head.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    if isinstance(head, Eagle3):
        head.fc.weight.data /= sizes
    return head


def target_of(model: ModelPlan, samples: Sequence[Sample]) -> Target:
    modules = model.program.modules
    table = next(m for m in modules if isinstance(m, Embed) and m.by == "token")
    embedding, head = (torch.tensor(model.checkpoint.read(m.weight)) for m in (table, modules[-1]))
    ids, counts = torch.cat([sample.tokens for sample in samples]).unique(return_counts=True)
    commonest = ids[counts.argsort(descending=True, stable=True)[:DRAFT_VOCABULARY]].sort().values
    return Target(embedding, head, commonest, layer_ids(model.program))


@torch.no_grad()
def accuracy(head: Head, samples: Sequence[Sample]) -> float:
    """The share of first draft tokens that are accepted, over greedy replies."""
    hits: list[bool] = []
    for sample in samples:
        is_scored, logits = next(_draft_logits(head, [sample], 1))
        hits += (
            head.target.ids[logits.argmax(-1)] == sample.tokens.roll(-2)[is_scored[0]]
        ).tolist()
    return sum(hits) / max(1, len(hits))


def save(head: Head, folder: Path) -> None:
    config, tensors = head.saved()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file(
        {n: t.detach().contiguous() for n, t in tensors.items()}, folder / "model.safetensors"
    )


def _draft_logits(
    head: Head, batch: Sequence[Sample], sizes: Tensor | int
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each depth: the positions that predict a token of a reply, and their logits."""
    read = [
        s.layers.float() / sizes if isinstance(head, Eagle3) else s.hidden.float() for s in batch
    ]
    tokens = pad_sequence([sample.tokens for sample in batch], batch_first=True)
    firsts = torch.tensor([[sample.prompt_length - 1] for sample in batch])
    lengths = torch.tensor([[len(sample.tokens)] for sample in batch])
    positions = torch.arange(tokens.shape[1])
    for depth, state in enumerate(head(pad_sequence(read, batch_first=True), tokens)):
        is_scored = (positions >= firsts) & (positions + 2 + depth < lengths)
        yield is_scored, head.logits(state[is_scored], depth)
