"""A mixture of experts, in place of an MLP."""

from typing import Any

from truestep.backends.protocol import Experts, Ops, Rows
from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError
from truestep.models.blocks import Linear, find_activation
from truestep.models.checks import require_sizes

ROUTERS = "*.mlp.gate"  # never rounded: they are small, and a slight change can pick another expert


class Mixture:
    def __init__(self, weights: Weights, prefix: str, config: Any, inner: int, renormalize: bool) -> None:
        require_sizes(config, "num_experts", "num_experts_per_tok")
        if config.num_experts_per_tok > config.num_experts:
            raise CheckpointError(f"num_experts_per_tok is more than the {config.num_experts} experts")
        width = config.hidden_size
        self.router = Linear.load(weights, prefix, {"gate": config.num_experts}, width, bias=False)
        names = [f"{prefix}.experts.{index}" for index in range(config.num_experts)]
        self.experts = Experts(
            gate_up=[weights.expert({f"{x}.gate_proj": inner, f"{x}.up_proj": inner}, width) for x in names],
            down=[weights.expert({f"{x}.down_proj": width}, inner) for x in names],
            activation=find_activation(config.hidden_act),
        )
        self.top_k: int = config.num_experts_per_tok
        self.renormalize = renormalize

    def __call__(self, ops: Ops, x: Rows, add: Rows | None = None) -> Rows:
        chosen, shares = ops.route(self.router(ops, x), self.top_k, self.renormalize)
        return ops.experts(x, chosen, shares, self.experts, add)


def is_sparse(config: Any, index: int) -> bool:
    """Whether a layer of one of Qwen's mixtures has experts."""
    require_sizes(config, "decoder_sparse_step")
    return index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0
