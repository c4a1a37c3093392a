"""Gemma 3's text model: Gemma 2 with norms on queries and keys, and another rope for the sliding layers."""

from functools import cached_property
from typing import ClassVar

from truestep.backends.protocol import Rope
from truestep.checkpoints.naming import HEAD, Naming
from truestep.models.gemma2 import Gemma2

TEXT = "model.language_model"
NAMING = Naming(
    base="model.",
    renamed={f"{TEXT}.": "language_model.model.", HEAD: f"language_model.{HEAD}"},
    ignored=("vision_tower.*", "multi_modal_projector.*"),
)


class Gemma3(Gemma2):
    neutral: ClassVar = {"attn_logit_softcapping": None}  # transformers reads it, and does not apply it
    qk_norm = True

    def layer_rope(self, index: int) -> Rope:
        return self._ropes[self.config.layer_types[index]]

    @cached_property
    def _ropes(self) -> dict[str, Rope]:
        kinds = ("full_attention", "sliding_attention")
        return {kind: self.make_rope(self.config.rope_parameters[kind]) for kind in kinds}


class Gemma3WithoutTower(Gemma3):
    """From a checkpoint that also sees images."""

    prefix = TEXT
    neutral: ClassVar = {"attn_logit_softcapping": None, "final_logit_softcapping": None}
