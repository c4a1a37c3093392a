"""Choosing a backend: the one that holds the prompt, unless waiting there costs more than that saves."""

import time
from collections import Counter, OrderedDict
from collections.abc import Sequence
from statistics import median

from truestep.fleet.backend import Backend
from truestep.fleet.catalog import Offer
from truestep.fleet.job import Job

REMEMBERED_MARKS = 200_000
# Measures are rough, so a holder is left only for a backend that is clearly better.
TOLERANCE = 1.5
# A generated token costs about this many prompt tokens, in a batch.
REPLY_TOKEN_COST = 2
# Computing a prefix twice also delays the other backend's requests, and takes its cache.
RECOMPUTATION_COST = 2
# However much a prefix saves, a hot one has to spread in the end.
LONGEST_LEAD = 32


class Router:
    def __init__(self) -> None:
        # For each mark, the lives of the backends that were sent it. Least recently used first.
        self._holders: OrderedDict[int, tuple[int, ...]] = OrderedDict()

    def choose(self, job: Job, offers: Sequence[Offer]) -> tuple[Offer, int]:
        """Also returns about how many prompt tokens that backend will have to compute."""
        offers = [offer for offer in offers if offer.backend.state == "live"] or offers
        paces = _paces([offer.backend for offer in offers])
        saved = self._saved_tokens(job)

        def wait(offer: Offer) -> tuple[float, float]:
            backend = offer.backend
            return (backend.load.choices + 1) * paces[backend], backend.chosen_at

        def uncached(offer: Offer) -> int:
            return max(job.prompt_tokens - saved[offer.backend.life], 0)

        quickest = min(offers, key=wait)
        anyway = saved[quickest.backend.life]

        def worth_waiting_for(holder: Offer) -> bool:
            """It may be ahead by as many requests like this one as its cache pays for."""
            gain = RECOMPUTATION_COST * (saved[holder.backend.life] - anyway)
            lead = min(gain / (uncached(holder) + REPLY_TOKEN_COST * job.reply_tokens + 1), LONGEST_LEAD)
            return wait(holder)[0] <= TOLERANCE * wait(quickest)[0] + lead * paces[quickest.backend]

        holders = [o for o in offers if saved.get(o.backend.life, 0) > anyway and worth_waiting_for(o)]
        chosen = min(holders, key=lambda offer: (-saved[offer.backend.life], wait(offer)), default=quickest)
        chosen.backend.chosen_at = time.monotonic()
        self._remember(job, chosen.backend, len(offers))
        return chosen, uncached(chosen)

    def forget(self) -> None:
        self._holders.clear()

    def _saved_tokens(self, job: Job) -> Counter[int]:
        # Neighbouring marks mostly have the same holders, so those are visited once.
        shared: Counter[tuple[int, ...]] = Counter()
        for mark in job.marks:
            shared[self._holders.get(mark.key, ())] += mark.tokens
        saved: Counter[int] = Counter()
        for lives, tokens in shared.items():
            for life in lives:
                saved[life] += tokens
        return saved

    def _remember(self, job: Job, backend: Backend, candidates: int) -> None:
        """Before the request is sent, so that others with its prefix follow it at once."""
        for mark in reversed(job.marks):  # the ends of prompts are forgotten first
            lives = self._holders.pop(mark.key, ())
            # The cut drops lives that have ended, sooner or later.
            self._holders[mark.key] = (
                lives if backend.life in lives else (*lives[-2 * candidates :], backend.life)
            )
        while len(self._holders) > REMEMBERED_MARKS:
            self._holders.popitem(last=False)


def _paces(backends: Sequence[Backend]) -> dict[Backend, float]:
    """Seconds per token. An idle backend that we know little of looks best, so that it gets measured."""
    known = [backend.pace.recent for backend in backends if backend.pace.recent]
    if not known:
        return dict.fromkeys(backends, 1.0)
    usual, inviting = median(known), min(known) / 2
    return {
        b: inviting if b.pace.uncertain and not b.load.choices else b.pace.recent or usual for b in backends
    }
