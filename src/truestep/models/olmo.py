"""OLMo 2 and 3: norms after attention and the MLP in place of before, and one over all heads' queries."""

from truestep.backends.protocol import Rope
from truestep.models.blocks import unchanged
from truestep.models.decoder import Layer, SandwichLayer
from truestep.models.dense import Dense, window_by_type


class Olmo2(Dense):
    qk_norm = True
    qk_norm_spans_heads = True

    def layer(self, prefix: str, index: int) -> Layer:
        return SandwichLayer(
            attention_norm=unchanged,
            attention=self.attention(f"{prefix}.self_attn", self.attention_spec(index)),
            after_attention=self.norm(f"{prefix}.post_attention_layernorm"),
            rope=self.layer_rope(index),
            mlp_norm=unchanged,
            mlp=self.mlp(f"{prefix}.mlp", index),
            after_mlp=self.norm(f"{prefix}.post_feedforward_layernorm"),
        )


class Olmo3(Olmo2):
    def window(self, index: int) -> int | None:
        return window_by_type(self.config, index)

    def layer_rope(self, index: int) -> Rope:
        return self.rope_by_type(index)
