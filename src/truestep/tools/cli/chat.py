"""`truestep chat`."""

import asyncio
from typing import Annotated, Any

from typer import Argument, Context, Option

from truestep.errors import ConfigError
from truestep.net.replies import PeerError
from truestep.tools.cli.target import ApiKey, Target, Url, add_loading_flags
from truestep.tools.offline.endpoint import Endpoint


def chat(
    ctx: Context,
    model: Annotated[
        str | None, Argument(metavar="MODEL", help="The model to load; with --url, the one to ask for.")
    ] = None,
    url: Url = None,
    api_key: ApiKey = None,
    system: Annotated[str | None, Option(help="The system message.")] = None,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0.7,
    max_tokens: Annotated[int | None, Option(min=1, help="In a reply. Default: fill the context.")] = None,
    **flags: Any,
) -> None:
    """Chat with a model in the terminal."""
    # Pillow is slow to import for every other command.
    from truestep.tools.offline.chat import Conversation, TerminalChat

    target = Target(ctx, model, url, api_key, flags)
    with target.open() as endpoint, asyncio.Runner() as runner:
        name = runner.run(_choose_model(endpoint, target.model_name))
        options = {"model": name, "temperature": temperature, "max_tokens": max_tokens}
        TerminalChat(Conversation(endpoint, system, options), runner).run()


add_loading_flags(chat)


async def _choose_model(endpoint: Endpoint, wanted: str | None) -> str:
    try:
        names = list(await endpoint.models(wanted))
    except PeerError as error:
        raise ConfigError(f"{endpoint.name} is not answering ({error})") from None
    finally:
        await endpoint.disconnect()
    return wanted or names[0]
