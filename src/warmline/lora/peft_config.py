"""Reads adapter_config.json, and refuses each option that would change the arithmetic."""

import math
import re
from collections.abc import Mapping
from typing import Any

from warmline.errors import LoadError, check_integer, check_number

MAX_RANK = 1024

_UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("target_parameters", "trainable_token_indices", "ensure_weight_tying"),
}
# These matter only in training, or decide which tensors are saved, and the tensors show that.
_WITHOUT_EFFECT = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "revision"),
    *("base_model_name_or_path", "init_lora_weights", "lora_dropout", "fan_in_fan_out"),
    *("modules_to_save", "modules_to_tie", "target_modules_to_tie"),
    *("bias", "lora_bias", "megatron_core", "qalora_group_size", "runtime_config"),
    *("eva_config", "corda_config", "loftq_config", "velora_config", "merge_weights"),
    *("astra_config", "lora_ga_config"),
}
# Other initialisations, such as PiSSA and OLoRA, subtract the initial LoRA from the base weights.
_PLAIN_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")


class PeftConfig:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        if (kind := fields.get("peft_type")) != "LORA":
            raise LoadError(f"its peft_type is {kind!r:.80}; only LORA is supported")
        if str(start := fields.get("init_lora_weights")).lower() not in _PLAIN_INITS:
            raise LoadError(
                f"init_lora_weights={start!r:.80} assumes altered base weights; save it again "
                "with peft's path_initial_model_for_weight_conversion, or merge it"
            )
        for name, value in fields.items():
            if value and name not in _UNDERSTOOD and name not in _WITHOUT_EFFECT:
                raise LoadError(f"the PEFT option {name:.80} is not supported")
        self.base_model = str(fields.get("base_model_name_or_path") or "")
        self.is_dora = bool(fields.get("use_dora"))
        self.ties_weights = bool(fields.get("ensure_weight_tying"))
        self._fields = fields

    def rank(self, module: str) -> int:
        rank: int = self._of_module(module, "rank_pattern", "r")
        check_integer("the rank", rank, 1, MAX_RANK)
        return rank

    def scaling(self, module: str, rank: int) -> float:
        alpha: float = self._of_module(module, "alpha_pattern", "lora_alpha")
        check_number("lora_alpha", alpha, -1e9, 1e9)
        return alpha / (math.sqrt(rank) if self._fields.get("use_rslora") else rank)

    def targets(self, module: str) -> bool:
        """Whether peft would apply the module's LoRA. A config may be narrowed after training."""
        get = self._fields.get
        if self.targets_parameter(module):
            return True
        try:
            if _matches(get("exclude_modules"), module):
                return False
            targets = get("target_modules")
            if targets is None or str(targets).lower() == "all-linear":
                return True
            if isinstance(targets, str):
                return _matches(targets, module)
            return module in targets or (
                _matches(targets, module) and self._is_in_chosen_layer(module)
            )
        except (re.error, TypeError) as error:
            raise LoadError(f"its target_modules or layers can't be read: {error}") from error

    def targets_parameter(self, name: str) -> bool:
        """Experts and routers are not nn.Linear modules, so peft reaches their parameters."""
        names = self._fields.get("target_parameters") or []
        if not isinstance(names, list):
            raise LoadError("its target_parameters must be a list of names")
        return _matches(names, name)

    def trained_tokens(self, module: str, vocabulary: int) -> list[int]:
        """The ids of the rows that were saved for this embedding or head."""
        ids = self._fields.get("trainable_token_indices")
        if isinstance(ids, Mapping):
            ids = next((listed for name, listed in ids.items() if module.endswith(name)), None)
        if not ids or not isinstance(ids, list):
            raise LoadError(f"trainable_token_indices lists no tokens for {module}")
        for id in ids:
            check_integer("each of trainable_token_indices", id, 0, vocabulary - 1)
        if len(set(ids)) < len(ids):
            raise LoadError("trainable_token_indices lists a token twice")
        return ids

    def _is_in_chosen_layer(self, module: str) -> bool:
        layers, patterns = map(self._fields.get, ("layers_to_transform", "layers_pattern"))
        if layers in (None, []):
            return True
        patterns = [patterns] if patterns and isinstance(patterns, str) else patterns
        found = (re.search(rf"(?:^|\.){p}\.(\d+)\.", module) for p in patterns or ["[^.]*"])
        layer = next((int(match.groups()[-1]) for match in found if match), None)
        return layer in (layers if isinstance(layers, list) else [layers])

    def _of_module(self, module: str, patterns: str, default: str) -> Any:
        """The first pattern that matches the name's last dotted parts decides."""
        try:
            for pattern, value in (self._fields.get(patterns) or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return value
        except (re.error, AttributeError) as error:
            raise LoadError(f"{patterns} must map regular expressions to numbers") from error
        return self._fields.get(default, 8)


def _matches(names: Any, module: str) -> bool:
    """peft's rule: a string is a regular expression, and a list holds names' last dotted parts."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names or ())
