"""Model families, found by the `model_type` of their config."""

from dataclasses import dataclass
from typing import Any

from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.naming import Naming, Selection
from truestep.checkpoints.safetensors import CONFIG
from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError
from truestep.models import (
    bert,
    deepseek_v3,
    gemma3,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_oss,
    granite,
    idefics3,
    lfm2,
    minimax_m2,
    mistral3,
    mixtral,
    modernbert,
    mpnet,
    nemotron_h,
    nomic_bert,
    qwen2_5_vl,
    qwen2_vl,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_vl,
    qwen_vision,
)
from truestep.models.dense import WITHOUT_TOWER
from truestep.models.family import Family, TextModel
from truestep.models.gemma import Gemma
from truestep.models.gemma2 import Gemma2
from truestep.models.llama import Llama
from truestep.models.mistral import Mistral
from truestep.models.olmo import Olmo2, Olmo3
from truestep.models.phi import Phi
from truestep.models.phi3 import Phi3
from truestep.models.qwen2 import Qwen2
from truestep.models.qwen3 import Qwen3
from truestep.models.qwen3_next import Qwen3Next
from truestep.models.smollm3 import SmolLm3
from truestep.models.tower import Tower

FAMILIES = {
    "llama": Family(Llama.load),
    "smollm3": Family(SmolLm3.load),
    "olmo2": Family(Olmo2.load),
    "olmo3": Family(Olmo3.load),
    "granite": Family(granite.Granite.load),
    "granitemoehybrid": Family(granite.GraniteHybrid.load, naming=granite.HYBRID_NAMING),
    "mistral": Family(Mistral.load),
    "ministral": Family(Mistral.load),
    "ministral3": Family(mistral3.Ministral3.load),
    "mistral3": Family(mistral3.load_without_tower, naming=WITHOUT_TOWER),
    "mixtral": Family(mixtral.Mixtral.load, naming=mixtral.NAMING),
    "qwen2": Family(Qwen2.load),
    "qwen3": Family(Qwen3.load),
    "qwen3_moe": Family(qwen3_moe.Qwen3Moe.load, naming=qwen3_moe.NAMING),
    "qwen3_next": Family(Qwen3Next.load, naming=qwen3_5.TEXT_NAMING),
    "qwen3_5_text": Family(qwen3_5.Qwen35.load, naming=qwen3_5.TEXT_NAMING),
    "qwen3_5_moe_text": Family(qwen3_5_moe.Qwen35Moe.load, naming=qwen3_5.TEXT_NAMING),
    "gemma": Family(Gemma.load),
    "gemma2": Family(Gemma2.load),
    "gemma3_text": Family(gemma3.Gemma3.load),
    "gemma3": gemma3.WITH_IMAGES,
    **gemma4.FAMILIES,
    "gpt_oss": Family(gpt_oss.GptOss.load, naming=gpt_oss.NAMING),
    "glm4_moe": Family(glm4_moe.Glm4Moe.load, naming=glm4_moe.NAMING),
    **deepseek_v3.FAMILIES,
    "minimax_m2": Family(minimax_m2.MiniMaxM2.load, naming=minimax_m2.NAMING),
    "nemotron_h": Family(nemotron_h.NemotronH.load, naming=nemotron_h.NAMING),
    "lfm2": Family(lfm2.Lfm2.load, naming=lfm2.NAMING),
    "phi": Family(Phi.load),
    "phi3": Family(Phi3.load),
    "gpt2": Family(gpt2.load_decoder, naming=gpt2.NAMING),
    "idefics3": Family(idefics3.Idefics3.load, idefics3.load_tower, idefics3.NAMING),
    "smolvlm": Family(idefics3.Idefics3.load, idefics3.load_tower, idefics3.NAMING),
    "qwen2_vl": Family(qwen2_5_vl.Qwen25Vl.load, qwen2_vl.load_tower, qwen_vision.NAMING),
    "qwen2_5_vl": Family(qwen2_5_vl.Qwen25Vl.load, qwen2_5_vl.load_tower, qwen_vision.NAMING),
    "qwen3_vl": Family(qwen3_vl.Qwen3Vl.load, qwen3_vl.load_tower, qwen_vision.NAMING),
    "qwen3_vl_moe": Family(qwen3_vl.Qwen3VlMoe.load, qwen3_vl.load_tower, qwen3_vl.MIXTURE_NAMING),
    "qwen3_5": Family(qwen3_5.Qwen35Vl.load, qwen3_vl.load_tower, qwen3_5.NAMING),
    "qwen3_5_moe": Family(qwen3_5_moe.Qwen35MoeVl.load, qwen3_vl.load_tower, qwen3_5.NAMING),
    **bert.FAMILIES,
    "nomic_bert": Family(nomic_bert.NomicBert.load, naming=nomic_bert.NAMING, generates=False),
    "mpnet": Family(mpnet.MpNet.load, naming=bert.naming_of("mpnet"), generates=False),
    "modernbert": Family(modernbert.load, naming=modernbert.NAMING, generates=False),
}
# In place of the family of the same name, for a config with `use_bidirectional_attention`.
BIDIRECTIONAL = {"gemma3_text": Family(gemma3.EmbeddingGemma.load, generates=False)}


