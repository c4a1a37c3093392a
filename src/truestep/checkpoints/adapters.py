"""PEFT LoRA adapters, as low-rank changes to the model's matrices."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from truestep.backends.protocol import LowRank
from truestep.checkpoints.files import Source
from truestep.checkpoints.lora_config import LoraConfig
from truestep.checkpoints.naming import FUSED_EXPERTS
from truestep.checkpoints.safetensors import SafetensorsFile
from truestep.checkpoints.tensors import StoredTensor
from truestep.checkpoints.weights import Site
from truestep.errors import CheckpointError
from truestep.scores import Floats

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
TENSOR_NAME = re.compile(r"base_model\.model\.(?P<module>.+?)\.(?:(?P<half>lora_[AB])\.|base_layer\.)?weight")
# BERT's pooler, and towers that are not loaded: common targets match them, but no request runs them.
NEVER_RUN = re.compile(r"(.*\.)?(pooler|(vision|audio)_tower|multi_modal_projector|embed_(vision|audio))\..*")


@dataclass(frozen=True, eq=False)
class Adapter:
    changes: dict[str, LowRank]  # by matrix name
    digest: str  # equal for adapters that make the same changes
    tower_digest: str | None = None  # likewise, of any changes to the vision tower and its connector
    tower_changes: dict[str, LowRank] = field(default_factory=dict)


def load_adapter(path: str, sites: Mapping[str, Site], max_rank: int, root: Path | None = None) -> Adapter:
    """From a folder or, without `root`, a hub name. Every tensor is applied, or the adapter is refused."""
    source = Source.open(path, CONFIG, root=root)
    fields = source.read_json(CONFIG)
    try:
        config = LoraConfig(fields)
        tensors = dict(_open_weights(source).tensors)
        sites = _as_named_by(tensors, sites)
        changes = dict(_take_expert_changes(tensors, sites, config, max_rank))
        halves = _pair_up(tensors.values(), sites)
        if not halves and not changes:
            raise CheckpointError(f"{WEIGHTS} holds no LoRA matrices")
        if not any(sites[module].in_tower for module in halves) and not any(
            ".vision_tower." in x for x in tensors
        ):
            # An adapter of the decoder alone may have patterns, such as `q_proj`, that fit the tower too.
            sites = {module: site for module, site in sites.items() if not site.in_tower}
        _check_targets(config, halves, sites)
        parts: dict[str, list[tuple[Site, LowRank]]] = defaultdict(list)
        for module, site in sites.items():
            if module in halves:
                if site.matrix in changes:
                    raise CheckpointError(f"both target_modules and target_parameters change {module}")
                parts[site.matrix].append(
                    (site, _read_change(module, halves[module], site, config, max_rank))
                )
    except CheckpointError as error:
        raise CheckpointError(
            f"cannot load the adapter that {Path(path) / CONFIG} describes: {error}"
        ) from error
    changes |= {matrix: _fuse(parts[matrix]) for matrix in sorted(parts)}
    to_tower = {matrix: changes[matrix] for matrix in sorted(parts) if parts[matrix][0][0].in_tower}
    return Adapter(changes, _digest(changes), _digest(to_tower) if to_tower else None, to_tower)


def _open_weights(source: Source) -> SafetensorsFile:
    path = source.find(WEIGHTS)
    if path is None:
        raise CheckpointError(
            f"it has no {WEIGHTS}. Pickled weights such as adapter_model.bin can run code, so they are "
            "not loaded: save the adapter again with PEFT"
        )
    return SafetensorsFile(path, WEIGHTS)


def _as_named_by(tensors: Iterable[str], sites: Mapping[str, Site]) -> Mapping[str, Site]:
    """The sites under the names that they had when the adapter was made, which its patterns also use."""
    namings = zip(*(site.spellings for site in sites.values()), strict=True)
    modules = {name["module"] for name in map(TENSOR_NAME.fullmatch, tensors) if name}
    names = max(namings, key=lambda names: len(modules.intersection(names)))
    return dict(zip(names, sites.values(), strict=True))


def _pair_up(
    tensors: Iterable[StoredTensor], sites: Mapping[str, Site]
) -> dict[str, dict[str, StoredTensor]]:
    """Each module's lora_A and lora_B."""
    halves: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for tensor in tensors:
        if "lora_embedding" in tensor.name:
            raise CheckpointError(f"{tensor.name}: LoRA on the embedding table is not supported")
        name = TENSOR_NAME.fullmatch(tensor.name)
        if name and name["module"] not in sites and NEVER_RUN.fullmatch(name["module"]):
            continue
        if not name or name["module"] not in sites:
            raise CheckpointError(f"{tensor.name} is not a LoRA matrix for any linear layer of this model")
        if name["half"]:
            halves[name["module"]][name["half"]] = tensor
        # PEFT saves a copy of the head beside an adapter that targets it, and loads it over the base's.
        elif not tensor.equals(sites[name["module"]].stored):
            raise CheckpointError(f"{tensor.name} replaces the base model's weights, which is not supported")
    return halves


