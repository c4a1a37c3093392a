"""Reads the settings of a `tokenizers` pipeline, which its Python objects expose only in part."""

import json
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
