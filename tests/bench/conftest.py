import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from tests.bench.stand_in import StandIn
from truestep.tools.cli.main import main


@pytest.fixture
def stand_in() -> Iterator[Callable[..., StandIn]]:
    servers: list[StandIn] = []

    def start(*args: Any, **options: Any) -> StandIn:
        servers.append(StandIn(*args, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def bench(tmp_path: Path) -> Callable[..., Any]:
    """Run the command, and give the results that it saved in `bench.json`."""

    def run(arguments: str, status: int = 0) -> Any:
        assert main(["bench", *arguments.split(), "--json", str(tmp_path / "bench.json")]) == status
        return json.loads((tmp_path / "bench.json").read_text())["results"]

    return run
