"""Going on with a stream that another replica began."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import Field
from starlette.exceptions import HTTPException

from truestep.errors import InvalidRequestError
from truestep.request import Request
from truestep.server.bodies import FAIL_FAST, Body, Ids


class Delivered(Body):
    """What the client has of one choice: the sum of its chunks' `progress`."""

    index: int
    output_ids: Ids = Field(default_factory=list)
    characters: int = Field(default=0, ge=0)
    cached_tokens: int = Field(default=0, ge=0)
    finished: bool = False


class Resume(Body):
    seed: int | None = Field(default=None, ge=0, lt=2**63)  # for a request that has none of its own
    fingerprint: str | None = None
    choices: Annotated[list[Delivered], FAIL_FAST] = Field(default_factory=list)

    def require(self, ours: str | None) -> None:
        """Another build or other weights would go on with other tokens."""
        if (self.choices or self.fingerprint) and (ours is None or ours != self.fingerprint):
            here = "this back end has none" if ours is None else f"this server's is {ours}"
            raise HTTPException(409, f"a stream resumes only under its own system_fingerprint, and {here}")

    def seeded(self, requests: Sequence[Request]) -> Sequence[Request]:
        """Each prompt gets a seed of its own, or equal prompts would get equal replies."""
        if self.seed is None or requests[0].sampling.seed is not None:
            return requests
        return [
            replace(request, sampling=replace(request.sampling, seed=seed))
            for seed, request in enumerate(requests, self.seed)
        ]

    def remainder(self, requests: Sequence[Request]) -> Sequence[Request]:
        """The requests, with only their unfinished choices."""
        if not self.choices:
            return requests
        sampling = requests[0].sampling
        if sampling.seed is None and sampling.temperature:
            raise InvalidRequestError("resume needs the seed that the stream began with", "seed")
        known = {choice.index: choice for choice in self.choices}
        count, n = len(self.choices), sampling.n
        if sorted(known) != list(range(count)) or count > len(requests) * n:
            message = "resume.choices must list each choice that has opened once, from index 0 on"
            raise InvalidRequestError(message, "resume.choices")

        def unfinished(first: int) -> dict[int, list[int]]:
            own = (known.get(index) or Delivered(index=index) for index in range(first, first + n))
            return {choice.index - first: choice.output_ids for choice in own if not choice.finished}

        return [replace(request, resumed=unfinished(at * n)) for at, request in enumerate(requests)]
