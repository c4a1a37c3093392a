"""Llama 2 and 3, SmolLM2, and the other checkpoints with their layout."""

from typing import ClassVar

from truestep.backends.protocol import Rope
from truestep.models.blocks import GatedMlp, Mlp
from truestep.models.dense import Dense
from truestep.models.rope import Parameters, divided_rope


class Llama(Dense):
    neutral: ClassVar = {"rope_interleaved": False, "sliding_window": None}

    def mlp(self, prefix: str, index: int) -> Mlp:
        return GatedMlp(self.weights, prefix, self.width, self.inner, self.activation, self.config.mlp_bias)

    def make_rope(self, parameters: Parameters) -> Rope:
        rope, divisors = super().make_rope(parameters), getattr(self.config, "rope_divisors", None)
        return divided_rope(rope, divisors) if divisors else rope
