"""The Llama decoder: pre-norm, RoPE, GQA, a gated MLP. A family overrides what differs."""

from collections.abc import Hashable, Sequence
from functools import cached_property

from warmline.models.family import MAX_LAYERS, Config
from warmline.models.layers.rope import Rope, read_rope
from warmline.program.ops import Value
from warmline.program.program import Program
from warmline.program.tracer import Tracer

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


class Decoder:
    norm_weight_offset = 0.0  # 1 for a zero-centred RMSNorm, which scales by 1 + weight
    has_qk_norm = False  # an RMSNorm on each head of the queries and keys
    has_attention_sinks = False  # a learned logit per head, which takes a share of the softmax
    has_partial_rope = False  # whether it honours partial_rotary_factor
    activation_field, epsilon_field = "hidden_act", "rms_norm_eps"
    embedding_name = "model.embed_tokens"

    def __init__(self, config: Config, t: Tracer | None = None, lag: int = 0) -> None:
        """A draft head passes its own tracer, and `lag`: the first positions that it never sees."""
        self.config, self.t, self.lag = config, t or Tracer(), lag
        self.hidden, self.heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.epsilon = config.number(self.epsilon_field, 1e-6)
        self.activation = config.activation(self.activation_field, "silu")
        self._rope_tables: dict[Hashable, Value] = {}

    @classmethod
    def trace(cls, config: Config) -> Program:
        decoder = cls(config)
        x = decoder.embed()
        for index in range(decoder.layers):
            decoder.t.begin_layer(x)
            name = f"model.layers.{index}"
            x = decoder.layer(x, decoder.input_norm(x, name), name, index)
        decoder.t.begin_layer(x)
        decoder.logits(decoder.final_norm(x))
        return decoder.t.program(decoder.context_length)

    @property
    def layers(self) -> int:
        return self.config.size("num_hidden_layers", most=MAX_LAYERS)

    @cached_property
    def context_length(self) -> int:
        return self.rope(self.layers - 1).context_length

    def embed(self) -> Value:
        vocabulary = self.config.size("vocab_size")
        return self.t.embed(
            self.embedding_name, vocabulary, self.hidden, tied_to=self._tied("lm_head")
        )

    def logits(self, x: Value) -> Value:
        vocabulary = self.config.size("vocab_size")
        return self.t.linear(x, "lm_head", vocabulary, tied_to=self._tied(self.embedding_name))

    def layer(self, x: Value, normed: Value, name: str, index: int) -> Value:
        x = self.residual(x, self.token_mixer(normed, name, index))
        normed = self.norm(x, f"{name}.post_attention_layernorm")
        return self.residual(x, self.feed_forward(normed, name, index))

    def residual(self, x: Value, branch: Value) -> Value:
        return self.t.add(x, branch)

    def input_norm(self, x: Value, layer: str) -> Value:
        return self.norm(x, f"{layer}.input_layernorm")

    def final_norm(self, x: Value) -> Value:
        return self.norm(x, "model.norm")

    def norm(self, x: Value, name: str, head_size: int | None = None) -> Value:
        return self.t.rms_norm(
            x, name, self.epsilon, head_size=head_size, plus=self.norm_weight_offset
        )

    def token_mixer(self, x: Value, layer: str, index: int) -> Value:
        name = f"{layer}.self_attn"
        q, k, v = self.qkv_proj(x, name, index)
        return self.o_proj(self.attend(q, k, v, name, index), name)

    def qkv_proj(self, x: Value, name: str, index: int) -> Sequence[Value]:
        size, bias = self.head_size(index), self.config.flag("attention_bias", False)
        heads = {"q": self.heads, "k": self.kv_heads(index), "v": self.kv_heads(index)}
        return [
            self.t.linear(x, f"{name}.{part}_proj", n * size, bias=bias)
            for part, n in heads.items()
        ]

    def attend(self, q: Value, k: Value, v: Value, name: str, index: int) -> Value:
        size, window = self.head_size(index), self.window(index)
        if self.has_qk_norm:
            q, k = self.norm(q, f"{name}.q_norm", size), self.norm(k, f"{name}.k_norm", size)
        q, k = self.apply_rope(q, index), self.apply_rope(k, index)
        window = window if window and window < self.context_length else None
        scale, cap = self.attention_scale(index), self.soft_cap("attn_logit_softcapping")
        sinks = self.t.vector(f"{name}.sinks", self.heads) if self.has_attention_sinks else None
        return self.t.attention(q, k, v, size, scale, window, self.lag, soft_cap=cap, sinks=sinks)

    def soft_cap(self, field: str) -> float | None:
        return self.config.number(field) if self.config.get(field) else None

    def o_proj(self, x: Value, name: str) -> Value:
        bias = self.config.flag("attention_bias", False)
        return self.t.linear(x, f"{name}.o_proj", self.hidden, bias=bias)

    def apply_rope(self, x: Value, index: int) -> Value:
        if (kind := self.rope_kind(index)) not in self._rope_tables:
            rope = self.rope(index)
            self._rope_tables[kind] = self.t.rope_table(rope.frequencies, rope.factor)
        table, size = self._rope_tables[kind], self.head_size(index)
        return self.t.rope(x, table, size, self.has_interleaved_rope)

    @property
    def has_interleaved_rope(self) -> bool:
        """Whether RoPE pairs neighbouring channels, as in GPT-J, and not a head's two halves."""
        return False

    def rope_kind(self, index: int) -> Hashable:
        """Layers with equal keys share one RoPE table."""
        return self.head_size(index)

    def rope(self, index: int) -> Rope:
        return read_rope(self.config, self.head_size(index), self.has_partial_rope)

    def head_size(self, index: int) -> int:
        return self.config.size("head_dim", self.hidden // self.heads, most=4096)

    def kv_heads(self, index: int) -> int:
        return self.config.divisor("num_key_value_heads", self.heads)

    def attention_scale(self, index: int) -> float:
        return float(self.head_size(index) ** -0.5)

    def window(self, index: int) -> int | None:
        return None

    @property
    def uses_window(self) -> bool:
        """For configs that switch the sliding window on with `use_sliding_window`."""
        config = self.config
        return config.flag("use_sliding_window", False) and bool(config.get("sliding_window"))

    def window_if(self, index: int, slides_by_default: bool) -> int | None:
        """The layer's sliding window, if it has one. `layer_types` overrides the default."""
        kind = self.layer_type(index, SLIDING if slides_by_default else FULL, (FULL, SLIDING))
        return self.config.size("sliding_window") if kind == SLIDING else None

    def layer_type(self, index: int, default: str, known: tuple[str, ...]) -> str:
        return self.config.for_layer("layer_types", index, default, known)

    def feed_forward(self, x: Value, layer: str, index: int) -> Value:
        return self.mlp(x, f"{layer}.mlp", self.config.size("intermediate_size"))

    def mlp(self, x: Value, name: str, width: int) -> Value:
        t, bias = self.t, self.config.flag("mlp_bias", False)
        gate = t.linear(x, f"{name}.gate_proj", width, bias=bias)
        up = t.linear(x, f"{name}.up_proj", width, bias=bias)
        return t.linear(self.glu(gate, up), f"{name}.down_proj", self.hidden, bias=bias)

    def glu(self, gate: Value, up: Value) -> Value:
        return self.t.activate(gate, self.activation, times=up)

    @property
    def ties_embeddings(self) -> bool:
        return self.config.flag("tie_word_embeddings", False)

    def _tied(self, other: str) -> str | None:
        return other if self.ties_embeddings else None
