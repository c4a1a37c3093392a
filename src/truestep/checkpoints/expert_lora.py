"""PEFT's `target_parameters`: one pair of LoRA matrices holds the changes to all of a layer's experts."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from truestep.backends.protocol import LowRank
from truestep.checkpoints.lora_config import LoraConfig
from truestep.checkpoints.tensors import StoredTensor
from truestep.checkpoints.views import FUSED_EXPERTS
from truestep.checkpoints.weights import Site
from truestep.errors import CheckpointError
from truestep.scores import Floats


def take_expert_changes(
    tensors: dict[str, StoredTensor], sites: Mapping[str, Site], config: LoraConfig, max_rank: int
) -> Iterator[tuple[str, LowRank]]:
    """By matrix name. The tensors that they come from are removed from `tensors`."""
    downs = (module for module, site in sites.items() if site.is_expert and module.endswith(".down_proj"))
    for parent, count in Counter(module.rsplit(".", 2)[0] for module in downs).items():
        targeted = [name for name in FUSED_EXPERTS if config.targets_parameter(f"{parent}.{name}")]
        # PEFT wraps the module once for each parameter, so the first one's matrices are the deepest.
        for depth, name in enumerate(reversed(targeted)):
            parameter, modules = f"{parent}.{name}", FUSED_EXPERTS[name]
            experts = [sites[f"{parent}.{index}.{modules[0]}"] for index in range(count)]
            rank, outputs = config.rank(parameter), experts[0].matrix_outputs
            if rank > max_rank * len(modules):
                raise CheckpointError(f"{parameter} has rank {rank}, but --max-lora-rank is {max_rank}")
            prefix = f"base_model.model.{parent}{'.base_layer' * depth}"
            down = _take(tensors, f"{prefix}.lora_A.weight", (count * rank, experts[0].inputs), 1)
            up = _take(tensors, f"{prefix}.lora_B.weight", (outputs, rank * count), config.scale(parameter))
            for index, site in enumerate(experts):
                yield site.matrix, LowRank(down[index * rank :][:rank], up[:, index::count].copy())


def read_half(tensor: StoredTensor, shape: tuple[int, ...], scale: float) -> Floats:
    """lora_A or lora_B, as a matrix."""
    tensor.require_shape(*shape)
    with np.errstate(over="ignore", invalid="ignore"):
        values = tensor.read().reshape(shape[0], -1) * np.float32(scale)
    if not np.isfinite(values).all():
        raise CheckpointError(f"{tensor} holds NaN or Inf")
    return values


def _take(tensors: dict[str, StoredTensor], name: str, shape: tuple[int, int], scale: float) -> Floats:
    if name not in tensors:
        raise CheckpointError(f"it has no {name}, which target_parameters selects")
    return read_half(tensors.pop(name), shape, scale)
