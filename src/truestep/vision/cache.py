"""Embeddings of images, each computed once, in an LRU that never evicts an entry in use."""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from truestep.errors import NumericalError, TruestepError
from truestep.scores import Floats
from truestep.vision.protocol import Encoding


@dataclass(eq=False)
class Claim:
    """The images of one sequence. They are held all or none, so that claims cannot deadlock."""

    encodings: Sequence[Encoding]
    on_ready: Callable[[list[Floats]], None]
    on_error: Callable[[BaseException], None]
    entries: list["Entry"] = field(default_factory=list)
    served: bool = False


@dataclass(eq=False)
class Entry:
    encoding_key: Hashable
    size: int
    future: Future[Floats]
    claims: dict[Claim, None] = field(default_factory=dict)  # in order of arrival
    value: Floats | None = None


class EmbeddingCache:
    """Used from one thread, to which `post` passes work from the encoder's threads."""

    def __init__(
        self,
        capacity: int,
        submit: Callable[[Encoding], Future[Floats]],
        post: Callable[[Callable[[], None]], None],
        record_lookup: Callable[[bool], None],
    ) -> None:
        self.size = 0  # bytes, including those set aside for images being encoded
        self._record_lookup = record_lookup
        self._capacity, self._submit, self._post = capacity, submit, post
        self._entries: dict[Hashable, Entry] = {}
        self._idle: OrderedDict[Entry, None] = OrderedDict()  # least recently used first
        self._idle_size = 0
        self._waiting: deque[Claim] = deque()  # claims that wait for room

    def acquire(self, claim: Claim) -> None:
        """One of the claim's callbacks follows, later. The claim must fit an empty cache."""
        self._waiting.append(claim)
        self._admit()

    def release(self, claim: Claim) -> None:
        entries, claim.entries = claim.entries, []
        if not entries and claim in self._waiting:
            self._waiting.remove(claim)
        for entry in dict.fromkeys(entries):
            del entry.claims[claim]
            if not entry.claims and entry.value is not None:
                self._idle[entry] = None
                self._idle_size += entry.size
            elif not entry.claims:
                entry.future.cancel()
                self._drop(entry)
        self._post(self._admit)  # not at once: the next in line may be about to be released too

    def clear(self) -> None:
        for entry in list(self._idle):
            self._drop(entry)

    def _admit(self) -> None:
        while self._waiting:
            claim = self._waiting[0]
            sizes = {encoding.key: encoding.size for encoding in claim.encodings}
            held = [self._entries[key] for key in sizes if key in self._entries]
            needed = sum(sizes.values()) - sum(entry.size for entry in held if entry.claims)
            if self.size - self._idle_size + needed > self._capacity:
                return
            self._waiting.popleft()
            for entry in held:  # first, so that making room for the others does not evict them
                self._take_from_idle(entry)
            claim.entries = [self._entry(encoding, claim) for encoding in claim.encodings]
            self._post(partial(self._serve_if_ready, claim))

    def _entry(self, encoding: Encoding, claim: Claim) -> Entry:
        entry = self._entries.get(encoding.key)
        self._record_lookup(entry is not None)
        if entry is None:
            while self._idle and self.size + encoding.size > self._capacity:
                self._drop(next(iter(self._idle)))
            entry = self._entries[encoding.key] = Entry(encoding.key, encoding.size, self._submit(encoding))
            self.size += entry.size
            on_encoded = partial(self._on_encoded, entry, encoding.shape)
            entry.future.add_done_callback(lambda _: self._post(on_encoded))
        entry.claims[claim] = None
        return entry

    def _on_encoded(self, entry: Entry, shape: tuple[int, int]) -> None:
        if not entry.claims:
            return
        error = entry.future.exception() or _defect(entry.future.result(), shape)
        if error:
            self._drop(entry)
        else:
            entry.value = entry.future.result()
        for claim in list(entry.claims):
            if error and claim.entries:
                claim.on_error(error)
            else:
                self._serve_if_ready(claim)

    def _serve_if_ready(self, claim: Claim) -> None:
        values = [entry.value for entry in claim.entries if entry.value is not None]
        if values and len(values) == len(claim.entries) and not claim.served:
            claim.served = True
            claim.on_ready(values)

    def _take_from_idle(self, entry: Entry) -> None:
        if entry in self._idle:
            del self._idle[entry]
            self._idle_size -= entry.size

    def _drop(self, entry: Entry) -> None:
        self._take_from_idle(entry)
        if self._entries.get(entry.encoding_key) is entry:
            del self._entries[entry.encoding_key]
            self.size -= entry.size


def _defect(embeddings: Floats, shape: tuple[int, int]) -> TruestepError | None:
    if embeddings.shape != shape:
        return TruestepError(
            f"the vision tower gave {embeddings.shape} embeddings, but the prompt needs {shape}"
        )
    if not np.isfinite(embeddings).all():
        return NumericalError("NaN or Inf came from the vision tower")
    return None
