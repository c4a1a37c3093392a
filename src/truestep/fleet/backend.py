"""One server, as the fleet sees it."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from itertools import count
from typing import Literal

from truestep.fleet.cards import Card
from truestep.fleet.load import Load
from truestep.fleet.pace import Pace
from truestep.fleet.plan import authorization

log = logging.getLogger(__name__)

# One that is slow or failing answers its probes, so it is still better than none.
State = Literal["starting", "live", "slow", "failing", "down"]

FIRST_PAUSE = 0.5
# A probe costs nothing, but trying a slow or failing backend again costs somebody's request.
LONGEST_PAUSE = {"down": 4.0, "slow": 30.0, "failing": 30.0}
# After this long without trouble, the pauses start from the shortest again.
FORGIVEN_SECONDS = 60.0

_LIVES = count()


class Backend:
    def __init__(self, url: str, key: str | None) -> None:
        self.url = url
        self.headers = authorization(key)
        self.cards: dict[str, Card] = {}
        self.state: State = "starting"
        self.problem: str | None = "it has not answered yet"
        self.pace = Pace()
        self.life = next(_LIVES)  # another after a restart, which loses the cache and the updates
        self.load = Load()
        self.interrupts: set[Callable[[str], None]] = set()  # one for each request in flight
        self.outcomes: Counter[str] = Counter()
        self.heard_at = self.chosen_at = self.retry_at = -math.inf
        self._pause = 0.0

    @property
    def usable(self) -> bool:
        return self.state not in ("starting", "down")

    def set_aside(self, state: Literal["slow", "failing", "down"], problem: str) -> None:
        if state != "down" and self.state != "live":
            return  # requests that fail together count once
        if state != self.state:
            log.warning("%s is set aside: %s", self.url, problem)
        now = time.monotonic()
        if state == self.state and now < self.retry_at:
            self.problem = problem
            return
        if now - self.retry_at > FORGIVEN_SECONDS:
            self._pause = 0
        self._pause = min(max(2 * self._pause, FIRST_PAUSE), LONGEST_PAUSE[state])
        self.state, self.problem, self.retry_at = state, problem, now + self._pause

    def answered(self) -> None:
        """It has passed a probe. A slow or failing backend must also have sat out its pause."""
        if self.state == "live" or (self.usable and time.monotonic() < self.retry_at):
            return
        log.info("%s is in use, for %s", self.url, ", ".join(map(repr, self.cards)) or "no model")
        self.state, self.problem = "live", None
        self.pace.doubt()

    def restarted(self) -> None:
        self.life = next(_LIVES)

    def interrupt(self, cause: str) -> None:
        for interrupt in list(self.interrupts):
            interrupt(cause)
