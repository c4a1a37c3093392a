"""Which backends serve a name, and which of them have its latest update."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from truestep.errors import InvalidRequestError
from truestep.fleet.backend import Backend
from truestep.fleet.cards import Card

# The alias for requests that name no model.
DEFAULT = "default"


class Offer(NamedTuple):
    backend: Backend
    card: Card


@dataclass(frozen=True)
class Release:
    """The latest update of a model or an adapter."""

    updated: float
    version: str | None
    lives: Collection[int] = ()  # backends that took it but report no versions

    def is_in(self, offer: Offer) -> bool:
        return offer.backend.life in self.lives or (bool(self.version) and offer.card.version == self.version)


class Catalog:
    """Replicas report when they were updated, so every gateway and client can tell who has missed out."""

    def __init__(self, backends: Collection[Backend], aliases: Mapping[str, Sequence[str]]) -> None:
        self.aliases = aliases
        self._backends = backends  # a live view
        self._releases: dict[str, Release] = {}  # ours, which outlast the replicas that took them
        self._seen: set[str] = set()

    def models(self) -> list[str]:
        """The names of the served models, without adapters."""
        return list(dict.fromkeys(c.name for b in self._backends for c in b.cards.values() if c.is_model))

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.models(), *(name for b in self._backends for name in b.cards)]))

    def resolve(self, model: str | None) -> Sequence[str]:
        """The backends' own names for what a request asks for."""
        if model is not None:
            return self.aliases.get(model, [model])
        if DEFAULT in self.aliases:
            return self.aliases[DEFAULT]
        if len(models := self.models()) > 1:
            raise InvalidRequestError(f"give a model: there are several, {models!r:.500}", "model")
        return models

    def offers(self, names: Iterable[str]) -> list[Offer]:
        return [Offer(b, b.cards[name]) for name in names for b in self._backends if name in b.cards]

    def current(self, names: Iterable[str]) -> list[Offer]:
        """The offers that have missed no update: an adapter's own, or its model's."""
        offers = [offer for name in names for offer in self._updated(name)]
        parents = {offer.card.parent for offer in offers if offer.card.parent}
        behind = {
            (parent, backend)
            for parent in parents
            for backend in {o.backend for o in self.offers([parent])}
            - {o.backend for o in self._updated(parent)}
        }
        return [offer for offer in offers if (offer.card.parent, offer.backend) not in behind]

    def expects(self, names: Sequence[str]) -> bool:
        """Whether these may be served some day, rather than being a mistake."""
        if not self._backends or any(not backend.cards and not backend.usable for backend in self._backends):
            return True
        return any(map(self._exists, names))

    def release(self, name: str, version: str | None, lives: Collection[int]) -> None:
        """Record an update. With no version and no lives, it is an adapter's unloading."""
        latest = self._latest(name, self.offers([name]))
        self._releases[name] = Release(latest.updated if latest else 0, version, lives)
        if not (version or lives or self.offers([name])):
            del self._releases[name]  # nobody has missed it

    def remember(self, backend: Backend) -> None:
        """If one of its models goes, it may come back: asking for it is no mistake."""
        self._seen.update(card.name for card in backend.cards.values() if card.is_model)

    def _exists(self, name: str) -> bool:
        offers = self.offers([name])
        if latest := self._latest(name, offers):
            return bool(latest.version or latest.lives)
        return bool(offers) or name in self._seen

    def _updated(self, name: str) -> list[Offer]:
        offers = self.offers([name])
        latest = self._latest(name, offers)
        return list(filter(latest.is_in, offers)) if latest else offers

    def _latest(self, name: str, offers: Sequence[Offer]) -> Release | None:
        ours = self._releases.get(name)
        newest = max((offer.card for offer in offers), key=lambda card: card.updated, default=None)
        if newest and newest.updated > (ours.updated if ours else 0):
            return Release(newest.updated, newest.version)
        return ours
