"""Keeps what transformers made of a tokenizer's files, so that later starts need not import it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import xxhash

from truestep.store import Store
from truestep.version import derivation

# Of every file that a tokenizer may be read from.
_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm", ".codes", ".bpe")
_LARGEST_FILE = 256 << 20  # anything larger is data that lies beside the model


@dataclass
class StoredTokenizer:
    """The attributes of a transformers tokenizer that serving reads, and a way to the whole of it."""

    backend_tokenizer: Any
    build: Callable[[], Any]
    size: int
    fingerprint: str
    chat_template: str | dict[str, str] | None
    special_tokens_map: dict[str, str]
    all_special_ids: list[int]
    eos_token_id: int | None
    eos_token: str | None
    bos_token: str | None
    pad_token: str | None
    split_special_tokens: bool
    truncation_side: str


_COPIED = [field.name for field in fields(StoredTokenizer)][4:]


def read_tokenizer(store: Store, key: str, build: Callable[[], Any]) -> StoredTokenizer | None:
    from tokenizers import Tokenizer

    if (found := store.get(key, derivation())) is None:
        return None
    pipeline, settings = (buffer.tobytes() for buffer in found)
    return StoredTokenizer(Tokenizer.from_buffer(pipeline), build, **json.loads(settings))


def write_tokenizer(store: Store, key: str, tokenizer: Any, size: int, fingerprint: str) -> None:
    """Unless its JSON would come back as another tokenizer."""
    from tokenizers import Tokenizer

    backend = tokenizer.backend_tokenizer
    vocabulary = backend.get_vocab(with_added_tokens=False)
    if len(set(vocabulary.values())) < len(vocabulary):  # JSON keeps one token for each id
        return
    try:
        pipeline = backend.to_str()
        exact = Tokenizer.from_str(pipeline).to_str() == pipeline
        settings = {name: getattr(tokenizer, name) for name in _COPIED}
        encoded = json.dumps(settings | {"size": size, "fingerprint": fingerprint})
    except Exception:  # The Rust library raises plain Exception, as for a step that is written in Python.
        return
    if exact:
        store.put(key, derivation(), [pipeline.encode(), encoded.encode()])


def folder_key(folder: Path) -> str | None:
    """By content. transformers also looks at the folder's name. None if a file cannot be read."""
    digests = {}
    try:
        for path in sorted([*folder.iterdir(), *folder.glob("additional_chat_templates/*")]):
            is_text = path.suffix in _SUFFIXES or path.name.startswith("tokenizer")
            if is_text and path.is_file() and path.stat().st_size <= _LARGEST_FILE:
                digests[str(path)] = xxhash.xxh3_128_hexdigest(path.read_bytes())
    except OSError:
        return None
    return content_key(digests)


def content_key(content: object) -> str:
    return f"tokenizer {xxhash.xxh3_128_hexdigest(json.dumps(content).encode())}"
