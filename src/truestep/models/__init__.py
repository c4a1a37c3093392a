"""Model families, found by the `model_type` of their config."""

from dataclasses import dataclass
from typing import Any

from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.naming import Naming, Selection
from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError
from truestep.models import bert, idefics3, llama, qwen2_5_vl, qwen3_vl, qwen_vision
from truestep.models.family import Family, TextModel
from truestep.models.tower import Tower

FAMILIES = {
    "llama": Family(llama.load_decoder, naming=Naming(base="model.")),
    "idefics3": Family(idefics3.load_decoder, idefics3.load_tower, idefics3.NAMING),
    "smolvlm": Family(idefics3.load_decoder, idefics3.load_tower, idefics3.NAMING),
    "qwen2_5_vl": Family(qwen2_5_vl.load_decoder, qwen2_5_vl.load_tower, qwen_vision.NAMING),
    "qwen3_vl": Family(qwen3_vl.load_decoder, qwen3_vl.load_tower, qwen_vision.NAMING),
    **bert.FAMILIES,
}


@dataclass(frozen=True)
class Model:
    decoder: TextModel | None
    tower: Tower | None


def check_supported(config: Any) -> None:
    if config.model_type not in FAMILIES:
        architecture = ", ".join(config.architectures or ["of this model"])
        raise CheckpointError(
            f"the architecture {architecture} (model_type {config.model_type!r}) is not supported; "
            f"supported: {', '.join(FAMILIES)}"
        )


def has_tower(config: Any) -> bool:
    return _family(config).load_tower is not None


def generates(config: Any) -> bool:
    return _family(config).generates


def bytes_to_load(
    checkpoint: Checkpoint, *, decoder: bool = True, tower: bool = True, head: bool = True
) -> int:
    """The memory that the weights will take, which is also what `load_parts` reports as progress."""
    selection = Selection(_family(checkpoint.config).naming, decoder, tower, head)
    tensors = checkpoint.tensors_to_load(selection.naming)
    return sum(tensor.loaded_bytes for name, tensor in tensors.items() if selection.includes(name))


def tower_version(checkpoint: Checkpoint) -> str:
    """What a server and its encoder workers must agree on."""
    return checkpoint.tower_version(_family(checkpoint.config).naming)


def load_parts(
    config: Any, weights: Weights, *, decoder: bool = True, tower: bool = True, head: bool = True
) -> Model:
    """Build the parts asked for, and check that the whole model has a use for every tensor."""
    family = _family(config)
    weights.select(Selection(family.naming, decoder, tower, head))
    # A part that is left out is built too, from empty handles: that checks its tensors and lists its sites.
    built_tower = family.load_tower(config, weights) if family.load_tower else None
    built_decoder = family.load_text(config, weights)
    weights.finish()
    return Model(built_decoder if decoder else None, built_tower if tower else None)


def load_model(config: Any, weights: Weights) -> TextModel:
    """The decoder alone."""
    decoder = load_parts(config, weights, tower=False).decoder
    assert decoder is not None
    return decoder


def _family(config: Any) -> Family:
    check_supported(config)
    return FAMILIES[config.model_type]
