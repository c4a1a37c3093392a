"""Reads the candidate ids of a scoring call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.errors import InvalidRequestError

# The same ids at every position, or for each response one list for each of its tokens.
Candidates = Sequence[int] | Sequence[Sequence[Sequence[int]]]


def candidate_tables(candidates: Candidates | None, lengths: list[int]) -> list[NDArray[Any] | None]:
    """For each response, a `[tokens, candidates]` table."""
    if candidates is None:
        return [None] * len(lengths)
    if not isinstance(candidates, Sequence | np.ndarray):
        raise InvalidRequestError("candidates must be a list", "candidates")
    if len(candidates) and not hasattr(candidates[0], "__len__"):
        ids = _ids(candidates)
        return [np.broadcast_to(ids, (length, len(ids))) for length in lengths]
    if len(candidates) != len(lengths):
        raise InvalidRequestError(
            f"candidates has {len(candidates)} entries, for {len(lengths)} responses", "candidates"
        )
    return [_ids(table) for table in candidates]


def _ids(nested: object) -> NDArray[Any]:
    try:
        ids = np.asarray(nested)
    except ValueError:
        raise InvalidRequestError(
            "candidates needs equally many ids at each position", "candidates"
        ) from None
    if ids.dtype.kind not in "iu":
        raise InvalidRequestError("candidates must hold one or more token ids at each position", "candidates")
    return ids
