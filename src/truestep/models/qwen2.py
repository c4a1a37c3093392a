"""Qwen2 and Qwen2.5: queries, keys and values have a bias."""

from typing import ClassVar

from truestep.checkpoints.gguf.architecture import Architecture
from truestep.models.blocks import Linear
from truestep.models.dense import Dense, window_by_type


class Qwen2(Dense):
    attention_bias = True

    def output(self, prefix: str, inputs: int) -> Linear:
        return Linear.load(self.weights, prefix, {"o_proj": self.width}, inputs, bias=False)

    def window(self, index: int) -> int | None:
        return window_by_type(self.config, index)


class Qwen2Gguf(Architecture):
    name = model_type = "qwen2"


class Qwen2VlGguf(Qwen2Gguf):
    name = "qwen2vl"
    towers: ClassVar = {"qwen2vl_merger": "qwen2_vl", "qwen2.5vl_merger": "qwen2_5_vl"}
