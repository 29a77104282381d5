"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's layers, with DeltaNet's projections fused."""

from warmline.models.family import Family
from warmline.models.layers import moe
from warmline.models.qwen3_5 import DEFAULTS, MTP, Qwen35
from warmline.program.ops import FusedIn, Part, Routing, Value


class Qwen3Next(Qwen35):
    def delta_net_projections(
        self, x: Value, name: str, widths: tuple[int, int, int], heads: int
    ) -> list[Value]:
        """The checkpoint has q, k, v and z, and also b and a, interleaved by key head."""
        t, key_heads = self.t, self.config.size("linear_num_key_heads")
        sizes = [width // key_heads for width in (*widths, widths[2])]
        period, total = sum(sizes), sum(sizes) * key_heads

        def project(part: str, pieces: range) -> Value:
            runs = tuple(
                range(start, start + sizes[piece])
                for piece in pieces
                for start in range(sum(sizes[:piece]), total, period)
            )
            fused = FusedIn(f"{name}.in_proj_qkvz.weight", Part(runs, total))
            return t.linear(x, f"{name}.in_proj_{part}", sum(map(len, runs)), fused_in=fused)

        qkv, z = project("qkv", range(3)), project("z", range(3, 4))
        both, group = t.linear(x, f"{name}.in_proj_ba", 2 * heads), heads // key_heads
        b, a = (t.strided_slice(both, 2 * group, offset, group) for offset in (0, group))
        return [qkv, z, a, b]

    def feed_forward(self, x: Value, layer: str, index: int) -> Value:
        config = self.config
        if config.get("num_experts") == 0 or not moe.is_sparse_layer(config, index):
            return super().feed_forward(x, layer, index)
        routing = Routing(*config.experts(512, 10), normalize=config.flag("norm_topk_prob", True))
        return moe.moe_with_gated_shared_expert(self, x, f"{layer}.mlp", routing)


FAMILY = Family(
    Qwen3Next.trace,
    DEFAULTS | {"num_key_value_heads": 2},
    keep_in_fp32=("linear_attn.in_proj_ba", "mlp.gate", "shared_expert_gate"),
    spare=MTP,
)
