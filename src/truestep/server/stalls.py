"""A client that has stopped reading must not keep its model from one that needs the room."""

import asyncio
import logging

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from truestep.engine.lending import HostedModel

log = logging.getLogger(__name__)


async def send_unless_stalled(
    reply: Response, model: HostedModel, seconds: float, scope: Scope, receive: Receive, send: Send
) -> None:
    """Cut the reply off if its model must leave, and one write has waited this long for the client."""
    loop = asyncio.get_running_loop()
    writing_since: float | None = None
    timer: asyncio.TimerHandle

    def timed(write: Send) -> Send:
        async def write_and_time(message: Message) -> None:
            nonlocal writing_since
            writing_since = loop.time()
            await write(message)
            writing_since = None

        return write_and_time

    def check() -> None:
        nonlocal timer
        if model.leaving and writing_since is not None and loop.time() - writing_since >= seconds:
            limit.reschedule(loop.time())
        else:
            timer = loop.call_later(seconds / 4, check)

    scope["visit"].send = timed(scope["visit"].send)
    timer = loop.call_later(seconds, check)
    try:
        async with asyncio.timeout(None) as limit:
            await reply(scope, receive, timed(send))
    except TimeoutError:
        if not limit.expired():
            raise
        log.warning("Cut off a client that read nothing for %g s while %s had to leave", seconds, model.name)
    finally:
        timer.cancel()
