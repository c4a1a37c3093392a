"""Numbered updates: what a sender and a replica tell each other, and the replica's side of the rule.

Each thing that updates replace is a slot of its model: the weights, each adapter, and whether it is paused
or asleep. An update leaves a slot in a whole new state, so only a slot's newest update matters.
"""

import asyncio
import hashlib
import json
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated, NamedTuple, TypeVar

from annotated_types import Interval
from pydantic import TypeAdapter
from typing_extensions import TypedDict

from truestep.errors import TruestepError

# On an update, its number.
NUMBER_HEADER = "truestep-update-number"
# On a probe, the newest updates that the replica has not heard of. On a request, those that it must have.
NEWS_HEADER = "truestep-newest-updates"
NEEDS_HEADER = "truestep-needs-updates"
# The code of the refusal, if it lacks one.
MISSED_UPDATE = "missed_update"

LOAD = "/v1/load_lora_adapter"
UNLOAD = "/v1/unload_lora_adapter"
FROM_DISK = "/update_weights_from_disk"
FROM_STREAM = "/update_weights_from_stream"
RESUME = "/resume"
WAKE_UP = "/wake_up"

WEIGHTS = "weights"
ADAPTER = "adapter:"  # followed by its name
# The version of such a slot is the route that last set it.
SWITCHES = {"/pause": "pause", RESUME: "pause", "/sleep": "sleep", WAKE_UP: "sleep"}
AT_START = {"pause": RESUME, "sleep": WAKE_UP}
# The version of a server that reports none.
UNKNOWN = ""
# Unloaded adapters are remembered, so that a late load is refused, but only so many are passed on.
MOST_UNLOADED = 256

Number = Annotated[int, Interval(ge=0, lt=2**53)]


class Mark(NamedTuple):
    """A slot's state. The number is 0 before any update, and the version None if there is no such adapter."""

    number: Number
    version: str | None

    def reaches(self, wanted: "Mark") -> bool:
        """A folder may differ between machines or change, so an equal number is not enough."""
        if UNKNOWN in (self.version, wanted.version):
            return self.number >= wanted.number
        return self.number > wanted.number or self.version == wanted.version


Marks = dict[str, Mark]  # by slot


class UpdateReport(TypedDict):
    """What a replica says of one model."""

    enabled: bool  # it takes weights or adapters
    streams: bool
    held: Marks
    heard: Marks


NUMBER: TypeAdapter[int] = TypeAdapter(Number)
MARKS_BY_MODEL = TypeAdapter(dict[str, Marks])
REPORT = TypeAdapter(UpdateReport)


class StaleUpdateError(TruestepError):
    """An update has come late, or twice."""


class MissedUpdateError(TruestepError):
    """A request needs an update that this replica lacks."""


def slot_of(path: str, adapter: str | None) -> str | None:
    """What a route replaces, if anything."""
    if path in (LOAD, UNLOAD):
        return f"{ADAPTER}{adapter}"
    return WEIGHTS if path in (FROM_DISK, FROM_STREAM) else SWITCHES.get(path)


def untouched(slot: str) -> Mark:
    return Mark(0, AT_START.get(slot))


def version_of(reported: str) -> str:
    """A `weights_id` holds a caller's label, which may not fit in a header."""
    return hashlib.sha256(reported.encode(errors="replace")).hexdigest()[:24]


def number_at(seconds: float) -> int:
    """Numbers follow the clock, so that senders who know nothing of each other still agree on an order."""
    return int(seconds * 1e6)


def as_header(marks: Mapping[str, Marks]) -> str:
    return json.dumps(marks)  # only ASCII, with no line break


def worth_passing_on(marks: Marks) -> Marks:
    unloaded = [slot for slot, mark in marks.items() if mark.version is None]
    unloaded.sort(key=lambda slot: marks[slot].number)
    forgotten = set(unloaded[:-MOST_UNLOADED])
    return {slot: mark for slot, mark in marks.items() if slot not in forgotten}


class Loaded(NamedTuple):
    """What an engine has in a slot."""

    version: str
    updated: float | None  # when it was loaded, if that was after start-up


Look = Callable[[], Mapping[str, Loaded]]
T = TypeVar("T")


class UpdateLedger:
    """One model of one replica: the updates that it holds, and the newest that it has heard of."""

    def __init__(self) -> None:
        self.held: Marks = {}
        self.heard: Marks = {}
        self._loaded: dict[str, Loaded] = {}
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def hear(self, news: Marks) -> None:
        """Replicas are the memory of a gateway that has no state folder."""
        for slot, mark in news.items():
            if mark.number >= self.heard.get(slot, untouched(slot)).number:
                self.heard[slot] = mark

    def observe(self, loaded: Mapping[str, Loaded]) -> None:
        """Note what the engine has. An update that came with no number gets one from its time."""
        for slot in loaded.keys() | self._loaded.keys():
            now, before = loaded.get(slot), self._loaded.get(slot)
            if now == before or self._is_changing(slot):
                continue
            number = self._held(slot).number
            if now and now.updated and not (before and before.updated == now.updated):
                number = max(self._newest(slot) + 1, number_at(now.updated))
            self._record(slot, number, now)

    def meets(self, needs: Marks) -> bool:
        """Whether a request that needs these updates may run here."""
        for slot, wanted in needs.items():
            held = self._held(slot)
            if not held.reaches(wanted) or (held.number < wanted.number and self._is_changing(slot)):
                return False
            if held.number < wanted.number and held.version is not None:
                # It has that content by other means. From now on, no earlier update may replace it.
                self.held[slot] = wanted
        return True

    async def apply(
        self, path: str, slot: str, number: int, work: Callable[[], Awaitable[T]], look: Look
    ) -> T:
        """Do `work` unless it is late or doubled. Never cancel this: a thread may go on with the work."""
        self.observe(look())
        async with self._turns[slot]:
            self._require_newer(slot, number)
            result = await work()
            if path in SWITCHES:
                self.held[slot] = Mark(number, path)
            else:
                self._record(slot, number, look().get(slot))
            return result

    def _require_newer(self, slot: str, number: int) -> None:
        held, heard = self._held(slot), self.heard.get(slot, untouched(slot))
        # An update that left the wrong content here may be sent again.
        repairs = number == heard.number and not held.reaches(heard)
        if number < self._newest(slot) or (number == held.number and not repairs):
            newest = self._newest(slot)
            raise StaleUpdateError(f"update {number} is late or doubled: this server knows of {newest}")

    def _record(self, slot: str, number: int, loaded: Loaded | None) -> None:
        self.held[slot] = Mark(number, loaded.version if loaded else None)
        self._loaded.pop(slot, None)
        if loaded:
            self._loaded[slot] = loaded

    def _held(self, slot: str) -> Mark:
        return self.held.get(slot) or untouched(slot)

    def _newest(self, slot: str) -> int:
        return max(self._held(slot).number, self.heard.get(slot, untouched(slot)).number)

    def _is_changing(self, slot: str) -> bool:
        return slot in self._turns and self._turns[slot].locked()
