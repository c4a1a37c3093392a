"""llguidance's matchers: compiling one, and following a choice's tokens through it."""

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import reduce
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from truestep.request import Constraint, Mask
from truestep.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

T = TypeVar("T")

# The compiler recurses along references, and a long chain would overflow a usual stack and end the process.
# Each level has one of these marks, and was measured to take up to 3 KiB.
_MARKS = "{[(:"
_STACK_BYTES_A_MARK = 6 << 10
_MAX_MARKS = 50_000
# Compiling takes about a hundred times its size in memory, and the last grammars are kept.
MAX_CHARACTERS = 1_000_000
_sizing_stack = threading.Lock()


def check_size(source: str) -> None:
    if len(source) > MAX_CHARACTERS:
        raise ValueError(f"it has {len(source)} characters, but the limit is {MAX_CHARACTERS}")
    if (marks := sum(map(source.count, _MARKS))) > _MAX_MARKS:
        raise ValueError(f"it has {marks} brackets and colons, but the limit is {_MAX_MARKS}")


def grammar_error(source: Sequence[Mapping[str, Any]]) -> str | None:
    """Why a grammar would not compile, whatever the vocabulary."""
    from llguidance import LLMatcher

    text = json.dumps({"grammars": source})
    return _on_large_stack(text, lambda: LLMatcher.validate_grammar(text)) or None


def _on_large_stack(source: str, compile_source: Callable[[], T]) -> T:
    marks = sum(map(source.count, _MARKS))
    stack_bytes = (8 << 20) + (marks * _STACK_BYTES_A_MARK & -(1 << 16))  # in whole pages
    with ThreadPoolExecutor(1, "truestep-compile") as thread, _sizing_stack:
        usual = threading.stack_size(stack_bytes)
        try:
            compiling = thread.submit(compile_source)
        finally:
            threading.stack_size(usual)
    return compiling.result()


class Compiled:
    """Calling it starts a choice. All its choices share one lexer, which builds its states on demand."""

    def __init__(self, vocabulary: Vocabulary, source: str) -> None:
        check_size(source)
        self.eos_token_ids = vocabulary.eos_token_ids
        self.dead_end: list[int] | None = None  # the last ids that even a new lexer could not follow
        self._vocabulary, self._source = vocabulary, source
        self.renew()
        if self.matcher.is_error():
            cause = self.matcher.get_error().removesuffix("\n<non-verbose/>")
            raise ValueError(cause.replace("NoExtensionBias", "no text fits it"))

    def __call__(self) -> Constraint:
        return Follower(self)

    def renew(self) -> None:
        self.matcher: LLMatcher = _on_large_stack(self._source, self._compile)

    def _compile(self) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary.compiled, self._source, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only now
        return matcher


class Follower:
    """Keeps a matcher in step with the ids that it is asked about, so that only new ones are parsed."""

    def __init__(self, grammar: Compiled) -> None:
        self._grammar = grammar
        self._restart()

    def mask(self, output_ids: Sequence[int]) -> Mask | None:
        ids = output_ids if isinstance(output_ids, list) else list(output_ids)
        mask = self._follow(ids)
        if mask is not None or not self._matcher.is_error():
            return mask
        if (dead_end := self._grammar.dead_end) is not None and ids[: len(dead_end)] == dead_end:
            return None
        # The shared lexer may have been filled up or broken by another choice.
        with suppress(RuntimeError):  # no thread could be started
            self._grammar.renew()
        self._restart()
        mask = self._follow(ids)
        if self._matcher.is_error():
            self._grammar.dead_end = ids.copy()
        return mask

    def _restart(self) -> None:
        self._matcher = self._grammar.matcher.deep_copy()
        self._parsed: list[int] = []

    def _follow(self, ids: list[int]) -> Mask | None:
        self._rewind(ids)
        new = ids[len(self._parsed) :]
        if not self._grammar.eos_token_ids.isdisjoint(new):
            return None
        self._parsed += new[: self._matcher.try_consume_tokens(new)]
        words = self._matcher.compute_bitmask()  # even after a refused token: only this shows a broken lexer
        if len(self._parsed) < len(ids) or self._matcher.is_error():
            return None
        return np.frombuffer(words, np.uint32)

    def _rewind(self, ids: list[int]) -> None:
        before = len(self._parsed)
        del self._parsed[len(ids) :]
        while self._parsed != ids[: len(self._parsed)]:
            self._parsed.pop()
        if not self._matcher.rollback(before - len(self._parsed)):  # not every grammar can
            self._restart()


class Either:
    """Allows what any of several grammars does. Joined into one, their lexers would hinder each other."""

    def __init__(self, options: Sequence[Constraint]) -> None:
        self._options = options

    def mask(self, output_ids: Sequence[int]) -> Mask | None:
        masks = [mask for option in self._options if (mask := option.mask(output_ids)) is not None]
        return reduce(np.bitwise_or, masks) if masks else None
