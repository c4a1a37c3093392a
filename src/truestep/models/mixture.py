"""A mixture of experts, in place of an MLP, and the routers that choose among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from truestep.backends.protocol import Activation, Experts, Ops, Rows, Vector
from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError
from truestep.models.blocks import Linear, Mlp, find_activation
from truestep.models.checks import require_multiple, require_positive, require_sizes

ROUTERS = "*.mlp.gate"  # never rounded: they are small, and a slight change can pick another expert

Router = Callable[[Ops, Rows], Sequence[Rows]]  # gives each row's chosen experts, and their shares


@dataclass(frozen=True)
class SoftmaxRouter:
    gate: Linear
    top_k: int
    renormalize: bool = True

    def __call__(self, ops: Ops, x: Rows) -> Sequence[Rows]:
        return ops.route(self.gate(ops, x), self.top_k, self.renormalize)


@dataclass(frozen=True, kw_only=True)
class SigmoidRouter:
    """DeepSeek V3's, which many later models took over. Its bias steers the choice, and not the shares."""

    gate: Linear
    bias: Vector
    top_k: int
    groups: int = 1
    top_groups: int = 1
    renormalize: bool = True
    factor: float = 1

    @classmethod
    def load(cls, weights: Weights, prefix: str, config: Any) -> Self:
        """From a config with DeepSeek's names."""
        count, top_k = expert_counts(config, "n_routed_experts")
        require_sizes(config, "n_group", "topk_group")
        require_multiple(config, "n_routed_experts", "n_group")
        require_positive(config, "routed_scaling_factor")
        size = count // config.n_group
        if size < 2 or config.topk_group > config.n_group or top_k > config.topk_group * size:
            raise CheckpointError(
                "topk_group of the n_group groups, of two or more experts each, must hold num_experts_per_tok"
            )
        return cls(
            gate=Linear.load(weights, prefix, {"gate": count}, config.hidden_size, bias=False),
            bias=weights.vector({f"{prefix}.gate.e_score_correction_bias": count}),
            top_k=top_k,
            groups=config.n_group,
            top_groups=config.topk_group,
            renormalize=bool(config.norm_topk_prob),
            factor=config.routed_scaling_factor,
        )

    def __call__(self, ops: Ops, x: Rows) -> Sequence[Rows]:
        chosen, shares = ops.sigmoid_route(
            self.gate(ops, x), self.bias, self.top_k, self.groups, self.top_groups, self.renormalize
        )
        return chosen, shares if self.factor == 1 else ops.scale(shares, self.factor)


@dataclass(frozen=True)
class Mixture:
    router: Router
    experts: Experts
    shared: Mlp | None = None  # every row passes through it

    @classmethod
    def load(cls, weights: Weights, prefix: str, config: Any, inner: int, renormalize: bool) -> Self:
        """With a softmax router, and the names of Mixtral and Qwen."""
        (count, top_k), width = expert_counts(config), config.hidden_size
        router = SoftmaxRouter(
            Linear.load(weights, prefix, {"gate": count}, width, False), top_k, renormalize
        )
        return cls(
            router, load_experts(weights, prefix, count, width, inner, find_activation(config.hidden_act))
        )

    def __call__(self, ops: Ops, x: Rows, add: Rows | None = None) -> Rows:
        if self.shared:
            add = self.shared(ops, x, add)
        chosen, shares = self.router(ops, x)
        return ops.experts(x, chosen, shares, self.experts, add)


def load_experts(
    weights: Weights,
    prefix: str,
    count: int,
    width: int,
    inner: int,
    activation: Activation,
    bias: bool = False,
    widening: Sequence[str] = ("gate_proj", "up_proj"),
) -> Experts:
    names = [f"{prefix}.experts.{index}" for index in range(count)]
    experts = Experts(
        gate_up=weights.experts([{f"{x}.{part}": inner for part in widening} for x in names], width),
        down=weights.experts([{f"{x}.down_proj": width} for x in names], inner),
        activation=activation,
    )
    if not bias:
        return experts
    return replace(
        experts,
        gate_up_biases=[weights.vector({f"{x}.{part}.bias": inner for part in widening}) for x in names],
        down_biases=[weights.vector({f"{x}.down_proj.bias": width}) for x in names],
    )


def expert_counts(
    config: Any, total: str = "num_experts", chosen: str = "num_experts_per_tok"
) -> tuple[int, int]:
    """The values of these two fields."""
    require_sizes(config, total, chosen)
    if getattr(config, chosen) > getattr(config, total):
        raise CheckpointError(f"{chosen} is more than the {getattr(config, total)} experts")
    return getattr(config, total), getattr(config, chosen)


def is_sparse(config: Any, index: int) -> bool:
    """Whether a layer of one of Qwen's mixtures has experts."""
    require_sizes(config, "decoder_sparse_step")
    return index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0
