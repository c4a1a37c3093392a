"""What follows from the settings of a `tokenizers` pipeline: how it spells bytes, and what text may cost."""

import json
import re
from collections import defaultdict
from typing import Any

Step = dict[str, Any]


def steps(stage: Any) -> list[Step]:
    """The steps of a normalizer, pre-tokenizer or decoder, as tokenizer.json spells them, unnested."""
    return [] if stage is None else _flatten(json.loads(stage.__getstate__()))


def _flatten(step: Step) -> list[Step]:
    if step["type"] != "Sequence":
        return [step]
    children = step.get("normalizers") or step.get("pretokenizers") or step.get("decoders") or []
    return [leaf for child in children for leaf in _flatten(child)]


def _byte_alphabet() -> dict[str, int]:
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(0x100)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(0x100 + i): byte for i, byte in enumerate(others)}


# Byte-level BPE writes every byte as one printable character.
BYTE_ALPHABET = _byte_alphabet()
# Sentencepiece has a token for every byte, to spell the characters that it lacks.
BYTE_TOKENS = {f"<0x{byte:02X}>": byte for byte in range(0x100)}
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
# The first UTF-8 byte of every white-space character.
_SPACE_BYTES = b"\t\n\v\f\r \xc2\xe1\xe2\xe3"
# The most characters that Unicode composes into one.
_MAX_COMPOSED = 4
KEPT_RUN = 8


class LengthBound:
    """A lower bound on a text's token count, far cheaper than tokenising it.

    It divides the characters that must end up in some token by the most that one token can hold.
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


def collapsible_runs(backend: Any) -> re.Pattern[str]:
    """Finds runs of control characters or white space that give the same tokens when cut to `KEPT_RUN`.

    SmolLM2 drops U+0004, and BERT drops spaces, yet each would cost memory while it is tokenised.
    """
    alike: defaultdict[tuple[int, ...], str] = defaultdict(str)
    for character in map(chr, [*range(0x21), 0x7F]):
        short, long = (tuple(backend.encode(f"a{character * count}b").ids) for count in (KEPT_RUN, 300))
        if short == long:
            alike[short] += character
    runs = [f"[{re.escape(characters)}]{{{KEPT_RUN + 1},}}" for characters in alike.values()]
    return re.compile("|".join(runs) or r"\A(?!)")
