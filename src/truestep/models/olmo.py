"""OLMo 2 and 3: norms after attention and the MLP in place of before, and one over all heads' queries."""

from typing import ClassVar

from truestep.backends.protocol import Rope
from truestep.checkpoints.gguf.architecture import LAYER_MODULES, SANDWICH_NORMS, Architecture, Settings
from truestep.models.blocks import unchanged
from truestep.models.decoder import Layer, SandwichLayer
from truestep.models.dense import Dense, window_by_type


class Olmo2(Dense):
    qk_norm = True
    qk_norm_spans_heads = True

    def layer(self, prefix: str, index: int) -> Layer:
        return SandwichLayer(
            attention_norm=unchanged,
            attention=self.mixer(prefix, index),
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


class OlmoGguf(Architecture):
    name = model_type = "olmo2"
    layer_modules: ClassVar = LAYER_MODULES | SANDWICH_NORMS

    def settings(self) -> Settings:
        settings = super().settings()
        if not self.keys.get("attention.sliding_window"):
            return settings
        full = settings["rope_parameters"]
        ropes = self.ropes_by_type(full, full["rope_theta"])
        return settings | self.windows(period=4) | {"model_type": "olmo3", "rope_parameters": ropes}
