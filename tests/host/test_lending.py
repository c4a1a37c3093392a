"""Who is loaded when, with stand-ins for the engines; and the turns that steps take."""

import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.support.server import eventually
from truestep import hardware
from truestep.backends.cores import Cores
from truestep.engine.host import Host
from truestep.engine.lending import HostedModel, Lender
from truestep.errors import CheckpointError, EngineStoppedError, ModelUnavailableError, OverloadedError

SECONDS = 60  # only so that a deadlock fails


class Models:
    """A lender of stand-ins, which check that the budget is never exceeded."""

    def __init__(self, budget, max_waiting=100, keep_alive=math.inf, **sizes):
        self.budget, self.held, self.events = budget, 0, []
        self.may_load = threading.Event()
        self.may_load.set()
        self.broken = set()
        self.hosted = {name: self._hosted(name, size, keep_alive) for name, size in sizes.items()}
        self.lender = Lender(list(self.hosted.values()), Host(1), budget, max_waiting)
        self.close = self.lender.close

    def borrow(self, name):
        return self.lender.borrow(self.hosted[name])

    def give_back(self, name, loan):
        self.lender.give_back(self.hosted[name], loan)

    def use(self, name):
        loan = self.borrow(name)
        try:
            return loan.result(SECONDS)
        finally:
            self.give_back(name, loan)

    def _hosted(self, name, size, keep_alive):
        def load():
            assert self.may_load.wait(SECONDS)
            if name in self.broken:
                raise CheckpointError("its file is cut short")
            self.held += size
            assert self.held <= self.budget
            self.events.append(f"+{name}")
            engine = SimpleNamespace(alive=True, has_changes=False, description="", closed=False)

            def close():
                if not engine.closed:
                    engine.alive, engine.closed = False, True
                    self.held -= size
                    self.events.append(f"-{name}")

            engine.close = close
            return engine

        return HostedModel(name=name, facts=None, load=load, footprint=size, keep_alive=keep_alive)


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    monkeypatch.setattr(hardware, "return_free_memory", lambda: None)


def test_first_requests_that_come_together_load_once():
    with closing(Models(1, a=1)) as models:
        models.may_load.clear()
        loans = [models.borrow("a") for _ in range(5)]
        models.may_load.set()
        assert len({id(loan.result(SECONDS)) for loan in loans}) == 1 and models.events == ["+a"]


def test_the_least_recently_used_makes_room_and_no_more_leave_than_must():
    with closing(Models(5, small=1, a=2, b=2, c=2)) as models:
        for name in ("small", "a", "b", "a", "c"):
            models.use(name)
        assert models.events == ["+small", "+a", "+b", "-b", "+c"]


def test_a_model_in_use_stays_and_its_later_requests_queue_behind_the_one_that_waits():
    with closing(Models(1, a=1, b=1)) as models:
        (running := models.borrow("a")).result(SECONDS)
        waiting = models.borrow("b")
        eventually(lambda: models.hosted["a"].leaving)
        later = models.borrow("a")
        assert not waiting.done() and not later.done() and running.result().alive
        models.give_back("a", running)
        waiting.result(SECONDS)
        assert not later.done()
        models.give_back("b", waiting)
        later.result(SECONDS)
        assert models.events == ["+a", "-a", "+b", "-b", "+a"]


def test_when_the_waiting_client_leaves_nothing_is_unloaded():
    with closing(Models(1, a=1, b=1)) as models:
        models.borrow("a").result(SECONDS)
        waiting = models.borrow("b")
        eventually(lambda: models.hosted["a"].leaving)
        later = models.borrow("a")
        waiting.cancel()
        models.give_back("b", waiting)
        assert later.result(SECONDS).alive and models.events == ["+a"]


def test_a_model_that_cannot_fit_or_load_fails_alone():
    with closing(Models(2 << 20, huge=3 << 20, broken=1, a=1)) as models:
        models.use("a")
        models.broken.add("broken")
        with pytest.raises(ModelUnavailableError, match=r"huge needs 3 MiB.* have 2 MiB \(--max-memory"):
            models.use("huge")
        with pytest.raises(ModelUnavailableError, match="broken could not be loaded: its file is cut short"):
            models.use("broken")
        models.broken.clear()
        assert models.use("broken").alive and models.use("a").alive and models.events == ["+a", "+broken"]


def test_a_changed_model_is_kept_and_says_so_to_those_that_then_cannot_fit():
    with closing(Models(1, keep_alive=0, a=1, b=1)) as models:
        engine = (loan := models.borrow("a")).result(SECONDS)
        waiting = models.borrow("b")
        engine.has_changes = True
        models.give_back("a", loan)
        with pytest.raises(ModelUnavailableError, match="held by a, whose weights or adapters were changed"):
            waiting.result(SECONDS)
        engine.alive = False
        assert models.use("a") is engine and models.hosted["a"].stopped and models.events == ["+a"]


def test_nobody_waits_for_the_room_of_a_busy_model_that_has_been_changed():
    with closing(Models(1, a=1, b=1)) as models:
        update, _ = models.borrow("a"), models.borrow("a").result(SECONDS)
        waiting = models.borrow("b")
        eventually(lambda: models.hosted["a"].leaving)
        update.result().has_changes = True
        models.give_back("a", update)
        with pytest.raises(ModelUnavailableError, match="held by a"):
            waiting.result(SECONDS)


def test_a_dead_engine_is_replaced():
    with closing(Models(1, a=1)) as models:
        models.use("a").alive = False
        assert models.use("a").alive and models.events == ["+a", "-a", "+a"]


def test_an_idle_model_goes_when_its_time_is_up():
    with closing(Models(2, keep_alive=0.01, a=1, b=1)) as models:
        (loan := models.borrow("b")).result(SECONDS)
        models.lender.keep_for(models.hosted["b"], math.inf)
        models.give_back("b", loan)
        models.use("a")
        eventually(lambda: "-a" in models.events)
        assert models.events == ["+b", "+a", "-a"]


def test_waiting_is_bounded_and_closing_ends_it():
    with closing(Models(1, max_waiting=1, a=1, b=1)) as models:
        models.borrow("a").result(SECONDS)
        waiting = models.borrow("b")
        with pytest.raises(OverloadedError, match="--max-waiting-calls"):
            models.borrow("b")
    assert isinstance(waiting.exception(SECONDS), EngineStoppedError) and not models.held


def test_a_crowd_is_served_whole_and_no_engine_is_closed_under_a_request():
    def client(seed):
        choices = random.Random(seed)
        for name in choices.choices("abcd", k=100):
            loan = models.borrow(name)
            if choices.random() < 0.2:
                loan.cancel()
            else:
                engine = loan.result(SECONDS)
                threading.Event().wait(0.0002)
                assert engine.alive
            models.give_back(name, loan)

    with closing(Models(5, a=1, b=2, c=3, d=5)) as models, ThreadPoolExecutor(8) as clients:
        list(clients.map(client, range(8)))
        assert not any(model.users or model.waiting for model in models.hosted.values())


def test_steps_take_turns_in_order_of_arrival():
    cores, order = Cores(4), []

    def step(threads):
        cores.acquire(threads)
        order.append(threads)
        cores.release(threads)

    cores.acquire(2)
    step(2)  # two small ones run side by side
    with ThreadPoolExecutor(2) as pool:
        for place, threads in enumerate((8, 1), 1):  # the small one would fit, but came later
            pool.submit(step, threads)
            eventually(lambda place=place: len(cores._queue) == place)
        cores.release(2)
    assert order == [2, 8, 1]
