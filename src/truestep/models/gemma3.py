"""Gemma 3's text model: Gemma 2 with norms on queries and keys, and another rope for the sliding layers."""

from typing import ClassVar

from truestep.backends.protocol import Rope
from truestep.models.dense import TEXT
from truestep.models.gemma2 import Gemma2


class Gemma3(Gemma2):
    neutral: ClassVar = {"attn_logit_softcapping": None}  # transformers reads it, and does not apply it
    qk_norm = True

    def layer_rope(self, index: int) -> Rope:
        return self.rope_by_type(index)


class Gemma3WithoutTower(Gemma3):
    """From a checkpoint that also sees images."""

    prefix = TEXT
    neutral: ClassVar = {"attn_logit_softcapping": None, "final_logit_softcapping": None}
