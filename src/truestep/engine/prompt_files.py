"""A cached prefix on disk: a file for each part of each whole block, named by a hash of the prefix."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import fields
from typing import NamedTuple

import safetensors.numpy

from truestep.backends.formats import Bytes
from truestep.core.block_pool import Block
from truestep.core.groups import Group
from truestep.core.sequence import Sequence
from truestep.engine.loading import Loader
from truestep.engine.memory import cache_spec
from truestep.engine.readouts import PromptScores
from truestep.scores import CachedScores, Scores
from truestep.store import Store
from truestep.version import arithmetic, version

FORMAT_VERSION = 1
SCORES = -1  # in place of a cache group's index


class Part(NamedTuple):
    """What one file holds: one cache group's slot, or the scores, for one block of a prefix."""

    block: int
    group: int


def settings_digest(loader: Loader, image_processor: str | None) -> str:
    """Of all that cached bytes depend on, besides the weights and the request."""
    config = loader.config
    spec = cache_spec(config, loader.model.decoder)
    values = [arithmetic(image_processor), loader.backend.arithmetic, config.dtype, config.remote_encoders]
    # A slot's layout may change in any release, and the context length may choose the rope's frequencies.
    layout = [FORMAT_VERSION, version(), config.backend, config.tensor_parallel_size, repr(spec)]
    others = [loader.backend.slot_bytes(spec), config.kv_cache_dtype, config.max_model_len]
    return hashlib.sha256(json.dumps([values, layout, others]).encode()).hexdigest()


class PromptFiles:
    """The files that one sequence can use. Any thread may use it."""

    def __init__(self, store: Store, fingerprint: str, seq: Sequence) -> None:
        self._store, self._fingerprint = store, fingerprint
        # The weights' name is left out, since other weights may take it. The fingerprint has their content.
        self._root = hashlib.sha256(json.dumps(seq.namespace[1:]).encode()).digest()
        readout = seq.readout
        self.scoring = readout.scoring if isinstance(readout, PromptScores) and readout.cacheable else None

    def name_blocks(self, path: list[Block], first: int = 0) -> None:
        """Give whole blocks their digests, from an index on."""
        digest = path[first - 1].digest if first else self._root
        for block in path[first:]:
            if not block.digest:
                block.digest = hashlib.sha256(digest + repr(block.tokens).encode()).digest()
            digest = block.digest

    def contains(self, block: Block, group: int) -> bool:
        return self._store.contains(self._key(block, group), self._fingerprint)

    def holds(self, group: Group, block: Block) -> bool:
        """In memory or on disk."""
        return group.holds(block) or self.contains(block, group.index)

    def touch(self, path: list[Block], parts: list[Part]) -> set[Part]:
        """Mark files as used, last first, so that a prefix is evicted from its end. Returns the absent."""
        return {
            part
            for part in reversed(parts)
            if not self._store.touch(self._key(path[part.block], part.group), self._fingerprint)
        }

    def get(self, block: Block, group: int) -> Bytes | None:
        buffers = self._store.get(self._key(block, group), self._fingerprint)
        return buffers[0] if buffers else None

    def put(self, block: Block, group: int, data: Bytes | bytes) -> bool:
        return self._store.put(self._key(block, group), self._fingerprint, [data])

    def get_scores(self, block: Block) -> CachedScores | None:
        data = self.get(block, SCORES)
        if data is None or self.scoring is None:
            return None
        columns = safetensors.numpy.load(data.tobytes())
        cached = CachedScores(0, self.scoring.temperature)
        cached.top_k = columns.pop("top_k")
        cached.scores = Scores(**columns)
        return cached

    def pack_scores(self, block: Block) -> bytes | None:
        """Only on the engine's thread, which changes a block's scores in place."""
        cached = block.scores
        if cached is None or self.scoring is None or cached.temperature != self.scoring.temperature:
            return None
        columns = {column.name: getattr(cached.scores, column.name) for column in fields(Scores)}
        return safetensors.numpy.save({**columns, "top_k": cached.top_k})

    def _key(self, block: Block, group: int) -> str:
        if group == SCORES and self.scoring:
            return f"{block.digest.hex()} scores at {float(self.scoring.temperature)}"
        return f"{block.digest.hex()} group {group}"


def in_batches(parts: Iterable[Part], sizes: dict[int, int], most_bytes: int) -> list[list[Part]]:
    """Runs of parts that take at most so many bytes each, unless one part alone takes more."""
    batches: list[list[Part]] = []
    room = -1
    for part in parts:
        if sizes[part.group] > room:
            batches.append([])
            room = most_bytes
        batches[-1].append(part)
        room -= sizes[part.group]
    return batches
