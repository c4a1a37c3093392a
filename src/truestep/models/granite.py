"""Granite 3: Llama with constant factors on embeddings, attention scores, residual branches and logits."""

from dataclasses import replace

from truestep.backends.cache import Attention
from truestep.checkpoints.gguf.architecture import Architecture, Settings
from truestep.models.blocks import Chain, Scale
from truestep.models.checks import require_positive
from truestep.models.decoder import Decoder, Layer, SandwichLayer
from truestep.models.llama import Llama

FACTORS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


class Granite(Llama):
    def check(self) -> None:
        super().check()
        require_positive(self.config, *FACTORS)

    def decoder(self) -> Decoder:
        decoder = replace(super().decoder(), table_scale=self.config.embedding_multiplier)
        if decoder.head is None:
            return decoder
        # The head has no bias, so dividing its input divides the logits.
        return replace(decoder, norm=Chain([decoder.norm, Scale(1 / self.config.logits_scaling)]))

    def layer(self, prefix: str, index: int) -> Layer:
        damping = Scale(self.config.residual_multiplier)
        return SandwichLayer(**vars(super().layer(prefix, index)), after_attention=damping, after_mlp=damping)

    def attention_spec(self, index: int) -> Attention:
        return replace(super().attention_spec(index), scale=float(self.config.attention_multiplier))


class GraniteGguf(Architecture):
    name = model_type = "granite"
    paired_rope = True

    def settings(self) -> Settings:
        keys = ("embedding_scale", "attention.scale", "residual_scale", "logit_scale")
        return super().settings() | {
            name: self.keys.number(key, 1) for name, key in zip(FACTORS, keys, strict=True)
        }
