"""Qwen3: each head's queries and keys are normalised."""

from truestep.models.dense import Dense, window_by_type


class Qwen3(Dense):
    qk_norm = True

    def window(self, index: int) -> int | None:
        return window_by_type(self.config, index)