def _check_targets(config: LoraConfig, halves: Mapping[str, object], sites: Mapping[str, Site]) -> None:
    """PEFT builds an adapter from its config, so the tensors must be exactly those that it describes."""
    choosers = "target_modules, exclude_modules and layers_to_transform"
    tables = {site.matrix for site in sites.values() if site.is_embedding}
    for module, site in sites.items():
        if site.is_expert and module not in halves:
            continue  # only before transformers 5 were experts modules, which these fields can select
        targeted = not site.is_embedding and config.targets(module, is_linear=len(site.stored.shape) == 2)
        if module in halves and not targeted:
            raise CheckpointError(f"it has tensors for {module}, which {choosers} leave out")
        if targeted and module not in halves:
            raise CheckpointError(f"it has no tensors for {module}, which {choosers} select")
        if targeted and config.ties_head and site.matrix in tables:
            raise CheckpointError("ensure_weight_tying puts LoRA on the embedding table: not supported")


def _read_change(
    module: str, halves: Mapping[str, StoredTensor], site: Site, config: LoraConfig, max_rank: int
) -> LowRank:
    rank = config.rank(module)
    if rank > max_rank:
        raise CheckpointError(f"{module} has rank {rank}, but --max-lora-rank is {max_rank}")
    matrices = []
    row_shape = site.stored.shape[1:]  # for a convolution, its channels and then its kernel
    for half, shape, scale in (
        ("lora_A", (rank, *row_shape), 1),
        ("lora_B", (site.stored.shape[0], rank, *[1] * len(row_shape[1:])), config.scale(module)),
    ):
        if half not in halves:
            raise CheckpointError(f"{module}.{half}.weight is missing from {WEIGHTS}")
        matrices.append(_read_half(halves[half], shape, scale))
    down, up = matrices
    return LowRank(down, up if site.picks is None else up[site.picks])


def _take_expert_changes(
    tensors: dict[str, StoredTensor], sites: Mapping[str, Site], config: LoraConfig, max_rank: int
) -> Iterator[tuple[str, LowRank]]:
    """By matrix name, for PEFT's `target_parameters`: one pair of matrices changes all of a layer's experts.

    The tensors that the changes come from are removed from `tensors`.
    """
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
            if experts[0].interleaved:
                up = np.vstack([up[::2], up[1::2]])
            for index, site in enumerate(experts):
                yield site.matrix, LowRank(down[index * rank :][:rank], up[:, index::count].copy())


def _read_half(tensor: StoredTensor, shape: tuple[int, ...], scale: float) -> Floats:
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
    return _read_half(tensors.pop(name), shape, scale)


def _fuse(parts: Sequence[tuple[Site, LowRank]]) -> LowRank:
    """One change for a fused matrix: each module's ranks reach only its own outputs."""
    down = np.concatenate([change.down for _, change in parts])
    up = np.zeros((parts[0][0].matrix_outputs, len(down)), np.float32)
    rank = 0
    for site, change in parts:
        up[site.outputs.start : site.outputs.stop, rank : rank + len(change.down)] = change.up
        rank += len(change.down)
    return LowRank(down, up)


def _digest(changes: Mapping[str, LowRank]) -> str:
    digest = hashlib.sha256()
    for matrix, change in changes.items():
        digest.update(f"{matrix} {change.down.shape} {change.up.shape}".encode())
        digest.update(change.down.data)
        digest.update(change.up.data)
    return digest.hexdigest()
