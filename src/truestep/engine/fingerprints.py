"""Names all that a reply's bits depend on, so that another replica can tell whether it may finish one."""

import hashlib
import json
from dataclasses import asdict
from importlib import metadata

from truestep.checkpoints.sentence import Recipe
from truestep.execution.runner import LoadedModel, Runner
from truestep.text.tokenizer import Tokenizer
from truestep.version import ARITHMETIC_VERSION
from truestep.vision.prompts import ImagePrompts


def arithmetic(images: ImagePrompts | None) -> str:
    """What decides the bits beside the weights and the back end, for fingerprints and encoder identities.

    transformers fills in a config's defaults, sets up the tokenizer and prepares images.
    """
    parts = [f"arithmetic {ARITHMETIC_VERSION}", _library("transformers")]
    if images:
        parts += [_library("Pillow"), f"image processor {images.fingerprint}"]
    return " + ".join(parts)


class Fingerprints:
    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer,
        images: ImagePrompts | None,
        recipe: Recipe | None,
        max_model_len: int,
    ) -> None:
        config, backend = runner.config, runner.backend.arithmetic
        prompts = [tokenizer.fingerprint, tokenizer.chat_template, config.mm_processor_kwargs]
        lengths = [max_model_len, config.max_model_len, sorted(runner.model.eos_token_ids)]
        readout = asdict(recipe) if recipe else _library("llguidance")  # which tokens a grammar allows
        settings = json.dumps(
            [arithmetic(images), backend, config.kv_cache_dtype, prompts, lengths, readout], sort_keys=True
        )
        self._settings = None if backend is None else hashlib.sha256(settings.encode()).hexdigest()
        self._digests: dict[str, str] = {}  # an update may give any weights any name
        self.add(runner.model)

    def add(self, model: LoadedModel) -> None:
        self._digests[model.version] = model.digest

    def of(self, weights_version: str) -> str | None:
        """For a version of the weights, followed by `+` and a hash if there is an adapter."""
        if self._settings is None:
            return None
        name = weights_version if weights_version in self._digests else weights_version.rpartition("+")[0]
        content = self._digests[name] + weights_version.removeprefix(name)
        return "fp_" + hashlib.sha256((self._settings + content).encode()).hexdigest()[:20]


def _library(name: str) -> str:
    return f"{name} {metadata.version(name)}"
