"""Qwen3: each head's queries and keys are normalised."""

from typing import ClassVar

import numpy as np

from truestep.checkpoints.gguf.architecture import Architecture, Settings
from truestep.errors import CheckpointError
from truestep.models.dense import Dense, window_by_type

RANK = 4  # as a pooling_type


class Qwen3(Dense):
    qk_norm = True

    def window(self, index: int) -> int | None:
        return window_by_type(self.config, index)


class Qwen3Gguf(Architecture):
    name = model_type = "qwen3"

    def settings(self) -> Settings:
        if self.keys.get("pooling_type") != RANK or "cls.output.weight" not in self.stored:
            return super().settings()
        self._widen_classifier()
        return super().settings() | {"only_reranks": True}

    def _widen_classifier(self) -> None:
        """The file keeps only the head's rows for "yes" and "no". Every other token gets that of "no"."""
        file, classifier = self.keys.file, self.stored.pop("cls.output.weight")
        self.keys.require("classifier.output_labels", ["yes", "no"])
        classifier.require_shape(2, self.width)
        tokens = file.metadata["tokenizer.ggml.tokens"][: self.stored["token_embd.weight"].shape[0]]
        if "yes" not in tokens:
            raise CheckpointError(f"{file.name} is a reranker, but has no token for yes")
        rows = np.ones(self.stored["token_embd.weight"].shape[0], np.int32)
        rows[tokens.index("yes")] = 0
        self.stored["output.weight"] = classifier.take(rows)


class Qwen3VlGguf(Architecture):
    name, model_type = "qwen3vl", "qwen3"
    towers: ClassVar = {"qwen3vl_merger": "qwen3_vl"}
