"""What `batch` and `chat` talk to: a server at `--url`, or a model that they load themselves."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

from truestep.config import EngineConfig, Limits
from truestep.declarations import flag
from truestep.errors import ConfigError
from truestep.server.settings import ServerSettings
from truestep.tools.cli.command import set_by_flags
from truestep.tools.cli.flags import parameters
from truestep.tools.cli.serve import prepare_process, read_flags
from truestep.tools.cli.summary import log_summary
from truestep.tools.offline.endpoint import Endpoint, LocalEndpoint, RemoteEndpoint

Url = Annotated[
    str | None, typer.Option(metavar="URL", help="Use this server or gateway, and load no model.")
]
ApiKey = Annotated[str | None, typer.Option(help="The key of the server at --url.")]

_ROUTE_SETTINGS = ("served_model_name", "max_body_size", "max_json_depth")
_LOADING_FLAGS = [
    *(parameter for parameter in parameters(ServerSettings) if parameter.name in _ROUTE_SETTINGS),
    *parameters(EngineConfig, without=["enable_updates"]),
    *parameters(Limits),
]


def add_loading_flags(command: Callable[..., Any]) -> None:
    """Make a command's `**flags` stand for those of `serve` that mean something without a socket."""
    own = [x for x in signature(command).parameters.values() if x.kind is not Parameter.VAR_KEYWORD]
    command.__signature__ = Signature([*own, *_LOADING_FLAGS])  # type: ignore[attr-defined]


class Target:
    """Checks its settings when it is made, but loads nothing until it is opened."""

    def __init__(
        self,
        ctx: typer.Context,
        model: str | None,
        url: str | None,
        api_key: str | None,
        flags: dict[str, Any],
    ) -> None:
        self.model_name = model
        self.config: EngineConfig | None = None
        typed = set_by_flags(ctx)
        if url is not None and "model" in typed and "url" not in typed:
            url = None  # a model on the command line wins over TRUESTEP_URL
        if url is not None:
            if idle := [flag(name) for name in typed if name in flags]:
                raise ConfigError(f"{idle[0]} is for a model that is loaded here, not for one at --url")
            self._remote = RemoteEndpoint(url, api_key)
            return
        if model is None:
            raise ConfigError("name a model to load, or give --url")
        self.config, settings = read_flags(model, flags | {"api_key": api_key})
        self._settings = replace(settings, api_key=None, access_log=False)  # the key is for encoder workers
        self.model_name = self._settings.served_model_name or model

    @contextmanager
    def open(self) -> Iterator[Endpoint]:
        if self.config is None:
            yield self._remote
            return
        prepare_process(self.config)
        # These bring in numpy and transformers, which read the environment as they load.
        from truestep.engine.served import ServedModel
        from truestep.server.app import Application

        engine = ServedModel(self.config, show_progress=True)
        try:
            log_summary(engine.description, self._settings)
            endpoint = LocalEndpoint(Application(engine, self._settings))
            gc.freeze()  # as a server does
            yield endpoint
        finally:
            engine.close()
            gc.unfreeze()
