"""Qwen3-Next: Qwen3.5's mixture, with each delta net's projections stored key head by key head."""

import numpy as np

from truestep.backends.cache import Recurrence
from truestep.models.blocks import Linear, Mlp
from truestep.models.mixture import is_sparse
from truestep.models.qwen3_5 import Qwen35
from truestep.models.qwen3_5_moe import Qwen35Moe
from truestep.scores import Ints


class Qwen3Next(Qwen35Moe):
    @property
    def renormalize(self) -> bool:
        return bool(self.config.norm_topk_prob)

    def mlp(self, prefix: str, index: int) -> Mlp:
        return (
            super().mlp(prefix, index) if is_sparse(self.config, index) else Qwen35.mlp(self, prefix, index)
        )

    def delta_input(self, prefix: str, spec: Recurrence) -> Linear:
        group = spec.value_heads // spec.key_heads
        q, k, v, z = columns_by_head(spec.key_heads, [spec.key_dim] * 2 + [group * spec.value_dim] * 2)
        b, a = columns_by_head(spec.key_heads, [group, group])
        picks = {f"{prefix}.in_proj_qkvz": np.hstack([q, k, v, z]), f"{prefix}.in_proj_ba": np.hstack([a, b])}
        modules = {module: len(order) for module, order in picks.items()}
        return Linear(self.weights.matrix(modules, self.width, picks=picks), bias=None)


def columns_by_head(heads: int, widths: list[int]) -> list[Ints]:
    """Where each part is, in a row that holds all the parts of one head and then those of the next."""
    by_head = np.arange(heads * sum(widths), dtype=np.int32).reshape(heads, -1)
    return [part.ravel() for part in np.split(by_head, np.cumsum(widths)[:-1], axis=1)]
