"""Qwen3-MoE: Qwen3 with a mixture of experts in some or all layers."""

from truestep.checkpoints.naming import Naming
from truestep.models.blocks import Mlp
from truestep.models.checks import require_sizes
from truestep.models.dense import Dense, shared_window
from truestep.models.mixture import ROUTERS, Mixture, is_sparse

NAMING = Naming(base="model.", exact=(ROUTERS,))


class Qwen3Moe(Dense):
    qk_norm = True

    def window(self, index: int) -> int | None:
        return shared_window(self.config)

    @property
    def renormalize(self) -> bool:
        return bool(self.config.norm_topk_prob)

    def mlp(self, prefix: str, index: int) -> Mlp:
        config = self.config
        require_sizes(config, "moe_intermediate_size")
        if not is_sparse(config, index):
            return super().mlp(prefix, index)
        return Mixture(self.weights, prefix, config, config.moe_intermediate_size, self.renormalize)
