"""Ends a model in a vector for each text: pooling, then dense layers or a classifier."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from warmline.errors import LoadError
from warmline.models.family import Config, Family
from warmline.program import ops
from warmline.program.ops import Value
from warmline.program.program import Output, Program
from warmline.program.tracer import Tracer

# A model that is asked to `score` a pair answers with the logits of two tokens, or two labels.
Task = Literal["embed", "classify", "score"]
LabelActivation = Literal["softmax", "sigmoid", "none"]
SIMILARITIES = ("cosine", "dot", "dot_product", "euclidean", "manhattan")

# For a request that a model can't serve, by its task.
POOLING_ADVICE: Mapping[Task | None, str] = {
    None: "it generates text. Load an embedding model, a reranker or a classifier; or embed with "
    'this one\'s last hidden state, by loading it with runner="pooling"',
    "embed": "it is an embedding model. Use embed or score (/v1/embeddings, /v1/rerank)",
    "classify": "it is a classifier. Use classify (/classify), or score if it has one label",
    "score": "it is a reranker. Use score (/v1/rerank)",
}


@dataclass(frozen=True)
class Dense:
    name: str
    width: int
    has_bias: bool = False
    activation: ops.ActivationKind = "none"


@dataclass(frozen=True)
class LayerNorm:
    name: str


@dataclass(frozen=True)
class PoolingConfig:
    """As sentence-transformers' files have it, or a GGUF's metadata."""

    task: Task | None = None  # None leaves it to the architecture
    modes: tuple[str, ...] = ()  # of pooling, whose results are concatenated
    layers: tuple[Dense | LayerNorm, ...] = ()  # on the pooled vector
    normalize: bool = False
    dimensions: int | None = None  # by default
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    include_prompt: bool = True  # in the pooling
    max_length: int | None = None
    lowercase: bool = False
    chat_variables: Mapping[str, Any] | None = None  # if texts go through the chat template
    answers: tuple[int, ...] = ()  # a score is the first of these outputs, less any second
    score_activation: ops.ActivationKind = "sigmoid"
    similarity: str = "cosine"  # an embedding model's score
    labels: tuple[str, ...] = ()
    label_activation: LabelActivation = "softmax"


def with_pooling(
    program: Program, family: Family, config: Config, pooling: PoolingConfig, runner: str
) -> tuple[Program, PoolingConfig | None]:
    """The program as it is served, and its settings with the task decided. None for a generator."""
    is_decoder = program.output == "logits"
    is_classifier = any(
        str(name).endswith("ForSequenceClassification") for name in config.get("architectures", ())
    )
    if runner == "generate" and not is_decoder:
        raise LoadError(
            "an encoder can't generate text or chat: name a chat model, or use this one to embed, "
            "score or classify, with no runner"
        )
    is_declared = bool(pooling.modes or pooling.task or is_classifier)
    if runner == "generate" or (runner == "auto" and is_decoder and not is_declared):
        return program, None
    if is_decoder and not is_declared:
        pooling = replace(pooling, normalize=True)
    length = program.context_length
    length = length if config.max_model_len else min(length, pooling.max_length or length)
    if pooling.task == "score" and not is_classifier:
        return replace(program, context_length=length), pooling

    program = program.without_head() if is_decoder else program
    t, x = Tracer(program), program.result
    output: Output = "last_row" if is_decoder and program.states else "first_row"
    if is_classifier and not pooling.modes:
        pooling = _as_classifier(pooling, config)
        (family.classifier or _score_head)(t, config, x, len(pooling.labels))
        return t.program(length, output), pooling

    modes = pooling.modes or ("lasttoken" if program.states else "mean",)
    output = "last_row" if modes == ("lasttoken",) else "first_row"
    if output == "first_row":
        parts = [x if mode == "cls" else t.pool(x, _mode(mode)) for mode in modes]
        x = t.concat(*parts) if parts[1:] else parts[0]
    for layer in pooling.layers:
        x = _apply(t, layer, x)
    program = t.program(length, output)
    if pooling.task == "classify":
        pooling = _as_classifier(pooling, Config({"num_labels": x.width}))
    pooling = replace(pooling, task=pooling.task or "embed", modes=modes)
    return (program if output == "last_row" else _without_cache(program, config)), pooling


def _score_head(t: Tracer, config: Config, x: Value, labels: int) -> Value:
    return t.linear(x, "score", labels)


def _as_classifier(pooling: PoolingConfig, config: Config) -> PoolingConfig:
    named = config.section("id2label").fields
    count = len(named) or config.size("num_labels", 2, most=2**16)
    problem = config.get("problem_type")
    is_independent = count == 1 or problem == "multi_label_classification"
    usual: LabelActivation = "sigmoid" if is_independent else "softmax"
    return replace(
        pooling,
        task=pooling.task or "classify",
        labels=tuple(str(named.get(str(index), f"LABEL_{index}")) for index in range(count)),
        label_activation="none" if problem == "regression" else usual,
        answers=pooling.answers or ((0,) if count == 1 else ()),
    )


def _mode(name: str) -> ops.PoolingMode:
    if name not in ops.POOLING_MODES:
        known = ", ".join(("cls", *ops.POOLING_MODES))
        raise LoadError(f"the pooling mode {name!r:.80} is not one of {known}")
    return ops.POOLING_MODES[ops.POOLING_MODES.index(name)]


def _apply(t: Tracer, layer: Dense | LayerNorm, x: Value) -> Value:
    if isinstance(layer, LayerNorm):
        return t.layer_norm(x, layer.name, 1e-5)
    x = t.linear(x, layer.name, layer.width, bias=layer.has_bias)
    return x if layer.activation == "none" else t.activate(x, layer.activation)


def _without_cache(program: Program, config: Config) -> Program:
    """Pooling reads every position, so none can come from the prefix cache, or an earlier step."""
    program = program.without_cache(is_causal=True)
    if program.states:
        raise config.refuse("model_type", "this architecture is pooled only by its last token")
    return program
