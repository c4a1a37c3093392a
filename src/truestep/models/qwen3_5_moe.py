"""Qwen3.5-MoE: Qwen3.5 with a mixture of experts, and one more expert that every token passes through."""

from dataclasses import dataclass

from truestep.backends.protocol import Ops, Rows
from truestep.models.blocks import GatedMlp, Linear, Mlp
from truestep.models.checks import require_sizes
from truestep.models.mixture import Mixture
from truestep.models.qwen3_5 import Qwen35, Qwen35Vl


@dataclass(frozen=True, kw_only=True)
class SharedMixture:
    mixture: Mixture
    shared: GatedMlp
    gate: Linear  # one output, which scales the shared expert

    def __call__(self, ops: Ops, x: Rows, add: Rows | None = None) -> Rows:
        hidden = ops.mul(self.shared.hidden(ops, x), ops.activate(self.gate(ops, x), "sigmoid"))
        return self.mixture(ops, x, self.shared.down(ops, hidden, add))


class Qwen35Moe(Qwen35):
    @property
    def renormalize(self) -> bool:
        return True

    def mlp(self, prefix: str, index: int) -> Mlp:
        config, weights = self.config, self.weights
        require_sizes(config, "moe_intermediate_size", "shared_expert_intermediate_size")
        inner = config.shared_expert_intermediate_size
        return SharedMixture(
            mixture=Mixture.load(weights, prefix, config, config.moe_intermediate_size, self.renormalize),
            shared=GatedMlp(weights, f"{prefix}.shared_expert", self.width, inner, self.activation),
            gate=Linear.load(weights, prefix, {"shared_expert_gate": 1}, self.width, bias=False),
        )


class Qwen35MoeVl(Qwen35Moe, Qwen35Vl):
    pass
