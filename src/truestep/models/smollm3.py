"""SmolLM3: Llama with no rope in some layers."""

from typing import ClassVar

from truestep.backends.protocol import Rope
from truestep.checkpoints.gguf.architecture import Architecture, Settings
from truestep.errors import CheckpointError
from truestep.models.dense import window_by_type
from truestep.models.llama import Llama


class SmolLm3(Llama):
    neutral: ClassVar = {"rope_interleaved": False}

    def check(self) -> None:
        super().check()
        if len(self.config.no_rope_layers) < self.config.num_hidden_layers:
            raise CheckpointError("no_rope_layers must have an entry for each layer")

    def window(self, index: int) -> int | None:
        return window_by_type(self.config, index)

    def layer_rope(self, index: int) -> Rope | None:
        return self.rope if self.config.no_rope_layers[index] else None  # despite the name, 1 means rope


class SmolLm3Gguf(Architecture):
    name = model_type = "smollm3"
    paired_rope = True

    def settings(self) -> Settings:
        usual = [int(layer % 4 != 3) for layer in range(self.layers)]
        turns = self.keys.numbers("attention.rope_pattern", self.layers, usual)
        return super().settings() | {"no_rope_layers": turns, "pad_token_id": None}
