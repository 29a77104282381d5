"""The BERT encoder: learned positions, post-norm, a plain MLP. A family overrides what differs."""

from collections.abc import Sequence
from typing import NamedTuple

from warmline.models.family import MAX_LAYERS, Config
from warmline.program.ops import Value
from warmline.program.program import Program
from warmline.program.tracer import Tracer


class LayerNames(NamedTuple):
    """Of a layer's modules, as the checkpoint has them. The defaults are BERT's."""

    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


class Encoder:
    prefix = "bert."
    names = LayerNames()
    has_bias = True
    embedding_norm = "embeddings.LayerNorm"

    def __init__(self, config: Config) -> None:
        self.config, self.t = config, Tracer()
        self.hidden = config.size("hidden_size")
        self.head_size, rest = divmod(self.hidden, config.size("num_attention_heads"))
        if rest:
            raise config.refuse("num_attention_heads", "it must divide the hidden size")
        if config.flag("is_decoder", False):
            raise config.refuse("is_decoder", "this architecture is supported only as an encoder")
        config.choice("position_embedding_type", ("absolute",))
        self.epsilon = config.number("layer_norm_eps", 1e-12)

    @classmethod
    def trace(cls, config: Config) -> Program:
        encoder = cls(config)
        x = encoder.norm(encoder.embed(), encoder.prefix + encoder.embedding_norm)
        for index in range(config.size("num_hidden_layers", most=MAX_LAYERS)):
            x = encoder.layer(x, f"{encoder.prefix}{encoder.names.layers}.{index}")
        positions = encoder.positions
        return encoder.t.program(config.context_length(positions, positions), "every_row")

    @property
    def first_position(self) -> int:
        """The row of the position table that a sequence's first token gets."""
        return 0

    @property
    def positions(self) -> int:
        first = self.first_position
        return self.config.size("max_position_embeddings", 512, least=first + 1) - first

    @property
    def token_types(self) -> int:
        return self.config.size("type_vocab_size", 2, least=0)

    def embed(self) -> Value:
        t, name = self.t, f"{self.prefix}embeddings"
        x = t.embed(f"{name}.word_embeddings", self.config.size("vocab_size"), self.hidden)
        if types := self.token_types:
            table = f"{name}.token_type_embeddings"
            x = t.add(x, t.embed(table, types, self.hidden, by="token_type"))
        return self.add_positions(x, f"{name}.position_embeddings")

    def add_positions(self, x: Value, name: str) -> Value:
        rows, first = self.positions, self.first_position
        return self.t.add(x, self.t.embed(name, rows, self.hidden, by="position", first_row=first))

    def layer(self, x: Value, name: str) -> Value:
        t, names = self.t, self.names
        attended = self.attend(*self.qkv(x, name))
        x = t.add(x, self.linear(attended, f"{name}.{names.out}", self.hidden))
        x = self.norm(x, f"{name}.{names.attention_norm}")
        x = t.add(x, self.linear(self.expand(x, name), f"{name}.{names.down}", self.hidden))
        return self.norm(x, f"{name}.{names.mlp_norm}")

    def qkv(self, x: Value, layer: str) -> Sequence[Value]:
        return [self.linear(x, f"{layer}.{name}", self.hidden) for name in self.names.qkv]

    def attend(self, q: Value, k: Value, v: Value) -> Value:
        return self.t.encoder_attention(q, k, v, self.head_size)

    def expand(self, x: Value, layer: str) -> Value:
        """The MLP, up to its activation."""
        x = self.linear(x, f"{layer}.{self.names.up}", self.config.size("intermediate_size"))
        return self.t.activate(x, self.config.activation("hidden_act", "gelu"))

    def linear(self, x: Value, name: str, width: int) -> Value:
        return self.t.linear(x, name, width, bias=self.has_bias)

    def norm(self, x: Value, name: str) -> Value:
        return self.t.layer_norm(x, name, self.epsilon)
