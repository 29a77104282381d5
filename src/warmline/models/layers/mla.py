"""Multi-head latent attention (MLA), from DeepSeek-V2, with its up-projection absorbed.

kv_b_proj would expand each position's latent into every head's key and value. Instead, its key half
is applied to the queries and its value half to the attention's output, so that attention runs on
the latents themselves, and only they are cached.
"""

import math
from functools import cached_property

from warmline.models.layers.decoder import Decoder
from warmline.models.layers.rope import rope_fields
from warmline.program.ops import FusedIn, Part, Value

LATENT_NORM_EPSILON = 1e-6  # whatever rms_norm_eps is, as in transformers and DeepSeek's own code


class LatentAttentionDecoder(Decoder):
    def token_mixer(self, x: Value, layer: str, index: int) -> Value:
        t, config, name = self.t, self.config, f"{layer}.self_attn"
        rank, bias = config.size("kv_lora_rank", most=4096), config.flag("attention_bias", False)
        nope, rope = config.size("qk_nope_head_dim", most=4096), self.head_size(index)
        value_size, q_width = config.size("v_head_dim", most=4096), self.heads * (nope + rope)

        compressed = t.linear(x, f"{name}.kv_a_proj_with_mqa", rank + rope, bias=bias)
        if config.get("q_lora_rank"):
            q = t.linear(x, f"{name}.q_a_proj", config.size("q_lora_rank"), bias=bias)
            q = t.rms_norm(q, f"{name}.q_a_layernorm", LATENT_NORM_EPSILON)
            q = t.linear(q, f"{name}.q_b_proj", q_width)
        else:
            q = t.linear(x, f"{name}.q_proj", q_width)
        latent, k_rope = t.split(compressed, rank, rope)
        latent = t.rms_norm(latent, f"{name}.kv_a_layernorm", LATENT_NORM_EPSILON)
        q_nope = t.strided_slice(q, nope + rope, 0, nope)
        q_rope = t.strided_slice(q, nope + rope, nope, rope)
        q_rope, k_rope = self.apply_rope(q_rope, index), self.apply_rope(k_rope, index)

        def kv_b_proj(rows: range, transposed: bool) -> FusedIn:
            stride = nope + value_size
            part = Part((rows,), self.heads * stride)
            return FusedIn(f"{name}.kv_b_proj.weight", part, stride, transposed)

        keys, values = (
            kv_b_proj(range(nope), True),
            kv_b_proj(range(nope, nope + value_size), False),
        )
        q = t.per_head_linear(q_nope, self._each_head, f"{name}.k_b_proj.*", rank, keys)
        y = t.latent_attention(q, q_rope, latent, k_rope, self.attention_scale(index), self.lag)
        y = t.per_head_linear(y, self._each_head, f"{name}.v_b_proj.*", value_size, values)
        return self.o_proj(y, name)

    @cached_property
    def _each_head(self) -> Value:
        return self.t.route_to_all("heads", self.heads)

    @property
    def has_interleaved_rope(self) -> bool:
        return self.config.flag("rope_interleave", True)

    def head_size(self, index: int) -> int:
        """Of the part of a head that RoPE applies to."""
        return self.config.size("qk_rope_head_dim", most=4096)

    def attention_scale(self, index: int) -> float:
        """YaRN's `mscale_all_dim` scales the whole score, and not only its RoPE part."""
        rope, mscale = rope_fields(self.config), 1.0
        if rope.get("rope_type", rope.get("type", "default")) != "default" and rope.get(
            "mscale_all_dim"
        ):
            mscale += 0.1 * rope.number("mscale_all_dim") * math.log(max(1, rope.number("factor")))
        return mscale**2 / math.sqrt(self.config.size("qk_nope_head_dim") + self.head_size(index))
