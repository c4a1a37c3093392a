"""One server of the fleet: what it serves, how much work it holds, and how fast it is."""

import asyncio
import math
import re
import time
from collections import Counter, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import median, median_low
from typing import NamedTuple, Self

from aiohttp import ClientSession
from pydantic import ValidationError

from truestep.net.ledger import (
    ADAPTER,
    AT_START,
    NEWS_HEADER,
    REPORT,
    UNKNOWN,
    WEIGHTS,
    Mark,
    Marks,
    UpdateReport,
    as_header,
    untouched,
    version_of,
)
from truestep.net.peers import Peer
from truestep.net.replies import Json, PeerError

# A replica is slow at this many times its own usual latency. The swings of a busy one stay well below it.
SLOWDOWN = 4.0
# A request that is quicker than this shows only the network's jitter.
NOTICEABLE_SECONDS = 0.1
# A replica that looked slow gets no requests, so after this long it is measured again on purpose.
MEMORY_SECONDS = 30.0
# Prompt tokens are computed together, so this many take about as long as generating one.
PROMPT_TOKENS_PER_STEP = 8
# Attention makes a long prompt's tokens slower. Below this many, that hardly shows.
SHORT_PROMPT_TOKENS = 512

_COUNT = re.compile(rb"\s*(\d{1,12})")


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """An entry of `/v1/models`. Other servers than truestep fill in no more than the name and the parent."""

    name: str
    parent: str | None  # an adapter's model
    native: bool  # it comes from truestep
    task: str | None  # other servers, and the first release, do not say
    version: str | None  # of the weights, or of the adapter
    updated: float  # when it was loaded, if that was after start-up; else 0
    fingerprint: str | None  # equal ones give the same bits
    updates: UpdateReport | None  # of its model. Other servers, and the first release, keep no order
    entry: Json

    @classmethod
    def read(cls, entry: Json) -> Self:
        native = entry.get("owned_by") == "truestep"
        ours, parent = entry if native else {}, _text(entry, "parent")
        updated, updates = ours.get("updated"), None
        if "updates" in ours:
            with suppress(ValidationError):
                updates = REPORT.validate_python(ours["updates"])
        return cls(
            name=entry["id"],
            parent=parent,
            native=native,
            task=_text(ours, "task"),
            version=_text(ours, "adapter_version" if parent else "weights_id"),
            updated=updated if isinstance(updated, int | float) else 0,
            fingerprint=_text(ours, "system_fingerprint"),
            updates=updates,
            entry=entry,
        )

    @property
    def model(self) -> str:
        """The model whose weights serve it."""
        return self.parent or self._own_name

    @property
    def adapter(self) -> str | None:
        return self._own_name if self.parent else None

    @property
    def slot(self) -> str:
        return ADAPTER + self._own_name if self.parent else WEIGHTS

    @property
    def _own_name(self) -> str:
        match self.entry.get("alias_of"):
            case [str(name), *_]:
                return name
        return self.name

    @property
    def is_direct(self) -> bool:
        """From a truestep server, with no other gateway between."""
        return self.native and "replicas" not in self.entry

    @property
    def is_loaded(self) -> bool:
        return self.entry.get("loaded") is not False

    @property
    def is_model(self) -> bool:
        """Not an adapter, nor an alias."""
        return self.parent is None and "alias_of" not in self.entry


class Replica(Peer):
    def __init__(self, http: ClientSession, url: str, key: str | None, probe_timeout: float) -> None:
        super().__init__(http, url, key, probe_timeout)
        self.models: dict[str, ModelInfo] = {}
        self.latency = Latency()
        self.load = Load()
        self.outcomes: Counter[str] = Counter()
        self.chosen_at = -math.inf
        self.news: dict[str, Marks] = {}  # for its next probe
        self.update_problem: str | None = None  # why it could not be brought up to date
        # For a server that keeps no order itself: one update at a time, and what it took, by model and slot.
        self.updating: defaultdict[tuple[str, str], asyncio.Lock] = defaultdict(asyncio.Lock)
        self.taken: dict[tuple[str, str], Mark] = {}

    def __str__(self) -> str:
        return f"{self.url} ({', '.join(map(repr, self.models)) or 'no model'})"

    def restarted(self) -> None:
        super().restarted()
        self.taken.clear()

    def report(self, model: str) -> UpdateReport | None:
        return self.models[model].updates if model in self.models else None

    def held(self, model: str, slot: str) -> Mark:
        """What it has, as far as we know."""
        if report := self.report(model):
            return report["held"].get(slot) or untouched(slot)
        taken = self.taken.get((model, slot)) or untouched(slot)
        if slot in AT_START:
            return taken
        if (info := self.models.get(model if slot == WEIGHTS else slot.removeprefix(ADAPTER))) is None:
            return Mark(0, None)
        if info.version is None:
            return Mark(0 if taken.version is None else taken.number, UNKNOWN)
        return Mark(taken.number, version_of(info.version))

    def is_timed_by(self, info: ModelInfo) -> bool:
        """Its latency is that of one model, once loaded: a larger one's would only make it look slow."""
        models = [own for own in self.models.values() if own.is_model]
        timed = next((own for own in models if own.task == "generate"), models[0] if models else info)
        return not info.is_direct or (info.is_loaded and info.model == timed.model)

    async def check(self) -> None:
        # Unlike truestep, other servers may list their models long after they have died.
        ours = self.state == "live" and any(info.is_direct for info in self.models.values())
        if not ours and (health := await self.get("/health")).status >= 500:
            raise PeerError(str(health) if b'"error"' in health.body else "it reports that it cannot serve")
        reply = await self.get("/v1/models", {NEWS_HEADER: as_header(self.news)} if self.news else {})
        if reply.status in (401, 403):
            raise PeerError("it refuses our API key" if self.headers else "it wants an API key")
        if reply.status != 200:
            raise PeerError(f"asked for /v1/models, {reply}")
        listing = reply.json()
        entries = listing.get("data") if isinstance(listing, dict) else listing
        if not isinstance(entries, list) or not all(isinstance(e, dict) and _text(e, "id") for e in entries):
            raise PeerError("its /v1/models is not in OpenAI's format")
        self.models = {entry["id"]: ModelInfo.read(entry) for entry in entries}
        if self.state != "live":
            self.latency.doubt()


