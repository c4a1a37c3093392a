"""Gemma: the embeddings are scaled up, and a norm's weight is stored less one."""

import math
from dataclasses import replace

from truestep.checkpoints.gguf.architecture import Architecture
from truestep.models.decoder import Decoder
from truestep.models.dense import Dense


class Gemma(Dense):
    norm_offset = 1

    def decoder(self) -> Decoder:
        return replace(super().decoder(), table_scale=math.sqrt(self.width))


class GemmaGguf(Architecture):
    name = model_type = "gemma"
    norms_plus_one = True
