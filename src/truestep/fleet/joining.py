"""A replica's or an encoder worker's side of joining gateways: heartbeats, and what their replies tell."""

import asyncio
import logging
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress

from aiohttp import ClientSession
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from truestep.errors import TruestepError, excerpt
from truestep.fleet.registry import Role
from truestep.net.addresses import authorization
from truestep.net.http import fetch, open_session
from truestep.net.replies import PeerError

log = logging.getLogger(__name__)

JOIN_PATH = "/fleet/join"
LEAVE_PATH = "/fleet/leave"
LONGEST_INTERVAL = 2.0
TIMEOUT = 3.0


class Heartbeat(BaseModel):
    """The first heartbeat joins, so a gateway that has restarted needs nothing else."""

    model_config = ConfigDict(strict=True)

    url: str = Field(max_length=500)
    role: Role
    instance: str = Field(max_length=100)
    model: str = Field(max_length=5000)


class Welcome(BaseModel):
    interval: float = Field(gt=0, le=LONGEST_INTERVAL)
    encoders: list[str]
    complete: bool  # false while encoders may still be on their way back to a gateway that has restarted
    problem: str | None  # why the gateway cannot use this server


class Membership:
    def __init__(
        self,
        gateways: Sequence[str],
        key: str | None,
        *,
        url: str,
        role: Role,
        model: str,
        set_encoders: Callable[[Sequence[str]], None] | None = None,
    ) -> None:
        self._heartbeat = Heartbeat(url=url, role=role, instance=uuid.uuid4().hex, model=model)
        self._key = key
        self._set_encoders = set_encoders
        self._encoders: dict[str, set[str]] = {gateway: set() for gateway in gateways}  # each one's last list
        self._news = asyncio.Event()

    async def keep(self) -> None:
        """Stay in every gateway until cancelled, then leave."""
        # A new connection each time, so that none outlives a gateway's machine.
        async with open_session(authorization(self._key), reuse=False) as http:
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._apply_encoders())
                    for gateway in self._encoders:
                        tasks.create_task(self._stay_in(http, gateway))
            finally:
                await asyncio.gather(*(self._leave(http, gateway) for gateway in self._encoders))

    async def _stay_in(self, http: ClientSession, gateway: str) -> None:
        interval, said = LONGEST_INTERVAL / 2, ""
        while True:
            level = logging.WARNING
            try:
                welcome = Welcome.model_validate_json(await self._post(http, gateway + JOIN_PATH))
            except (PeerError, ValidationError) as error:
                cause = error if isinstance(error, PeerError) else "it is not a truestep gateway"
                news = f"Cannot join the gateway at {gateway}, but will keep trying: {cause}"
            else:
                interval = welcome.interval
                self._learn(gateway, welcome)
                news = f"Joined the gateway at {gateway} as {self._heartbeat.url}"
                if welcome.problem:
                    news += f", but it cannot use us: {excerpt(welcome.problem)}"
                else:
                    level = logging.INFO
            if news != said:
                log.log(level, "%s", news)
                said = news
            await asyncio.sleep(interval)

    async def _leave(self, http: ClientSession, gateway: str) -> None:
        with suppress(PeerError):  # the gateway will drop us when our heartbeats stop
            await self._post(http, gateway + LEAVE_PATH)

    async def _post(self, http: ClientSession, url: str) -> bytes:
        try:
            async with asyncio.timeout(TIMEOUT):
                reply = await fetch(http, url, self._heartbeat.model_dump_json().encode())
        except TimeoutError:
            raise PeerError(f"it sent nothing for {TIMEOUT:g} s") from None
        if reply.status != 200:
            raise PeerError("it wants its key (--register-api-key)" if reply.status == 401 else str(reply))
        return reply.body

    def _learn(self, gateway: str, welcome: Welcome) -> None:
        listed = set(welcome.encoders) | (set() if welcome.complete else self._encoders[gateway])
        if listed != self._encoders[gateway]:
            self._encoders[gateway] = listed
            self._news.set()

    async def _apply_encoders(self) -> None:
        """A task apart from the heartbeats, since probing new workers can take seconds."""
        while self._set_encoders:
            await self._news.wait()
            self._news.clear()
            urls = sorted(set().union(*self._encoders.values()))
            try:
                await asyncio.to_thread(self._set_encoders, urls)
            except TruestepError as error:
                log.warning("The gateway's encoders cannot be used: %s", error)
            else:
                log.info("Encoder workers: %s", ", ".join(urls) or "none")
