"""Sequences that arrive together compute the tokens that they share once: one leads, and the others wait."""

from truestep.scheduling.block_pool import shared_length
from truestep.scheduling.prefix_cache import PrefixCache
from truestep.scheduling.sequence import Sequence
from truestep.scheduling.states import States

WORTH_WAITING = 4  # tokens


def follows(seq: Sequence, running: list[Sequence], cache: PrefixCache, states: States) -> bool:
    """Whether a running sequence is about to put this one's next tokens in the cache."""
    # The answer is kept, since finding it at every step of a long prompt would take quadratic time.
    if not (seq.leader and seq.leader.blocks and seq.leader.published < seq.led_to):
        seq.leader, seq.led_to = _find_leader(seq, running, cache, states) if cache.enabled else (None, 0)
    return seq.leader is not None


def _find_leader(
    seq: Sequence, running: list[Sequence], cache: PrefixCache, states: States
) -> tuple[Sequence | None, int]:
    reaches = {other: reach for other in running if (reach := _reach(other, seq)) > other.published}
    computed = states.rewind(cache.match(seq)) if reaches else 0
    for other, reach in reaches.items():
        if reach >= computed + WORTH_WAITING and (position := states.promise(other, computed, reach)):
            return other, position
    return None, 0


def _reach(leader: Sequence, seq: Sequence) -> int:
    """The row that `seq` could start from, once the leader is done."""
    upcoming = (leader.published, leader.published + 1)
    if (
        leader.priority > seq.priority
        or leader.namespace != seq.namespace
        or leader.keys(*upcoming) != seq.keys(*upcoming)
    ):
        return 0
    shared = shared_length(leader.keys(0, leader.goal), seq.keys(0, seq.goal))
    scored = max(seq.scored, min(shared, len(leader.prompt_ids))) if _scores_for(leader, seq) else seq.scored
    return min(shared, seq.first_needed_row(scored))


def _scores_for(leader: Sequence, seq: Sequence) -> bool:
    given, wanted = leader.scoring, seq.scoring
    return bool(
        given
        and wanted
        and wanted.candidates is None
        and given.start <= wanted.start
        and given.top_k >= wanted.top_k
        and given.temperature == wanted.temperature
    )
