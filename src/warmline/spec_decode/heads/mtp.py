"""Multi-token prediction: one more decoder layer, stored in the model's own checkpoint."""

from warmline.models import read_family
from warmline.models.family import Config
from warmline.models.layers.decoder import FULL
from warmline.models.qwen3_5 import Qwen35
from warmline.models.qwen3_5_moe import Qwen35Moe
from warmline.program.program import Program
from warmline.program.tracer import Tracer
from warmline.spec_decode.heads.head import HIDDEN, STATE, Head, HeadSource


def is_in(source: HeadSource) -> bool:
    return "mtp.pre_fc_norm_hidden.weight" in source.tensors


def trace(source: HeadSource) -> Head:
    hidden, layers = source.shape("mtp.fc.weight", 0), source.count(r"mtp\.layers\.(\d+)\.")
    source.check_hidden_size(hidden)
    config = Config({**read_family(source.config)[1].fields, "layer_types": [FULL]})
    kind = Qwen35Moe if "mtp.layers.0.mlp.gate.weight" in source.tensors else Qwen35
    if layers != 1:
        raise config.refuse("mtp_num_hidden_layers", "only a head of one layer is supported")

    def draft_step(store: str) -> Program:
        t = Tracer()
        decoder = kind(config, t, lag=1)
        token = decoder.norm(source.embed(t, "mtp.embed_tokens"), "mtp.pre_fc_norm_embedding")
        state = decoder.norm(t.recall(store, hidden, lag=1), "mtp.pre_fc_norm_hidden")
        x = t.linear(t.concat(token, state), "mtp.fc", hidden)
        x = decoder.layer(x, decoder.norm(x, "mtp.layers.0.input_layernorm"), "mtp.layers.0", 0)
        x = decoder.norm(x, "mtp.norm")
        t.keep(x, STATE)
        return source.logits(t, x, "mtp.lm_head")

    return Head([draft_step(HIDDEN), draft_step(STATE)], True, {HIDDEN: source.target.hidden})
