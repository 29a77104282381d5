"""No field of a config is passed over unless it is known to leave the arithmetic alone."""

import json
import re
from collections import defaultdict

import pytest
import transformers

from families import FAMILIES, config_of
from warmline import LLM
from warmline.errors import LoadError
from warmline.models import read_family
from warmline.models.family import Config

# For training, for the choice of kernels, or for drafting.
HARMLESS = re.compile(
    r".*(dropout|pdrop|_token_id|_loss_coef|jitter_noise)|initializer_range|pretraining_tp"
    r"|use_cache|output_router_logits|rescale_prenorm_residual|time_step_(min|max|floor)"
    r"|(mamba_)?chunk_size|use_mamba_kernels|mamba_ssm_cache_dtype|residual_in_fp32"
    r"|moe_shared_expert_overlap|num_logits_to_keep|num_nextn_predict_layers|mtp_layers_block_type"
)
# These are read only if another field calls for them, which the tiny config's does not.
SWITCHED_OFF = {
    "qwen2_moe": {"intermediate_size"},
    "qwen3": {"sliding_window"},
    "qwen3_moe": {"sliding_window"},
    "smollm3": {"sliding_window"},
}
# transformers' own code does not compute with these, or derives them from others.
MLA = {"head_dim", "qk_head_dim", "num_key_value_heads"}
UNUSED = {
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "glm4_moe_lite"], MLA),
    "nemotron_h": {"expand", "first_k_dense_replace", "mamba_proj_bias"},
    "gemma3_text": {"_sliding_window_pattern"},
    "qwen3_5_moe_text": {"intermediate_size"},
}


def test_every_field_that_transformers_has_is_read(monkeypatch):
    listed, read, get = defaultdict(set), defaultdict(set), Config.get
    for name, (model_type, _) in FAMILIES.items():

        def recorded(config, field, default=None, seen=read[model_type]):
            seen.add(field)
            return get(config, field, default)

        monkeypatch.setattr(Config, "get", recorded)
        fields = config_of(name).to_dict()
        family, config = read_family(Config(fields))
        family.trace(config)
        listed[model_type] |= fields.keys() - transformers.PreTrainedConfig().to_dict().keys()
    unread = {
        (model_type, field)
        for model_type, fields in listed.items()
        for field in fields - read[model_type]
        if not HARMLESS.fullmatch(field)
        and not any(field in known.get(model_type, ()) for known in (SWITCHED_OFF, UNUSED))
    }
    assert not unread, " ".join(map(".".join, sorted(unread)))


@pytest.mark.parametrize(
    ("fields", "nearest"),
    [
        ({"model_type": "granitemoeshared"}, "granitemoe"),
        ({"model_type": "gemma3n", "text_config": {"model_type": "gemma3n_text"}}, "gemma3_text"),
        ({"model_type": "llama4_text"}, "llama"),
    ],
)
def test_an_unknown_architecture_is_named_with_the_nearest(fields, nearest, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(LoadError, match=f"{fields['model_type']}.* nearest is {nearest}"):
        LLM(tmp_path, load_format="dummy")
