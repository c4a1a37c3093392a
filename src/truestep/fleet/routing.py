"""Choosing a replica: the one that holds the prompt, unless waiting there costs more than that saves."""

import time
from collections import Counter, OrderedDict
from collections.abc import Sequence
from statistics import median

from truestep.fleet.registry import Candidate
from truestep.fleet.replica import Replica
from truestep.fleet.requests import RoutedRequest

REMEMBERED_HASHES = 200_000
# Measures are rough, so the holder of a prefix is left only for a replica that is clearly better.
TOLERANCE = 1.5
# A generated token costs about this many prompt tokens, in a batch.
REPLY_TOKEN_COST = 2
# Computing a prefix twice also delays the other replica's requests, and takes its cache.
RECOMPUTATION_COST = 2
# The most requests by which a holder's queue may be longer, so that a hot prefix spreads in the end.
LONGEST_LEAD = 32
# Waiting for a replica to load the model counts as this many requests in its queue.
LOADING_COST = 8


class Router:
    def __init__(self) -> None:
        # For each prefix hash, the incarnations of the replicas that were sent it. Least recently used first.
        self._holders: OrderedDict[int, tuple[int, ...]] = OrderedDict()

    def choose(self, request: RoutedRequest, candidates: Sequence[Candidate]) -> tuple[Candidate, int]:
        """Also returns about how many prompt tokens that replica will have to compute."""
        live = [candidate for candidate in candidates if candidate.replica.state == "live"] or candidates
        by_replica = {candidate.replica: candidate for candidate in reversed(live)}
        replicas = [candidate.replica for candidate in live]
        latencies, cached = _latencies(replicas), self._cached_tokens(request)

        def wait(replica: Replica) -> tuple[float, float]:
            ahead = replica.load.choices + (0 if by_replica[replica].info.is_loaded else LOADING_COST)
            return (ahead + 1) * latencies[replica], replica.chosen_at

        def uncached(replica: Replica) -> int:
            return max(request.prompt_tokens - cached[replica.incarnation], 0)

        quickest = min(replicas, key=wait)
        anyway = cached[quickest.incarnation]

        def worth_waiting_for(holder: Replica) -> bool:
            """A holder's queue may be longer by as many requests like this one as its cache pays for."""
            gain = RECOMPUTATION_COST * (cached[holder.incarnation] - anyway)
            lead = min(gain / (uncached(holder) + REPLY_TOKEN_COST * request.reply_tokens + 1), LONGEST_LEAD)
            return wait(holder)[0] <= TOLERANCE * wait(quickest)[0] + lead * latencies[quickest]

        holders = [r for r in replicas if cached.get(r.incarnation, 0) > anyway and worth_waiting_for(r)]
        chosen = min(
            holders, key=lambda holder: (-cached[holder.incarnation], wait(holder)), default=quickest
        )
        chosen.chosen_at = time.monotonic()
        self._remember(request, chosen.incarnation, 2 * len(replicas))
        return by_replica[chosen], uncached(chosen)

    def forget(self) -> None:
        self._holders.clear()

    def _cached_tokens(self, request: RoutedRequest) -> Counter[int]:
        """How much of the prompt each incarnation has been sent before."""
        # Neighbouring hashes mostly have the same holders, so each set of holders is visited once.
        shared: Counter[tuple[int, ...]] = Counter()
        for prefix in request.hashes:
            shared[self._holders.get(prefix.key, ())] += prefix.tokens
        cached: Counter[int] = Counter()
        for holders, tokens in shared.items():
            for holder in holders:
                cached[holder] += tokens
        return cached

    def _remember(self, request: RoutedRequest, incarnation: int, most_holders: int) -> None:
        """Done before the request is sent, so that others with its prefix follow it at once."""
        for prefix in reversed(request.hashes):  # the ends of prompts are forgotten first
            holders = self._holders.pop(prefix.key, ())
            if incarnation not in holders:
                # Keep only the newest entries, so that replicas which have restarted are forgotten.
                holders = (*holders[-most_holders:], incarnation)
            self._holders[prefix.key] = holders
        while len(self._holders) > REMEMBERED_HASHES:
            self._holders.popitem(last=False)


def _latencies(replicas: Sequence[Replica]) -> dict[Replica, float]:
    """Seconds for a token. An idle replica that we know little of looks best, so that it gets measured."""
    known = [replica.latency.recent for replica in replicas if replica.latency.recent]
    if not known:
        return dict.fromkeys(replicas, 1.0)
    usual, inviting = median(known), min(known) / 2
    return {
        r: inviting if r.latency.uncertain and not r.load.choices else r.latency.recent or usual
        for r in replicas
    }
