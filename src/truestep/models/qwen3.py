"""Qwen3: each head's queries and keys are normalised."""

from typing import ClassVar

from truestep.checkpoints.gguf.architecture import Architecture
from truestep.models.dense import Dense, window_by_type


class Qwen3(Dense):
    qk_norm = True

    def window(self, index: int) -> int | None:
        return window_by_type(self.config, index)


class Qwen3Gguf(Architecture):
    name = model_type = "qwen3"


class Qwen3VlGguf(Qwen3Gguf):
    name = "qwen3vl"
    towers: ClassVar = {"qwen3vl_merger": "qwen3_vl"}
