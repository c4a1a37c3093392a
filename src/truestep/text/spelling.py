"""The bytes that each token stands for."""

from typing import Any

from truestep.text.pipeline import BYTE_ALPHABET, BYTE_TOKENS, steps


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
