"""The order of a fleet's updates, as their sender keeps it. This is the rule alone: it does no I/O."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from truestep.net.ledger import (
    ADAPTER,
    AT_START,
    FROM_DISK,
    UNLOAD,
    WEIGHTS,
    Mark,
    Marks,
    number_at,
    untouched,
    worth_passing_on,
)


@dataclass(frozen=True, kw_only=True)
class Update:
    """All that it takes to send an update, or to send it again."""

    model: str
    slot: str
    number: int
    path: str
    body: dict[str, Any] = field(default_factory=dict)
    query: list[tuple[str, str]] = field(default_factory=list)
    spool: str | None = None  # names the streamed weights that are sent in place of `body`
    base: "Update | None" = None  # a stream may hold only some tensors, and take the rest from this folder


@dataclass
class OrderState:
    """What a state folder keeps."""

    last_number: int = 0
    newest: dict[str, Marks] = field(default_factory=dict)  # by model
    updates: list[Update] = field(default_factory=list)  # by rising number


class UpdateOrder:
    """A slot's newest update only ever moves forward, and only replicas that have reached it may serve."""

    def __init__(self, state: OrderState | None = None) -> None:
        self.state = state or OrderState()
        self.changes = 0  # counts those of `state`
        self._superseded: deque[tuple[str, str, str | None]] = deque(maxlen=256)
        # A kill may have cut sending short, more than once.
        for last in {(update.model, update.slot): update for update in self.state.updates}.values():
            self.leave_open(last)

    def next_number(self, now: float) -> int:
        """Above all that we know of, even if the clock has gone back."""
        self.state.last_number = max(self.state.last_number + 1, number_at(now))
        return self.state.last_number

    def propose(self, update: Update) -> Update:
        """Call before sending it: a replica may take it without our hearing so, and others must follow."""
        if update.spool and self.newest(update.model, update.slot):
            last = next(self._remedies(update.model, update.slot), None)
            update = replace(update, base=last if last is None or last.path == FROM_DISK else last.base)
        self.state.updates.append(update)
        self.changes += 1
        return update

    def withdraw(self, update: Update) -> None:
        """Every replica has refused it."""
        self._keep(lambda other: other is not update)

    def leave_open(self, update: Update) -> None:
        """No replica is known to have taken it, but one may yet. Only the last such update is kept."""
        newest = self.newest(update.model, update.slot)
        wanted = (update.number, newest.number if newest else 0)
        self._keep(lambda other: not _same_slot(other, update.model, update.slot) or other.number in wanted)

    def commit(self, update: Update, version: str | None) -> None:
        """A replica has taken it. `version` is what most of them made of it."""
        newest = self.newest(update.model, update.slot)
        if not newest or update.number >= newest.number:
            self._advance(update.model, update.slot, Mark(update.number, version))

    def learn(self, model: str, slot: str, mark: Mark) -> None:
        """A replica holds this, or has heard of it: from another gateway, or from us before a restart."""
        newest = self.newest(model, slot)
        if mark.number > (newest.number if newest else 0):
            self._advance(model, slot, mark)

    def learn_unnumbered(self, model: str, slot: str, version: str, updated: float) -> None:
        """From a replica of the first release, which says only when it applied an update, however late."""
        newest, number = self.newest(model, slot) or Mark(0, None), number_at(updated)
        if version == newest.version or (model, slot, version) in self._superseded:
            return
        sent = [update.number for update in self.state.updates if _same_slot(update, model, slot)]
        if sent and sent[-1] > newest.number:  # it is probably the one that we have just sent
            number = min(number, sent[-1])
        self.learn(model, slot, Mark(number, version))

    def newest(self, model: str, slot: str) -> Mark | None:
        return self.state.newest.get(model, {}).get(slot)

    def marks(self, model: str) -> Marks:
        return worth_passing_on(self.state.newest.get(model, {}))

    def needs(self, model: str, adapter: str | None = None) -> Marks:
        """What a replica must have reached to serve a new request."""
        slots = [WEIGHTS, *AT_START] if adapter is None else [WEIGHTS, *AT_START, ADAPTER + adapter]
        newest = self.state.newest.get(model, {})
        return {slot: newest[slot] for slot in slots if slot in newest}

    def missed(self, model: str, held: Callable[[str], Mark]) -> list[str]:
        """The slots in which a replica is behind."""
        newest = self.state.newest.get(model, {})
        return [slot for slot, mark in newest.items() if not held(slot).reaches(mark)]

    def to_catch_up(self, model: str, held: Callable[[str], Mark]) -> list[Update]:
        """What to send a replica, oldest first. Nothing can be sent for weights that we never had."""
        updates = (next(self._remedies(model, slot), None) for slot in self.missed(model, held))
        return sorted(filter(None, updates), key=lambda update: update.number)

    def can_replay(self, model: str, slot: str) -> bool:
        return any(self._remedies(model, slot))

    def is_paused_by_sleep(self, model: str) -> bool:
        """Level 0 only pauses, so resuming ends it as well as waking does."""
        kept = (update for update in self.state.updates if _same_slot(update, model, "sleep"))
        return any(("level", "0") in update.query for update in kept)

    def _remedies(self, model: str, slot: str) -> Iterator[Update]:
        number, version = self.state.newest[model][slot]
        kept = [update for update in self.state.updates if _same_slot(update, model, slot)]
        yield from (update for update in kept if update.number == number)
        if version is None:
            body = {"lora_name": slot.removeprefix(ADAPTER)}
            yield Update(model=model, slot=slot, number=number, path=UNLOAD, body=body)
        elif slot in AT_START:
            yield Update(model=model, slot=slot, number=number, path=version)
        yield from kept  # one that was left open is newer still

    def _advance(self, model: str, slot: str, mark: Mark) -> None:
        if before := self.newest(model, slot):
            self._superseded.append((model, slot, before.version))
        self.state.newest.setdefault(model, {})[slot] = mark
        self.state.last_number = max(self.state.last_number, mark.number)
        # Unloading, resuming and waking are made up again from the mark, and so in full.
        oldest = mark.number + 1 if mark.version == untouched(slot).version else mark.number
        self._keep(lambda update: not _same_slot(update, model, slot) or update.number >= oldest)

    def _keep(self, wanted: Callable[[Update], bool]) -> None:
        self.state.updates = list(filter(wanted, self.state.updates))
        self.changes += 1


def _same_slot(update: Update, model: str, slot: str) -> bool:
    return update.model == model and update.slot == slot
