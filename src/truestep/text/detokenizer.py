"""Turns a reply's tokens into text as they are generated."""

import codecs
from collections.abc import Sequence

from truestep.text.tokenizer import Tokenizer

# The most bytes that an unfinished UTF-8 character can have.
_MAX_PENDING = 3


class Detokenizer:
    """Gives the text that each token adds to `decode(prompt + reply)`, in whole characters.

    A character that the prompt starts and the reply finishes belongs to the reply.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], skip_special_tokens: bool) -> None:
        self._spelling = tokenizer.spelling
        self._skip_special = skip_special_tokens
        tail = b""
        for token_id in reversed(prompt_ids):
            tail = self._spelling.spell(token_id, skip_special=skip_special_tokens) + tail
            if len(tail) >= _MAX_PENDING:
                break
        self._started = bool(tail)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._utf8.decode(tail)
        # If the reply leaves the prompt's last character broken, the U+FFFD is the prompt's.
        self._broken_prompt_end = self._utf8.getstate()[0].decode(errors="replace")

    def push(self, token_id: int) -> str:
        piece = self._spelling.spell(token_id, skip_special=self._skip_special)
        if piece and not self._started:
            piece = self._spelling.spell(token_id, first=True)
            self._started = True
        return self._without_prompt(self._utf8.decode(piece))

    def flush(self) -> str:
        """Ends the reply: a character that is still unfinished becomes U+FFFD."""
        return self._without_prompt(self._utf8.decode(b"", final=True))

    def _without_prompt(self, text: str) -> str:
        if text and self._broken_prompt_end:
            text, self._broken_prompt_end = text.removeprefix(self._broken_prompt_end), ""
        return text
