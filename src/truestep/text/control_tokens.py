"""Keeps what users and tools wrote as text, even where it spells one of the tokenizer's control tokens.

A mark is put inside each such spelling before the chat template sees it. The rendered prompt is then read by
a second tokenizer, which shares the vocabulary but knows the control tokens only by secret aliases.
"""

import re
import secrets
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

# Digits pass unchanged through whatever a template does to a text. No id depends on which they are.
MARK, _ALIAS = (f"{secrets.randbelow(10**24):024}" for _ in range(2))


class ControlTokens:
    """Any number of threads may use it at once."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._added: dict[int, Any] = backend.get_added_tokens_decoder()

    def special_ids(self, markers: Collection[str]) -> frozenset[int]:
        """Of the special tokens that occur in any of `markers`."""
        text = "\0".join(markers)
        return frozenset(i for i, token in self._added.items() if token.special and token.content in text)

    def protector(self, template: str, but: Collection[str] = ()) -> "Protector":
        """For the special tokens and the template's added tags, except those that occur in `but`."""
        allowed = "\0".join(but)
        return Protector(
            [
                token.content
                for token in self._added.values()
                if token.special or (token.content in template and not token.content.strip().isalnum())
                if len(token.content.strip()) > 1 and token.content not in allowed
            ]
        )

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """The ids of a text with marks."""
        backend, aliases, real_ids, pattern = self._aliased
        text = pattern.sub(lambda token: aliases[token[0]], text).replace(MARK, "")
        [encoding] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        framing = encoding.special_tokens_mask  # these ids are real ones already
        return [i if real else real_ids.get(i, i) for i, real in zip(encoding.ids, framing, strict=True)]

    @cached_property
    def _aliased(self) -> tuple[Any, dict[str, str], dict[int, int], re.Pattern[str]]:
        from tokenizers import AddedToken, Tokenizer

        backend: Any = Tokenizer(self._backend.model)
        for step in ("normalizer", "pre_tokenizer", "post_processor"):
            if getattr(self._backend, step) is not None:
                setattr(backend, step, getattr(self._backend, step))
        aliases = {token.content: f"{_ALIAS}{i:08}" for i, token in self._added.items()}
        backend.add_tokens(
            [
                AddedToken(aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized)
                for t in self._added.values()
            ]
        )
        real_ids = {backend.token_to_id(aliases[token.content]): i for i, token in self._added.items()}
        return backend, aliases, real_ids, re.compile(_any_of(sorted(aliases)) or "(?!)")


class Protector:
    """Marks the spellings of some tokens."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._starts = re.compile(f"(?={_any_of(sorted(tokens)) or '(?!)'}).", re.DOTALL)

    def finds(self, text: str) -> bool:
        return self._starts.search(text) is not None

    def __call__(self, value: Any) -> Any:
        """A copy of JSON data, with its strings and keys marked."""
        if isinstance(value, str):
            return self._starts.sub(rf"\g<0>{MARK}", value)
        if isinstance(value, Mapping):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list | tuple) else value


def _any_of(texts: list[str]) -> str:
    """A pattern for the longest of sorted texts. As a tree, it stays fast with thousands of them."""
    if len(texts) < 2:
        return re.escape("".join(texts))
    groups = groupby(texts, lambda text: text[:1])
    options = [re.escape(first) + _any_of([text[1:] for text in group]) for first, group in groups]
    return f"(?:{'|'.join(reversed(options))})"
