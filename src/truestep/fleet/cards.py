"""What a backend says that it serves."""

from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Card:
    """An entry of `/v1/models`. Other servers than truestep fill in no more than the name and the parent."""

    name: str
    parent: str | None  # an adapter's model
    native: bool
    version: str | None  # of the weights, or of the adapter
    updated: float  # when it was loaded, if that was after start-up; else 0
    fingerprint: str | None  # equal ones give the same bits
    entry: Json

    @property
    def from_replica(self) -> bool:
        """From truestep itself, with no gateway between."""
        return self.native and "replicas" not in self.entry

    @property
    def is_model(self) -> bool:
        """Not an adapter, nor another gateway's alias."""
        return self.parent is None and "alias_of" not in self.entry


def read_cards(body: bytes) -> dict[str, Card]:
    """Raises ValueError for anything but a list of models."""
    listing = from_json(body)
    entries = listing.get("data") if isinstance(listing, dict) else listing
    if not isinstance(entries, list) or not all(isinstance(e, dict) and _text(e, "id") for e in entries):
        raise ValueError("not a list of models")
    return {entry["id"]: _card(entry) for entry in entries}


def _card(entry: Json) -> Card:
    native = entry.get("owned_by") == "truestep"
    ours, parent = entry if native else {}, _text(entry, "parent")
    updated = ours.get("updated")
    return Card(
        name=entry["id"],
        parent=parent,
        native=native,
        version=_text(ours, "adapter_version" if parent else "weights_id"),
        updated=updated if isinstance(updated, int | float) else 0,
        fingerprint=_text(ours, "system_fingerprint"),
        entry=entry,
    )


def _text(entry: Json, name: str) -> str | None:
    value = entry.get(name)
    return value if isinstance(value, str) and value else None
