"""A lower bound on a text's token count, far cheaper than tokenising it."""

from typing import Any

from truestep.text.pipeline import BYTE_ALPHABET, BYTE_TOKENS, Step, steps

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
# The first UTF-8 byte of every white-space character.
_SPACE_BYTES = b"\t\n\v\f\r \xc2\xe1\xe2\xe3"
# The most characters that Unicode composes into one.
_MAX_COMPOSED = 4


class LengthBound:
    """Divides the characters that must end up in some token by the most that one token can hold.

    A pipeline that might drop or fuse any amount of text gets the bound 0: a text that fits is never refused.
    """

    def __init__(self, backend: Any) -> None:
        vocab = backend.get_vocab()
        normalizers, splitters = steps(backend.normalizer), steps(backend.pre_tokenizer)
        if any(step["type"] == "ByteLevel" for step in splitters):
            unknown = bytes(byte for character, byte in BYTE_ALPHABET.items() if character not in vocab)
            covered = not (unknown and normalizers)  # or a known character might become an unknown one
        else:
            unknown = b""
            covered = getattr(backend.model, "byte_fallback", False) and all(
                token in vocab or (byte < 0x80 and chr(byte) in vocab) for token, byte in BYTE_TOKENS.items()
            )
        self._sound = (
            type(backend.model).__name__ == "BPE"
            and covered
            and all(map(_keeps_text, normalizers + splitters))
        )

        eats_space = any(
            token.lstrip or token.rstrip for token in backend.get_added_tokens_decoder().values()
        )
        self._uncounted = _CONTINUATION_BYTES + unknown + (_SPACE_BYTES if eats_space else b"")
        composes = any(step["type"] == "NFC" for step in normalizers)
        self._longest: int = max(map(len, vocab)) * (_MAX_COMPOSED if composes else 1)

    def fewest_tokens(self, utf8: bytes) -> int:
        return -(-len(utf8.translate(None, self._uncounted)) // self._longest) if self._sound else 0


def _keeps_text(step: Step) -> bool:
    match step["type"]:
        case "ByteLevel" | "Digits" | "Metaspace" | "NFC" | "Prepend":
            return True
        case "Split" | "Punctuation":
            return bool(step["behavior"] != "Removed")
        case "Replace":
            return "String" in step["pattern"] and len(step["content"]) >= len(step["pattern"]["String"])
    return False
