"""The router of a mixture of experts, as `ops.Routing` describes it."""

import math

import torch
from torch import Tensor

from warmline.program.ops import Route, Routing


def route(op: Route, logits: Tensor, *per_expert: Tensor) -> Tensor:
    routing = op.routing
    scores = logits.sigmoid() if routing.scoring == "sigmoid" else logits.softmax(1)
    ranked = scores + per_expert[0] if op.has_correction_bias else scores
    if routing.top_groups < routing.groups:
        ranked = _within_top_groups(ranked, routing)
    chosen = ranked.topk(routing.top_k).indices
    weights = scores.gather(1, chosen)
    if routing.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + routing.epsilon)
    if len(per_expert) > op.has_correction_bias:
        weights = weights * per_expert[-1].gather(1, chosen)
    return torch.cat([chosen.float(), weights * routing.scale], 1)


def _within_top_groups(scores: Tensor, routing: Routing) -> Tensor:
    grouped = scores.unflatten(1, (routing.groups, -1))
    totals = grouped.topk(routing.group_top_k).values.sum(2, keepdim=True)
    worst = totals.topk(routing.groups - routing.top_groups, 1, largest=False).indices
    return (grouped + torch.zeros_like(totals).scatter(1, worst, -math.inf)).flatten(1)
