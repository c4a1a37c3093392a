"""Names all that a reply's bits depend on, so that another replica can tell whether it may finish one."""

import hashlib
import json

from truestep.execution.runner import LoadedModel, Runner
from truestep.prompts.tokenizer import Tokenizer
from truestep.version import version


class Fingerprints:
    def __init__(self, runner: Runner, tokenizer: Tokenizer, max_model_len: int) -> None:
        config, arithmetic = runner.config, runner.backend.arithmetic
        prompts = [tokenizer.fingerprint, tokenizer.chat_template, config.mm_processor_kwargs]
        lengths = [max_model_len, config.max_model_len, sorted(runner.model.eos_token_ids)]
        settings = json.dumps(
            [version(), arithmetic, config.kv_cache_dtype, prompts, lengths], sort_keys=True
        )
        self._settings = None if arithmetic is None else hashlib.sha256(settings.encode()).hexdigest()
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
