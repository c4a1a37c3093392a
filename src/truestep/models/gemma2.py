"""Gemma 2: norms after attention and the MLP as well as before, sliding layers, and soft caps."""

import math
from dataclasses import replace
from typing import ClassVar

from truestep.backends.cache import Attention
from truestep.backends.protocol import Activation, Head, Matrix
from truestep.checkpoints.gguf.architecture import LAYER_MODULES, SANDWICH_NORMS, Architecture, Settings
from truestep.models.blocks import find_activation
from truestep.models.checks import require_positive
from truestep.models.decoder import Layer, SandwichLayer
from truestep.models.dense import window_by_type
from truestep.models.gemma import Gemma


class Gemma2(Gemma):
    def layer(self, prefix: str, index: int) -> Layer:
        return SandwichLayer(
            attention_norm=self.norm(f"{prefix}.input_layernorm"),
            attention=self.mixer(prefix, index),
            after_attention=self.norm(f"{prefix}.post_attention_layernorm"),
            rope=self.layer_rope(index),
            mlp_norm=self.norm(f"{prefix}.pre_feedforward_layernorm"),
            mlp=self.mlp(f"{prefix}.mlp", index),
            after_mlp=self.norm(f"{prefix}.post_feedforward_layernorm"),
        )

    def attention_spec(self, index: int) -> Attention:
        require_positive(self.config, "query_pre_attn_scalar")
        scale = 1 / math.sqrt(self.config.query_pre_attn_scalar)
        return replace(
            super().attention_spec(index), scale=scale, softcap=self._cap("attn_logit_softcapping")
        )

    def window(self, index: int) -> int | None:
        return window_by_type(self.config, index)

    def head(self, weight: Matrix) -> Head:
        return Head(weight, softcap=self._cap("final_logit_softcapping"))

    @property
    def activation(self) -> Activation:
        return find_activation(self.config.hidden_activation, "hidden_activation")

    def _cap(self, name: str) -> float | None:
        if getattr(self.config, name) is None:
            return None
        require_positive(self.config, name)
        return float(getattr(self.config, name))


class Gemma2Gguf(Architecture):
    name = model_type = "gemma2"
    layer_modules: ClassVar = LAYER_MODULES | SANDWICH_NORMS
    norms_plus_one = True
    window_period = 2
    layers_of_27b = 46  # the file does not say that this size scales its queries by another width

    def settings(self) -> Settings:
        caps = {
            key: self.keys.get(key) or None for key in ("attn_logit_softcapping", "final_logit_softcapping")
        }
        scalar = self.width // self.heads if self.layers == self.layers_of_27b else self.head_dim
        return (
            super().settings() | self.windows(self.window_period) | caps | {"query_pre_attn_scalar": scalar}
        )
