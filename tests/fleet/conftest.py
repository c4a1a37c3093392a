from contextlib import ExitStack

import pytest

from tests.fleet.stand_ins import StandIn, gateway_for
from truestep.fleet import failover
from truestep.net import peers


@pytest.fixture
def hurried(monkeypatch):
    """Short pauses. Timeouts stay long, so that a busy machine fails nothing."""
    monkeypatch.setattr(failover, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(peers, "FIRST_PAUSE", 0.05)
    monkeypatch.setattr(peers, "TICK_SECONDS", 0.02)
    monkeypatch.setattr(peers, "PROBE_INTERVAL", 0.3)
    monkeypatch.setattr("truestep.fleet.updates.FIRST_PAUSE", 0.05)
    monkeypatch.setattr("truestep.fleet.gateway.HEARTBEATS_TO_GATHER", 0)
    monkeypatch.delenv("TRUESTEP_API_KEY", raising=False)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def stand_in(stack, hurried):
    def make(*arguments, **options):
        stack.callback((made := StandIn(*arguments, **options)).stop)
        return made

    return make


@pytest.fixture
def gateway(stack, hurried):
    return lambda *backends, **options: stack.enter_context(gateway_for(*backends, **options))
