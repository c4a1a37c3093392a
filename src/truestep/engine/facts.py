"""What is listed of a model, whether or not it is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from truestep.config import Task
from truestep.engine.prompting import Prompter
from truestep.text.tokenizer import Tokenizer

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
