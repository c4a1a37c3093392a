"""Ministral 3, whose queries grow with their position, and the decoders of Mistral's vision checkpoints."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from truestep.backends.cache import Attention
from truestep.backends.protocol import Matrix, Ops, Rows
from truestep.checkpoints.gguf.architecture import Architecture, Settings
from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError
from truestep.models.blocks import SelfAttention
from truestep.models.decoder import Decoder
from truestep.models.dense import TEXT, shared_window
from truestep.models.mistral import Mistral
from truestep.models.rope import query_scales


@dataclass(frozen=True, kw_only=True)
class GrowingAttention(SelfAttention):
    scales: Matrix  # [positions, 1]

    def mix(self, ops: Ops, q: Rows, k: Rows, v: Rows) -> Rows:
        return super().mix(ops, ops.mul(q, ops.embed_positions(self.scales)), k, v)


class Ministral3(Mistral):
    def window(self, index: int) -> int | None:
        return shared_window(self.config)

    def attention(self, prefix: str, spec: Attention) -> SelfAttention:
        return GrowingAttention(**vars(super().attention(prefix, spec)), scales=self._scales)

    @cached_property
    def _scales(self) -> Matrix:
        scales = query_scales(self.config.rope_parameters, self.config.max_position_embeddings)
        return self.weights.computed_table(f"{self.prefix}.query_scales", scales[:, None])


def load_without_tower(config: Any, weights: Weights) -> Decoder:
    """A `mistral3` checkpoint holds either of two text models."""
    kind, families = config.text_config.model_type, {"mistral": Mistral, "ministral3": Ministral3}
    if kind not in families:
        raise CheckpointError(f"a text_config of model_type {kind!r} is not supported for mistral3")
    return families[kind](config, weights, prefix=TEXT).decoder()


class Mistral3Gguf(Architecture):
    name, model_type = "mistral3", "mistral"
    paired_rope = True

    def settings(self) -> Settings:
        settings: Settings = super().settings() | {"sliding_window": None}
        if (beta := self.keys.get("attention.temperature_scale")) is None:
            return settings
        growth = {"mscale": 1.0, "mscale_all_dim": self.keys.get("rope.scaling.yarn_log_multiplier")}
        rope = settings["rope_parameters"] | growth | {"llama_4_scaling_beta": beta}
        return settings | {"model_type": "ministral3", "rope_parameters": rope}
