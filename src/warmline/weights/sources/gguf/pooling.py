"""What a GGUF says of pooling, dense layers and classifiers, in any architecture."""

from warmline.models.pooling import Dense, PoolingConfig
from warmline.weights.sources.gguf.architecture import Table
from warmline.weights.sources.gguf.metadata import Fields, Metadata

MODES = {1: "mean", 2: "cls", 3: "lasttoken"}
_RANK = 4  # the pooling type of a reranker, whose classifier does its own
_DENSE = ("dense_2", "dense_3")
HEAD_TENSORS: Table = {"score": "cls.output", **{name: name for name in _DENSE}}


def classifier_fields(m: Metadata) -> Fields:
    labels = m.get("classifier.output_labels")
    if "cls.output.weight" not in m.tensors:
        return {}
    shape = m.tensors["cls.output.weight"].shape  # a single row may have lost its axis
    return {
        "architectures": ["ForSequenceClassification"],
        "num_labels": shape[0] if len(shape) > 1 else 1,
        "id2label": {str(i): x for i, x in enumerate(labels if isinstance(labels, list) else ())},
    }


def pooling_config(m: Metadata, fields: Fields) -> PoolingConfig:
    """No key says whether to normalise. llama.cpp and Ollama do, so their users expect it."""
    kind = m.size("pooling_type", 0, least=0, most=_RANK)
    if "id2label" in fields:
        is_yes_or_no = [*fields["id2label"].values()] == ["yes", "no"]
        return PoolingConfig(task="score", answers=(0, 1)) if is_yes_or_no else PoolingConfig()
    if kind == _RANK:
        raise m.refuse("pooling_type", "it is a reranker's, but there is no cls.output tensor")
    for name in _DENSE:
        m.named(inputs=f"{name}_feat_in", outputs=f"{name}_feat_out")  # the tensors show both
    layers = [
        Dense(name, m.rows(f"{name}.weight"), m.has_tensor(f"{name}.bias"))
        for name in _DENSE
        if m.has_tensor(f"{name}.weight")
    ]
    return PoolingConfig(modes=(MODES[kind],) if kind else (), layers=tuple(layers), normalize=True)
