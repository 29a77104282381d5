"""The MTP layers inside checkpoints."""

import random
import shutil

import pytest

import tiny
from families import save_family
from mtp import DEEPSEEK, QWEN, add_mtp_layer, assert_drafts, donor_fields
from warmline import LLM
from warmline.errors import LoadError


@pytest.mark.parametrize("name", QWEN + DEEPSEEK)
def test_it_drafts_as_a_layer_of_transformers(name, family_folder, tmp_path, caplog):
    model = shutil.copytree(family_folder(name), tmp_path / "model")
    draft = add_mtp_layer(name, model, save_family(name, tmp_path / "donor", **donor_fields(name)))
    assert_drafts(model, draft, tiny.random_tokens(random.Random(0), 40))
    assert "no use for" not in caplog.text


def test_a_checkpoint_that_left_it_out_says_so(family_folder):
    with pytest.raises(LoadError, match="has no mtp tensors"):
        LLM(family_folder("glm4_moe"), speculative_model="mtp")
