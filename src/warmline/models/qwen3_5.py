"""Qwen3.5: Gated DeltaNet (linear attention) in most layers, and gated attention in the rest."""

from warmline.models.family import Family
from warmline.models.layers.decoder import FULL, LINEAR, Decoder
from warmline.program.ops import Value


class Qwen35(Decoder):
    norm_weight_offset = 1.0
    has_qk_norm = True
    has_partial_rope = True

    def token_mixer(self, x: Value, layer: str, index: int) -> Value:
        default = LINEAR if (index + 1) % self.config.size("full_attention_interval", 4) else FULL
        if self.layer_type(index, default, (FULL, LINEAR)) == LINEAR:
            return self._gated_delta_net(x, f"{layer}.linear_attn")
        t, name, size = self.t, f"{layer}.self_attn", self.head_size(index)
        bias = self.config.flag("attention_bias", False)
        both = t.linear(x, f"{name}.q_proj", 2 * self.heads * size, bias=bias)
        k, v = (
            t.linear(x, f"{name}.{part}_proj", self.kv_heads(index) * size, bias=bias)
            for part in "kv"
        )
        q, gate = (t.strided_slice(both, 2 * size, offset, size) for offset in (0, size))
        return self.o_proj(t.activate(gate, "sigmoid", self.attend(q, k, v, name, index)), name)

    def _gated_delta_net(self, x: Value, name: str) -> Value:
        t, config = self.t, self.config
        heads = config.size("linear_num_value_heads", 32)
        key_size = config.size("linear_key_head_dim", 128, most=4096)
        value_size = config.size("linear_value_head_dim", 128, most=4096)
        key_width = config.divisor("linear_num_key_heads", heads) * key_size
        widths = (key_width, key_width, heads * value_size)
        taps = config.size("linear_conv_kernel_dim", 4, most=16)

        qkv, gate, *gates = self.delta_net_projections(x, name, widths, heads)
        parts = t.split(qkv, *widths)
        gates += [t.vector(f"{name}.{part}", heads) for part in ("A_log", "dt_bias")]
        weights = t.vector(f"{name}.conv1d.weight", sum(widths), 1, taps)
        filters = t.split(weights, *(width * taps for width in widths))
        convolved = [*map(t.causal_conv1d, parts, filters, (key_size, key_size, value_size))]
        q, k, v = (t.activate(part, self.activation) for part in convolved)
        mixed = t.delta_rule(q, k, v, gates, key_size)
        mixed = t.rms_norm(mixed, f"{name}.norm", self.epsilon, head_size=value_size)
        return t.linear(t.activate(gate, "silu", times=mixed), f"{name}.out_proj", self.hidden)

    def delta_net_projections(
        self, x: Value, name: str, widths: tuple[int, int, int], heads: int
    ) -> list[Value]:
        """q, k and v together, which have these `widths`; the output gate z; the gates a and b."""
        outputs = {"qkv": sum(widths), "z": widths[2], "a": heads, "b": heads}
        return [self.t.linear(x, f"{name}.in_proj_{part}", n) for part, n in outputs.items()]


DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16,
}
# An error in a decay compounds over every later position.
GATES = ("linear_attn.in_proj_a", "linear_attn.in_proj_b")
MTP = r"mtp\..*"
FAMILY = Family(Qwen35.trace, DEFAULTS, keep_in_fp32=GATES, spare=MTP)
