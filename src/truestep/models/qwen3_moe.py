"""Qwen3-MoE: Qwen3 with a mixture of experts in some or all layers."""

from typing import ClassVar

from truestep.checkpoints.gguf.architecture import Architecture, Settings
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
        return Mixture.load(self.weights, prefix, config, config.moe_intermediate_size, self.renormalize)


class Qwen3MoeGguf(Architecture):
    name, model_type = "qwen3moe", "qwen3_moe"

    def settings(self) -> Settings:
        dense = [layer for layer in range(self.layers) if f"blk.{layer}.ffn_up.weight" in self.stored]
        return super().settings() | self.experts() | {"norm_topk_prob": True, "mlp_only_layers": dense}


class Qwen3VlMoeGguf(Qwen3MoeGguf):
    name = "qwen3vlmoe"
    towers: ClassVar = {"qwen3vl_merger": "qwen3_vl_moe"}
