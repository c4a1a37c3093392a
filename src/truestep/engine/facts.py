"""What is listed of a model, whether or not it is loaded, and what its replies' bits depend on."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from truestep.checkpoints.sentence import Recipe
from truestep.config import EngineConfig, Task
from truestep.engine.prompting import Prompter
from truestep.text.tokenizer import Tokenizer
from truestep.version import arithmetic, library

# The tokens that come before the prompt, before the suffix, and last.
_FILL_IN_TOKENS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)


def fill_in_tokens(tokenizer: Tokenizer) -> Sequence[str] | None:
    return next((tokens for tokens in _FILL_IN_TOKENS if all(map(tokenizer.stands_alone, tokens))), None)


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """No update changes these."""

    task: Task
    max_model_len: int
    takes_images: bool
    thinks: bool
    fills_in: bool
    chat_template: str | None
    tokenizer_size: int
    tokenizer_sha256: str

    @classmethod
    def of(cls, task: Task, max_model_len: int, tokenizer: Tokenizer, prompter: Prompter) -> Self:
        generates = task == "generate"
        return cls(
            task=task,
            max_model_len=max_model_len,
            takes_images=prompter.takes_images,
            thinks=generates and bool(tokenizer.chat_template) and prompter.reply_format.thinks,
            fills_in=generates and fill_in_tokens(tokenizer) is not None,
            chat_template=tokenizer.chat_template,
            tokenizer_size=tokenizer.size,
            tokenizer_sha256=tokenizer.fingerprint,
        )


@dataclass(frozen=True, kw_only=True)
class Version:
    """Of a model or an adapter. By it, a gateway tells who has missed an update, or can finish a stream."""

    updated: float | None = None
    weights_version: str
    weights_id: str
    adapter_version: str | None
    system_fingerprint: str | None


class Fingerprints:
    """By these, another replica can tell whether it may finish a reply."""

    def __init__(
        self,
        config: EngineConfig,
        facts: ModelFacts,
        backend: str | None,
        eos_token_ids: frozenset[int],
        image_processor: str | None,
        recipe: Recipe | None,
        sampling_defaults: dict[str, Any],
    ) -> None:
        """`backend` names its arithmetic, and is None if that varies."""
        prompts = [facts.tokenizer_sha256, facts.chat_template, config.mm_processor_kwargs]
        if sampling_defaults:
            prompts.append(sampling_defaults)
        if config.parse_special_tokens:
            prompts.append("parse special tokens")
        lengths = [facts.max_model_len, config.max_model_len, sorted(eos_token_ids)]
        readout = recipe.summary() if recipe else library("llguidance")  # which tokens a grammar allows
        formulas = arithmetic(image_processor)
        settings = json.dumps(
            [formulas, backend, config.kv_cache_dtype, prompts, lengths, readout], sort_keys=True
        )
        self._settings = None if backend is None else hashlib.sha256(settings.encode()).hexdigest()
        self._digests: dict[str, str] = {}  # an update may give any weights any name

    def add(self, version: str, digest: str) -> None:
        self._digests[version] = digest

    def of(self, weights_version: str) -> str | None:
        """For a version of the weights, followed by `+` and a hash if there is an adapter."""
        if self._settings is None:
            return None
        name = weights_version if weights_version in self._digests else weights_version.rpartition("+")[0]
        content = self._digests[name] + weights_version.removeprefix(name)
        return "fp_" + hashlib.sha256((self._settings + content).encode()).hexdigest()[:20]
