"""Naming the parts of a prompt that a replica may have cached, with no tokenizer."""

from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple
from zlib import crc32

from pydantic_core import to_json

from truestep.fleet.cards import Json

BYTES_PER_TOKEN = 4  # about right for text, and exact for ids
IMAGE_TOKENS = 256
# Prefixes are marked every 16 tokens at first, then ever more sparsely: 120 marks cover 100,000 tokens.
SHORTEST_STRIDE = 16 * BYTES_PER_TOKEN
STRIDES_PER_DOUBLING = 16

_PROMPT_FIELDS = ("tools", "messages", "prompt", "token_ids", "input_ids", "text", "question")
_IMAGE_FIELDS = ("image_paths", "image_data")


class Mark(NamedTuple):
    key: int
    tokens: int  # what a replica that holds it is spared, beyond the earlier marks


def marks_of(body: Json, model: str) -> tuple[list[Mark], int]:
    """The marks of a request's first prompt, and about how many tokens that has."""
    running = crc32(to_json([model, body.get("cache_salt")]))
    images = [image for name in _IMAGE_FIELDS for image in _listed(body.get(name))]
    pieces = [*images, *(piece for name in _PROMPT_FIELDS for piece in _pieces(body.get(name)))]
    # An image's embeddings are cached on their own, so it has a mark wherever in the prompt it stands.
    marks = [Mark(piece, IMAGE_TOKENS) for piece in dict.fromkeys(p for p in pieces if isinstance(p, int))]
    text = b"".join(p.to_bytes(BYTES_PER_TOKEN) * IMAGE_TOKENS if isinstance(p, int) else p for p in pieces)
    start = 0
    while (end := start + max(SHORTEST_STRIDE, start // STRIDES_PER_DOUBLING)) <= len(text):
        running = crc32(text[start:end], running)
        marks.append(Mark(end << 32 | running, (end - start) // BYTES_PER_TOKEN))
        start = end
    return marks, len(text) // BYTES_PER_TOKEN


def _listed(images: Any) -> list[int]:
    many = images.values() if isinstance(images, dict) else images if isinstance(images, list) else [images]
    return [crc32(to_json(image)) for image in many if image]


def _pieces(value: Any) -> Iterator[bytes | int]:
    """Text and ids as bytes, and each image as its hash. The backend judges whether they are valid."""
    match value:
        case str():
            yield value.encode()
        case [int(), *_]:
            try:
                yield array("I", value).tobytes()
            except (TypeError, OverflowError):
                return
        case [dict(), *_]:
            for item in value:
                yield from _pieces(item)
        case [first, *_]:
            yield from _pieces(first)
        case {"type": "image_url" | "image" | "input_image"}:
            yield crc32(to_json(value))
        case {"content": content}:
            yield from _pieces(content)
        case {"text": text}:
            yield from _pieces(text)
        case dict():
            yield to_json(value)
