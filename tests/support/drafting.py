"""Random heads of each kind, and what they draft according to PyTorch and transformers."""

import random

import torch

import tiny
from checks import all_tokens, greedy, reference_model
from warmline import LLM
from warmline.tools.drafter_training import training
from warmline.tools.drafter_training.heads import KINDS, Eagle3, Target

LAYER_IDS = [1, 0, 1]
PROMPT = tiny.random_tokens(random.Random(0), 45)


def save_head(model, kind, folder):
    torch.manual_seed(0)
    reference = reference_model(model)
    embedding, head = reference.get_input_embeddings(), reference.get_output_embeddings()
    everything = torch.arange(len(head.weight))
    ids = everything[5::2] if kind in ("eagle3", "medusa") else everything
    head = KINDS[kind](Target(embedding.weight.detach(), head.weight.detach(), ids, LAYER_IDS))
    head.depth = 3
    with torch.no_grad():
        for parameter in head.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    training.save(head, folder)
    return head


def drafts_of(model, drafter, **options):
    """For each draft: the tokens before it, and its draft tokens with their log probabilities."""
    drafts = []
    fixed = {"speculative_model": drafter, "num_speculative_tokens": 3, "dtype": "float32"}
    with LLM(model, **fixed | options) as llm:
        backend = llm._loaded.engine.backend
        result = backend.result

        def recording():
            step = backend._submitted[0]
            (outcome,) = outcomes = result()
            if step.program == 1 and outcome.tokens:
                drafts.append((step, []))
            if step.program and outcome.tokens:
                drafts[-1][1].append((outcome.tokens[0], outcome.scores[0].logprobs[0]))
            return outcomes

        backend.result = recording
        (output,) = llm.generate(PROMPT, greedy(12))
    assert len(drafts) > 5
    return [(all_tokens(step, output), drafted) for step, drafted in drafts], output


@torch.no_grad()
def draft_logprobs(model, head, tokens, drafted):
    """Over the whole vocabulary, for each draft token, after `tokens` and earlier ones."""
    everything = torch.tensor([tokens + drafted])
    states = model(everything, output_hidden_states=True).hidden_states
    hidden = (
        torch.cat([states[i] for i in LAYER_IDS], -1) if isinstance(head, Eagle3) else states[-1]
    )
    rows = torch.full((len(drafted), len(head.target.head)), -torch.inf)
    for depth, state in enumerate(head(hidden, everything)[: len(drafted)]):
        rows[depth, head.target.ids] = head.logits(state[0, len(tokens) - 2], depth).log_softmax(-1)
    return rows
