"""Mistral, whose layers share a sliding window, and Ministral, where only some of them slide."""

from typing import ClassVar

from truestep.models.dense import Dense, shared_window, window_by_type


class Mistral(Dense):
    neutral: ClassVar = {"attention_bias": False}

    def window(self, index: int) -> int | None:
        # transformers reads a Mistral config that has layer_types as Ministral's.
        if getattr(self.config, "layer_types", None):
            return window_by_type(self.config, index)
        return shared_window(self.config)
