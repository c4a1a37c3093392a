"""Gemma 2: norms after attention and the MLP as well as before, sliding layers, and soft caps."""

import math
from dataclasses import dataclass, replace

from truestep.backends.cache import Attention
from truestep.backends.protocol import Activation, Head, Matrix, Ops, Rope, Rows
from truestep.models.blocks import Norm, find_activation
from truestep.models.checks import require_positive
from truestep.models.decoder import Layer
from truestep.models.dense import window_by_type
from truestep.models.gemma import Gemma


@dataclass(frozen=True, kw_only=True)
class SandwichLayer(Layer):
    attention_output_norm: Norm
    mlp_output_norm: Norm

    def finish(self, ops: Ops, x: Rows, attended: Rows) -> Rows:
        x = ops.add(x, self.attention_output_norm(ops, self.attention.output(ops, attended)))
        return ops.add(x, self.mlp_output_norm(ops, self.mlp(ops, self.mlp_norm(ops, x))))


class Gemma2(Gemma):
    def layer(self, prefix: str, index: int) -> Layer:
        return SandwichLayer(
            attention_norm=self.norm(f"{prefix}.input_layernorm"),
            attention=self.attention(f"{prefix}.self_attn", self.attention_spec(index)),
            attention_output_norm=self.norm(f"{prefix}.post_attention_layernorm"),
            rope=self.layer_rope(index),
            mlp_norm=self.norm(f"{prefix}.pre_feedforward_layernorm"),
            mlp=self.mlp(f"{prefix}.mlp", index),
            mlp_output_norm=self.norm(f"{prefix}.post_feedforward_layernorm"),
        )

    def layer_rope(self, index: int) -> Rope:
        return self.rope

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
