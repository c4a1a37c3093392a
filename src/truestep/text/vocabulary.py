"""A tokenizer as llguidance wants it."""

import weakref
from collections.abc import Collection

from truestep.text.tokenizer import Tokenizer

# Takes the space that sentencepiece puts before a text, and merges with nothing.
_LEAD = "\x02"
# Each mask asks for all the forced text that is left, but needs only its first token.
_CAREFUL_CHARACTERS = 512


class Vocabulary:
    """Spells tokens as the detokenizer does, so that a grammar sees the very text that the caller gets."""

    bos_token_id = None

    def __init__(
        self, tokenizer: Tokenizer, size: int, eos_token_ids: Collection[int], marker_ids: Collection[int]
    ) -> None:
        """The markers of thoughts and calls are text to a grammar, even where they are special tokens."""
        from llguidance import LLTokenizer, TokenizerWrapper

        self._tokenizer = tokenizer
        self.eos_token_ids = frozenset(eos_token_ids)
        self.eos_token_id = min(eos_token_ids)
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        self.special_token_ids = [
            token
            for token, spelled in enumerate(self.tokens)
            if token in eos_token_ids
            or (
                spelled and token not in marker_ids and not tokenizer.spelling.spell(token, skip_special=True)
            )
        ]
        self._special = frozenset(self.special_token_ids)
        # Python cannot collect a cycle that passes through llguidance, so it would outlive an unloaded model.
        wrapper = TokenizerWrapper(weakref.proxy(self))
        self.compiled: LLTokenizer = LLTokenizer(wrapper, eos_token=sorted(eos_token_ids))

    def __call__(self, text: str) -> list[int]:
        """The tokens for text that a grammar forces."""
        start, rest = text[:_CAREFUL_CHARACTERS], text[_CAREFUL_CHARACTERS:]
        return self._usual_tokens(start) + (self.compiled.greedy_tokenize(rest) if rest else [])

    def _usual_tokens(self, text: str) -> list[int]:
        """If possible, those that the model is used to."""
        wanted = text.encode()
        ids = self._tokenizer.encode(_LEAD + text, add_special_tokens=False)
        start, spelled = len(ids), b""
        while start and len(spelled) < len(wanted):
            start -= 1
            spelled = self.tokens[ids[start]] + spelled
        if spelled == wanted and self._special.isdisjoint(ids[start:]):
            return ids[start:]
        return self.compiled.greedy_tokenize(text)