@dataclass(frozen=True)
class Model:
    decoder: TextModel | None
    tower: Tower | None


def check_supported(config: Any) -> None:
    if config.model_type not in FAMILIES:
        architecture = ", ".join(config.architectures or ["of this model"])
        raise CheckpointError(
            f"the architecture {architecture} (model_type {config.model_type!r} in {CONFIG}) "
            f"is not supported; supported: {', '.join(FAMILIES)}"
        )
    if isinstance(config.get_text_config(), dict):
        raise CheckpointError(
            f"{CONFIG} has a text_config, which its model_type {config.model_type!r} does not take"
        )
    for part in (config, config.get_text_config()):
        varying = part.per_layer_attributes if getattr(part, "is_heterogeneous", False) else None
        if varying is not None and not (varying and varying <= FAMILIES[config.model_type].per_layer_fields):
            raise CheckpointError(f"per_layer_config in {CONFIG} is not supported for these fields")


def has_tower(config: Any) -> bool:
    return _family(config).load_tower is not None


def settle_images(checkpoint: Checkpoint) -> None:
    """Tell the config whether a family that can do without images has here what it takes to see them."""
    config, family = checkpoint.config, FAMILIES[checkpoint.config.model_type]
    if family.without_images:
        config.serves_images = (
            config.vision_config is not None
            and _has_image_processor(checkpoint)
            and any(map(family.naming.in_tower, checkpoint.tensors))
        )


def _has_image_processor(checkpoint: Checkpoint) -> bool:
    """transformers 5 saves its settings inside the whole processor's."""
    if (checkpoint.folder / "preprocessor_config.json").exists():
        return True
    return "image_processor" in checkpoint.source.read_json("processor_config.json")


def naming_of(config: Any) -> Naming:
    return _family(config).naming


def generates(config: Any) -> bool:
    return _family(config).generates


def bytes_to_load(
    checkpoint: Checkpoint,
    *,
    decoder: bool = True,
    tower: bool = True,
    head: bool = True,
    widened: bool = False,
) -> int:
    """The memory that the weights will take. Unless `widened`, `load_parts` reports as much progress."""
    selection = Selection(_family(checkpoint.config).naming, decoder, tower, head)
    tensors = checkpoint.tensors_to_load(selection.naming)
    chosen = {name: tensor for name, tensor in tensors.items() if selection.includes(name)}
    own = sum(tensor.widened_bytes if widened else tensor.loaded_bytes for tensor in chosen.values())
    extra_bytes = _family(checkpoint.config).extra_bytes
    return own + sum(extra_bytes(checkpoint.config, name, tensor) for name, tensor in chosen.items())


def tower_version(checkpoint: Checkpoint) -> str:
    """What a server and its encoder workers must agree on."""
    return checkpoint.tower_version(_family(checkpoint.config).naming)


def load_parts(
    config: Any, weights: Weights, *, decoder: bool = True, tower: bool = True, head: bool = True
) -> Model:
    """Build the parts asked for, and check that the whole model has a use for every tensor."""
    built_decoder, built_tower = _build(
        config, weights, Selection(_family(config).naming, decoder, tower, head)
    )
    return Model(built_decoder if decoder else None, built_tower if tower else None)


def load_outline(config: Any, weights: Weights, head: bool = True) -> tuple[TextModel, Tower | None]:
    """The same check, but no matrix is read. What it returns knows its sizes, and cannot run."""
    return _build(config, weights, Selection(_family(config).naming, False, False, head))


def _build(config: Any, weights: Weights, selection: Selection) -> tuple[TextModel, Tower | None]:
    family = _family(config)
    weights.select(selection)
    try:
        # A part left out is built too, from empty handles: that checks its tensors and lists its sites.
        tower = family.load_tower(config, weights) if family.load_tower else None
        decoder = family.load_text(config, weights)
        weights.finish()
    except CheckpointError as error:
        raise CheckpointError(
            f"cannot load the model that {weights.config_file} describes: {error}"
        ) from error
    return decoder, tower


def load_model(config: Any, weights: Weights) -> TextModel:
    """The decoder alone."""
    decoder = load_parts(config, weights, tower=False).decoder
    assert decoder is not None
    return decoder


def _family(config: Any) -> Family:
    check_supported(config)
    if config.model_type in BIDIRECTIONAL and config.use_bidirectional_attention:
        return BIDIRECTIONAL[config.model_type]
    family = FAMILIES[config.model_type]
    if family.without_images and not getattr(config, "serves_images", False):
        return family.without_images
    return family