@dataclass
class _Measures:
    latest: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    usual: deque[float] = field(default_factory=lambda: deque(maxlen=32))


class Latency:
    """A replica's seconds for a token: lately, and usually."""

    def __init__(self) -> None:
        self.recent: float | None = None
        self._latest: deque[float] = deque(maxlen=3)
        # A measure is judged only against those that had prompts of about the same length beside them.
        self._by_length: defaultdict[int, _Measures] = defaultdict(_Measures)
        self._alike = self._by_length[0]  # of the last measure
        self._measured_at = -math.inf

    @property
    def uncertain(self) -> bool:
        """It takes two measures to trust one: the first may be of a server that is warming up."""
        return len(self._latest) < 2 or time.monotonic() - self._measured_at > MEMORY_SECONDS

    def measure(self, seconds: float, work: float, prompt_tokens: int = 0) -> float | None:
        """Returns how many times slower than usual the replica now is, if that is over `SLOWDOWN`."""
        if self.uncertain:
            self.doubt()
        self._latest.append(seconds / work)
        self._measured_at = time.monotonic()
        self.recent = median_low(self._latest)
        self._alike = alike = self._by_length[(prompt_tokens // SHORT_PROMPT_TOKENS).bit_length()]
        alike.latest.append(seconds / work)
        if len(alike.usual) < 3 or seconds < NOTICEABLE_SECONDS:
            return None
        slowdown = median_low(alike.latest) / median(alike.usual)
        return slowdown if slowdown > SLOWDOWN else None

    def accept(self) -> None:
        """Make the last measure part of what is usual."""
        self._alike.usual.append(self._latest[-1])

    def doubt(self) -> None:
        """Keep only the last measure, so that the next one decides."""
        for latest in (self._latest, *(measures.latest for measures in self._by_length.values())):
            while len(latest) > 1:
                latest.popleft()


class LoadSnapshot(NamedTuple):
    time: float
    choice_seconds: float  # the choices in flight, summed over time
    prompt_tokens_done: int


class Load:
    """The work that a replica has been given, so that being busy is not taken for being slow."""

    def __init__(self) -> None:
        self.choices = 0  # in flight
        # Running totals of the prompt tokens that it had to compute, as far as we can tell.
        self.prompt_tokens_sent = self.prompt_tokens_done = 0
        self._choice_seconds = self._summed_at = 0.0

    def add(self, choices: int) -> None:
        self.snapshot()
        self.choices += choices

    def snapshot(self) -> LoadSnapshot:
        now = time.monotonic()
        self._choice_seconds += self.choices * (now - self._summed_at)
        self._summed_at = now
        return LoadSnapshot(now, self._choice_seconds, self.prompt_tokens_done)

    def prompt_tokens_since(self, start: LoadSnapshot) -> int:
        return self.prompt_tokens_sent - start.prompt_tokens_done

    def since(self, start: LoadSnapshot, steps: float) -> tuple[float, float]:
        """The seconds in which a request gained `steps` tokens, and the replica's whole work in them.

        The unit of work is one token of a request that runs alone.
        """
        now = self.snapshot()
        seconds = max(now.time - start.time, 1e-6)
        batch = max((now.choice_seconds - start.choice_seconds) / seconds, 1)
        prompts = self.prompt_tokens_since(start) / PROMPT_TOKENS_PER_STEP
        # In a batch of 16, a token takes about 4 times as long on a CPU.
        return seconds, max(steps, 1) * math.sqrt(batch) + prompts


def steps_in(reply: bytes, choices: int, expected_prompt: int) -> float:
    """The work behind a whole reply, beyond the prompt. It may be huge, so it is searched, not parsed."""

    def count(key: bytes) -> int:
        at = reply.rfind(key)
        found = _COUNT.match(reply, at + len(key)) if at >= 0 else None
        return int(found[1]) if found else 0

    unexpected = max(count(b'"prompt_tokens":') - count(b'"cached_tokens":') - expected_prompt, 0)
    scored = count(b'"response_tokens":')
    return count(b'"completion_tokens":') / choices + (unexpected + scored) / PROMPT_TOKENS_PER_STEP


def _text(entry: Json, name: str) -> str | None:
    value = entry.get(name)
    return value if isinstance(value, str) and value else None
