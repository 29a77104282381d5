"""The heads in PyTorch, as their papers define them, with their checkpoints' tensor names.

Each takes hidden states and tokens, shaped (text, position, ...), and gives a state for each depth.
At position i and depth d, it has read hidden state i and tokens up to i + 1 + d, and `logits` of
that state predict the token after those.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

HEAD_SIZE = 64
ROPE_THETA = 10_000.0
EPSILON = 1e-6


@dataclass(frozen=True)
class Target:
    """The parts of the target model that a head is initialised from."""

    embedding: Tensor
    head: Tensor
    ids: Tensor  # the tokens that are common enough to be learned
    layer_ids: list[int]  # whose inputs EAGLE-3 reads

    @property
    def hidden(self) -> int:
        return int(self.head.shape[1])


class Head(nn.Module):
    target: Target
    depth: int  # how many draft tokens it is trained for

    def logits(self, state: Tensor, depth: int) -> Tensor:
        """Logits over the reduced vocabulary, `target.ids`."""
        raise NotImplementedError

    def saved(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Its config and its tensors."""
        raise NotImplementedError


class Medusa(Head):
    depth = 3

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self.blocks = nn.ModuleList(
            nn.ModuleDict({"layers": nn.ModuleList([nn.Linear(target.hidden, target.hidden)])})
            for _ in range(self.depth)
        )
        self.lm_heads = nn.ModuleList(_linear_of(target.head[target.ids]) for _ in self.blocks)

    def forward(self, hidden: Tensor, tokens: Tensor) -> list[Tensor]:
        return [hidden + functional.silu(block["layers"][0](hidden)) for block in self.blocks]

    def logits(self, state: Tensor, depth: int) -> Tensor:
        return self.lm_heads[depth](state)

    def saved(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        config = {
            "model_type": "medusa",
            "hidden_size": self.target.hidden,
            "vocab_size": len(self.target.head),
            "truncated_vocab_size": len(self.target.ids),
            "num_heads": self.depth,
            "num_hidden_layers": 1,
            "medusa_fc_bias": True,
        }
        return config, self.state_dict() | {"token_map": self.target.ids}


class MlpSpeculator(Head):
    """With tied weights and a scaled input."""

    depth = 3

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target, width = target, target.hidden
        self.embedding = functional.normalize(target.embedding - target.embedding.mean(0), dim=1)
        self.proj = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(2))
        self.gain, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.head = _linear_of(target.head[target.ids] - target.head[target.ids].mean(0))

    def forward(self, hidden: Tensor, tokens: Tensor) -> list[Tensor]:
        state_weight = 0.5 ** (0.5 / self.depth)
        token_weight = math.sqrt((1 - state_weight**2) * self.target.hidden / 2)
        state, states = _normalize(hidden) / math.sqrt(2), []
        for depth in range(self.depth):
            token = self.embedding[_ahead(tokens, depth + 1)]
            mixed = self.proj[min(depth, 1)](state) + token * (token_weight / state_weight)
            state = functional.gelu(_normalize(mixed) * self.gain + self.bias)
            states.append(state)
        return states

    def logits(self, state: Tensor, depth: int) -> Tensor:
        return self.head(state)

    def saved(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        config = {
            "model_type": "mlp_speculator",
            "vocab_size": len(self.embedding),
            "emb_dim": self.target.hidden,
            "inner_dim": self.target.hidden,
            "n_predict": self.depth,
            "tie_weights": True,
            "scale_input": True,
        }
        # This layout has a row for every token. Those that were not learned get the mean one.
        head = self.head.weight.mean(0).repeat(len(self.embedding), 1)
        head[self.target.ids] = self.head.weight
        tensors = {"emb.0.weight": self.embedding, "head.0.weight": head}
        tensors |= {"ln.0.weight": self.gain, "ln.0.bias": self.bias}
        return config, tensors | self.proj.state_dict(prefix="proj.")


class _Layer(nn.Module):
    """A Llama layer, without its first norm."""

    def __init__(self, hidden: int, inputs: int) -> None:
        super().__init__()
        self.heads = max(1, min(hidden, 1024) // HEAD_SIZE)
        width, self.intermediate = self.heads * HEAD_SIZE, min(2 * hidden, 2048)

        def linears(**sizes: tuple[int, int]) -> nn.ModuleDict:
            return nn.ModuleDict({f"{n}_proj": nn.Linear(*s, bias=False) for n, s in sizes.items()})

        reading, widening = (inputs, width), (hidden, self.intermediate)
        self.self_attn = linears(q=reading, k=reading, v=reading, o=(width, hidden))
        self.mlp = linears(gate=widening, up=widening, down=widening[::-1])
        self.post_attention_layernorm = nn.RMSNorm(hidden, EPSILON)

    def forward(self, x: Tensor, normed: Tensor, earlier: list[tuple[Tensor, Tensor]]) -> Tensor:
        """A draft token attends to the text up to its position, and to earlier draft tokens."""
        q, k, v = (
            self.self_attn[f"{name}_proj"](normed).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
            for name in "qkv"
        )
        q, k = _apply_rope(q, len(earlier)) / math.sqrt(HEAD_SIZE), _apply_rope(k, len(earlier))
        earlier.append((k, v))
        (text_keys, text_values), *drafted = earlier
        length = x.shape[1]
        scores = q @ text_keys.mT + torch.full((length, length), -math.inf).triu(1)
        own = [(q * key).sum(-1, keepdim=True) for key, _ in drafted]
        weights = torch.cat([scores, *own], -1).softmax(-1)
        mixed = weights[..., :length] @ text_values
        for index, (_, value) in enumerate(drafted, length):
            mixed = mixed + weights[..., index, None] * value
        x = x + self.self_attn["o_proj"](mixed.transpose(1, 2).flatten(2))
        normed = self.post_attention_layernorm(x)
        gated = functional.silu(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed)
        return x + self.mlp["down_proj"](gated)

    def config(self, target: Target) -> dict[str, Any]:
        return {
            "model_type": "llama",
            "vocab_size": len(target.head),
            "hidden_size": target.hidden,
            "intermediate_size": self.intermediate,
            "num_hidden_layers": 1,
            "num_attention_heads": self.heads,
            "head_dim": HEAD_SIZE,
            "rope_theta": ROPE_THETA,
            "rms_norm_eps": EPSILON,
        }


class Eagle(Head):
    depth = 2

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target, self.head = target, target.head[target.ids]
        self.fc = nn.Linear(2 * target.hidden, target.hidden)
        self.layers = nn.ModuleList([_Layer(target.hidden, target.hidden)])
        with torch.no_grad():  # embeddings are far smaller than hidden states
            self.fc.weight[:, : target.hidden] /= target.embedding.std()

    def forward(self, hidden: Tensor, tokens: Tensor) -> list[Tensor]:
        states: list[Tensor] = []
        earlier: list[tuple[Tensor, Tensor]] = []
        for depth in range(self.depth):
            x = self.fc(torch.cat([self.target.embedding[_ahead(tokens, depth + 1)], hidden], -1))
            hidden = self.layers[0](x, x, earlier)
            states.append(hidden)
        return states

    def logits(self, state: Tensor, depth: int) -> Tensor:
        return state @ self.head.T

    def saved(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return self.layers[0].config(self.target), self.state_dict()


class Eagle3(Head):
    """With the norm before the residual. `hidden` has the three layers side by side."""

    depth = 2

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target, width = target, target.hidden
        self.fc = nn.Linear(len(target.layer_ids) * width, width, bias=False)
        self.midlayer = _Layer(width, 2 * width)
        self.midlayer.input_layernorm = nn.RMSNorm(width, EPSILON)
        self.midlayer.hidden_norm = nn.RMSNorm(width, EPSILON)
        self.norm = nn.RMSNorm(width, EPSILON)
        self.lm_head = _linear_of(target.head[target.ids]).requires_grad_(False)

    def forward(self, hidden: Tensor, tokens: Tensor) -> list[Tensor]:
        state, states = self.fc(hidden), []
        earlier: list[tuple[Tensor, Tensor]] = []
        for depth in range(self.depth):
            token = self.midlayer.input_layernorm(self.target.embedding[_ahead(tokens, depth + 1)])
            state = self.midlayer.hidden_norm(state)
            state = self.midlayer(state, torch.cat([token, state], -1), earlier)
            states.append(state)
        return states

    def logits(self, state: Tensor, depth: int) -> Tensor:
        return self.lm_head(self.norm(state))

    def saved(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        ids = self.target.ids
        config = self.midlayer.config(self.target) | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "draft_vocab_size": len(ids),
            "norm_before_residual": True,
            "eagle_aux_hidden_state_layer_ids": self.target.layer_ids,
        }
        return config, self.state_dict() | {"d2t": ids - torch.arange(len(ids))}


KINDS = {"eagle3": Eagle3, "eagle": Eagle, "medusa": Medusa, "mlp_speculator": MlpSpeculator}


def _ahead(tokens: Tensor, distance: int) -> Tensor:
    """Shifts tokens left. Those that wrap around land on positions that have no loss."""
    return tokens.roll(-distance, 1)


def _normalize(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=EPSILON)


def _apply_rope(x: Tensor, offset: int) -> Tensor:
    frequencies = ROPE_THETA ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    angles = (torch.arange(x.shape[2]) + offset)[:, None] * frequencies
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


def _linear_of(weight: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), bias=False)
    linear.weight = nn.Parameter(weight.clone())
    return linear
