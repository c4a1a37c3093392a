"""Mixtral: Mistral with a mixture of experts in every layer."""

from typing import ClassVar

from truestep.checkpoints.naming import Naming
from truestep.models.blocks import Mlp
from truestep.models.dense import Dense, shared_window
from truestep.models.mixture import ROUTERS, Mixture

NAMING = Naming(
    base="model.",
    replaced={
        ".block_sparse_moe.": ".mlp.",
        ".w1.": ".gate_proj.",
        ".w2.": ".down_proj.",
        ".w3.": ".up_proj.",
    },
    exact=(ROUTERS,),
)


class Mixtral(Dense):
    neutral: ClassVar = {"attention_bias": False}

    def window(self, index: int) -> int | None:
        return shared_window(self.config)

    def mlp(self, prefix: str, index: int) -> Mlp:
        return Mixture.load(self.weights, prefix, self.config, self.inner, renormalize=True)
