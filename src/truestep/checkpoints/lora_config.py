"""PEFT's `adapter_config.json`. Each field is applied, known to change nothing, or refused by name."""

import math
import re
from collections.abc import Mapping
from typing import Any

from truestep.errors import CheckpointError

APPLIED = {
    *("peft_type", "task_type", "init_lora_weights", "bias", "ensure_weight_tying"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters"),
}
HARMLESS = {
    # Provenance, and settings for training.
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version"),
    *("inference_mode", "lora_dropout", "runtime_config", "megatron_config", "megatron_core"),
    # These only tune an option that is judged by itself.
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "qalora_group_size"),
    # How the base stores its weights; the adapter's own matrices are laid out the same either way.
    "fan_in_fan_out",
}
# Any other field must be off. These have a better name than their key.
FEATURES = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "modules_to_save": "fully trained modules",
    "trainable_token_indices": "trained token embeddings",
    "layer_replication": "repeated layers",
    "lora_bias": "a bias in the adapter",
}
# What target_parameters may name: the router and the experts of a mixture, which are not linear modules.
PARAMETERS = ["gate.weight", "gate_up_proj", "down_proj"]
# The others (PiSSA, OLoRA, CorDA, LoftQ, ...) move part of the base's weights into the adapter.
INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class LoraConfig:
    """Which modules an adapter changes, and at what rank and scale, by PEFT's rules."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        _refuse_unsupported(fields)
        self.ties_head = bool(fields.get("ensure_weight_tying"))
        self._fields = fields
        self._targets = self._names("target_modules")
        self._excluded = self._names("exclude_modules")
        self._layer_lists = _as_list(self._names("layers_pattern"))
        self._layers = _as_list(fields.get("layers_to_transform"))
        if not all(type(layer) is int for layer in self._layers):
            raise CheckpointError("layers_to_transform must be an index or a list of indices")
        self._parameters = _as_list(self._names("target_parameters"))
        if others := [name for name in self._parameters if not _ends_with_any(name, PARAMETERS)]:
            raise CheckpointError(f"target_parameters may name only routers and experts, not {others[0]}")

    def targets_parameter(self, name: str) -> bool:
        return _ends_with_any(name, self._parameters)

    def targets(self, module: str, is_linear: bool) -> bool:
        if self.targets_parameter(f"{module}.weight"):
            return True
        if isinstance(self._excluded, str):
            if _match("exclude_modules", self._excluded, module):
                return False
        elif _ends_with_any(module, self._excluded):
            return False
        if self._targets == "all-linear":
            return is_linear and module != "lm_head"
        if isinstance(self._targets, str):
            return bool(_match("target_modules", self._targets, module))
        if module in self._targets:  # a full name overrides layers_to_transform
            return True
        return _ends_with_any(module, self._targets) and self._is_in_chosen_layer(module)

    def rank(self, module: str) -> int:
        field, rank = self._look_up("r", "rank_pattern", module)
        if type(rank) is not int or rank < 1:
            raise CheckpointError(f"{field} must give a rank of at least 1, not {rank!r}")
        return rank

    def scale(self, module: str) -> float:
        field, alpha = self._look_up("lora_alpha", "alpha_pattern", module)
        if type(alpha) not in (int, float) or not abs(alpha) < 1e38:
            raise CheckpointError(f"{field} must give a finite number, not {alpha!r}")
        rank = self.rank(module)
        return float(alpha / (math.sqrt(rank) if self._fields.get("use_rslora") else rank))

    def _look_up(self, usual: str, exceptions: str, module: str) -> tuple[str, Any]:
        """The field that decides for this module, and its value. The first pattern that matches wins."""
        patterns = self._fields.get(exceptions) or {}
        if not isinstance(patterns, dict):
            raise CheckpointError(f"{exceptions} must map patterns to numbers")
        name = f"{module}.weight" if self.targets_parameter(f"{module}.weight") else module
        for pattern, value in patterns.items():
            if _match(exceptions, rf"(.*\.)?({pattern})", name):
                return exceptions, value
        return usual, self._fields.get(usual, 8)  # PEFT's default for both

    def _is_in_chosen_layer(self, module: str) -> bool:
        if not self._layers:
            return True
        for name in self._layer_lists or [r"[^.]*"]:
            if found := _match("layers_pattern", rf"(?:.*?\.)??(?:{name})\.(?P<index>\d+)\..*", module):
                return int(found["index"]) in self._layers
        return False

    def _names(self, field: str) -> str | list[str]:
        value = self._fields.get(field) or []
        if not all(isinstance(name, str) for name in _as_list(value)):
            raise CheckpointError(f"{field} must be a pattern or a list of names, not {value!r}")
        return value


def _refuse_unsupported(fields: Mapping[str, Any]) -> None:
    allowed = {
        "peft_type": ("LORA",),
        "task_type": ("CAUSAL_LM", "FEATURE_EXTRACTION", None),
        "bias": ("none", None),
    }
    for name, values in allowed.items():
        if fields.get(name) not in values:
            raise CheckpointError(f"{name}={fields.get(name)!r} is not supported; it must be {values[0]!r}")
    if (init := fields.get("init_lora_weights", True)) not in INITS_THAT_KEEP_THE_BASE:
        raise CheckpointError(
            f"init_lora_weights={init!r} is not supported: such an adapter may need changed base weights. "
            "Convert it to plain LoRA with PEFT's path_initial_model_for_weight_conversion"
        )
    for name, value in fields.items():
        if value and name not in APPLIED | HARMLESS:
            feature = f" ({FEATURES[name]})" if name in FEATURES else ""
            raise CheckpointError(f"{name}{feature} is not supported: merge the adapter into its base")


def _match(field: str, pattern: str, module: str) -> re.Match[str] | None:
    try:
        return re.fullmatch(pattern, module)
    except re.error as error:
        raise CheckpointError(f"{field} holds a bad regular expression: {error}") from error


def _ends_with_any(module: str, names: list[str]) -> bool:
    return any(f".{module}".endswith(f".{name}") for name in names)


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
