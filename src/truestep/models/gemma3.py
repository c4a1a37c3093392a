"""Gemma 3: Gemma 2 with norms on queries and keys, and another rope for the sliding layers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from truestep.backends.cache import Attention
from truestep.backends.protocol import Rope
from truestep.checkpoints.gguf.architecture import Settings
from truestep.models.dense import TEXT, WITHOUT_TOWER
from truestep.models.family import Family
from truestep.models.gemma2 import Gemma2, Gemma2Gguf
from truestep.models.gemma_vision import PROJECTOR, VISION, load_gemma3_tower


class Gemma3(Gemma2):
    # transformers reads this one, and does not apply it.
    neutral: ClassVar[Mapping[str, object]] = {"attn_logit_softcapping": None}
    qk_norm = True

    def layer_rope(self, index: int) -> Rope:
        return self.rope_by_type(index)


class EmbeddingGemma(Gemma3):
    """Gemma 3 as an encoder."""

    neutral: ClassVar = {**Gemma3.neutral, "use_bidirectional_attention": True}

    def attention_spec(self, index: int) -> Attention:
        spec = super().attention_spec(index)
        # The file's sliding_window spans both sides. Versions of transformers halve the attribute in
        # different ways, but all write the file's value back.
        window = spec.window and self.config.to_dict()["sliding_window"] // 2 + 1
        return replace(spec, layer=None, window=window)


class Gemma3Vl(Gemma3):
    """From a checkpoint that also sees images, whose tokens attend to each other both ways."""

    prefix = TEXT
    neutral: ClassVar = {"attn_logit_softcapping": None, "final_logit_softcapping": None}

    def attention_spec(self, index: int) -> Attention:
        return replace(super().attention_spec(index), looks_ahead=True)


NAMING = replace(
    WITHOUT_TOWER,
    tower=(f"{VISION}.", f"{PROJECTOR}."),
    replaced={
        "vision_tower.vision_model.": "vision_tower.",
        "mm_input_projection_weight": "mm_input_projection.weight",
    },
    ignored=("vision_tower.head.*",),
    exact=("*.mm_input_projection",),
    transposed=("*.mm_input_projection.weight",),
)
WITH_IMAGES = Family(
    Gemma3Vl.load, load_gemma3_tower, NAMING, without_images=Family(Gemma3Vl.load, naming=WITHOUT_TOWER)
)


class Gemma3Gguf(Gemma2Gguf):
    name, model_type = "gemma3", "gemma3_text"
    towers: ClassVar[Mapping[str, str]] = {"gemma3": "gemma3"}
    rope_theta, window_period, layers_of_27b = 1e6, 6, 62

    def rope(self) -> Settings:
        return self.ropes_by_type(super().rope())


class EmbeddingGemmaGguf(Gemma3Gguf):
    name = "gemma-embedding"
    towers: ClassVar = {}

    def settings(self) -> Settings:
        self.keys.require("attention.causal", False)
        return super().settings() | {"use_bidirectional_attention": True}
