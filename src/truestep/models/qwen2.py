"""Qwen2 and Qwen2.5: queries, keys and values have a bias."""

from truestep.models.blocks import Linear
from truestep.models.dense import Dense, window_by_type


class Qwen2(Dense):
    attention_bias = True

    def output(self, prefix: str, inputs: int) -> Linear:
        return Linear.load(self.weights, prefix, {"o_proj": self.width}, inputs, bias=False)

    def window(self, index: int) -> int | None:
        return window_by_type(self.config, index)
