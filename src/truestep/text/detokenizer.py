"""Turns a reply's tokens into text as they come: each token's bytes, whole characters, then stop strings."""

import codecs
from collections.abc import Collection, Sequence
from typing import Any

from truestep.text.pipeline import BYTE_ALPHABET, BYTE_TOKENS, steps

_MAX_PENDING = 3  # the most bytes that an unfinished UTF-8 character can have


class Spelling:
    """Spells tokens one at a time, so that decoding is only joining bytes.

    Tokens are spelled on first use: doing a whole vocabulary would slow the start.
    """

    def __init__(self, backend: Any, size: int) -> None:
        self._backend = backend
        self._size = size
        kinds = {step["type"] for step in steps(backend.decoder)}
        self._byte_level = "ByteLevel" in kinds
        self._byte_tokens = BYTE_TOKENS if "ByteFallback" in kinds else {}
        self._added = backend.get_added_tokens_decoder()
        self._special = {token_id for token_id, token in self._added.items() if token.special}
        self._spelled: dict[int, bytes] = {}

    def spell(self, token_id: int, *, first: bool = False, skip_special: bool = False) -> bytes:
        """As the `first` of a text, a token loses the space that sentencepiece put there."""
        if not 0 <= token_id < self._size or (skip_special and token_id in self._special):
            return b""
        if first:
            return self._spell(token_id, first=True)
        if token_id not in self._spelled:
            self._spelled[token_id] = self._spell(token_id, first=False)
        return self._spelled[token_id]

    def _spell(self, token_id: int, first: bool) -> bytes:
        token: str | None = self._backend.id_to_token(token_id)
        if token is None:
            return b""
        if self._byte_level:
            if token_id in self._added or not set(token) <= BYTE_ALPHABET.keys():
                return token.encode()
            return bytes(BYTE_ALPHABET[character] for character in token)
        if self._byte_tokens.get(token, 0) >= 0x80:
            return bytes([self._byte_tokens[token]])
        # What is left is whole characters, so the tokenizer's own decoder can be asked.
        before = [] if first else ["a"]
        return self._decode([*before, token]).removeprefix(self._decode(before)).encode()

    def _decode(self, tokens: list[str]) -> str:
        decoder = self._backend.decoder
        return str(decoder.decode(tokens)) if decoder is not None and tokens else " ".join(tokens)


class Detokenizer:
    """Gives the text that each token adds to `decode(prompt + reply)`, in whole characters.

    A character that the prompt starts and the reply finishes belongs to the reply.
    """

    def __init__(
        self,
        spelling: Spelling,
        prompt_ids: Sequence[int],
        skip_special_tokens: bool,
        marker_ids: Collection[int] = (),
    ) -> None:
        """Special tokens among `marker_ids` are never skipped."""
        self._marker_ids = marker_ids
        self._spelling = spelling
        self._skip_special = skip_special_tokens
        tail = b""
        for token_id in reversed(prompt_ids):
            tail = self._spelling.spell(token_id, skip_special=skip_special_tokens) + tail
            if len(tail) >= _MAX_PENDING:
                break
        self._started = bool(tail)
        self._pending = tail[codecs.utf_8_decode(tail, "replace", False)[1] :]  # an unfinished character
        # If the reply leaves the prompt's last character broken, the U+FFFD is the prompt's.
        self._broken_prompt_end = self._pending.decode(errors="replace")

    def push(self, token_id: int) -> str:
        skip = self._skip_special and token_id not in self._marker_ids
        piece = self._spelling.spell(token_id, skip_special=skip)
        if piece and not self._started:
            piece = self._spelling.spell(token_id, first=True)
            self._started = True
        return self._decode(self._pending + piece, False)

    def flush(self) -> str:
        """Ends the reply: a character that is still unfinished becomes U+FFFD."""
        return self._decode(self._pending, True)

    def _decode(self, data: bytes, final: bool) -> str:
        text, used = codecs.utf_8_decode(data, "replace", final)
        self._pending = data[used:]
        if text and self._broken_prompt_end:
            text, self._broken_prompt_end = text.removeprefix(self._broken_prompt_end), ""
        return text


class StopMatcher:
    """Passes text through until a stop string ends it.

    The match that ends earliest wins, and of those the longest. Any other rule would make the result
    depend on where the pieces were cut.
    """

    def __init__(self, stops: Sequence[str], keeps_match: bool = False) -> None:
        self._keeps_match = keeps_match
        self.matched: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._initials = {stop[0] for stop in self._stops}
        self._longest = max(map(len, self._stops), default=0)
        self._held = ""

    def push(self, text: str, armed: bool = True) -> str:
        """The text that is now safe to send. Unless `armed`, a match that ends in `text` is plain text."""
        if self.matched is not None:
            return ""
        seen, text = len(self._held), self._held + text
        if armed and (match := self._first_match(text, seen)):
            end, start, self.matched = match
            self._held = ""
            return text[: end if self._keeps_match else start]
        safe = self._safe_length(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """The text held back for a match that never came."""
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str, seen: int) -> tuple[int, int, str] | None:
        """The end, start and string of the first match that ends beyond the `seen` characters."""
        starts = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops)
        return min(((start + len(stop), start, stop) for start, stop in starts if start >= 0), default=None)

    def _safe_length(self, text: str) -> int:
        # A start that fails here is sent and never tried again, so the cost is linear in the stream.
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            if text[start] in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) and stop != tail for stop in self._stops):
                    return start
        return len(text)
