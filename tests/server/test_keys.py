"""Every route of every application, as its router lists them, against wrong keys and oversized bodies."""

import re
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace

import httpx
import pytest

from tests.encoders.helpers import working
from tests.fleet.stand_ins import gateway_for
from tests.support.server import serving
from truestep.net.ledger import FROM_STREAM
from truestep.server.reference import reference_route
from truestep.server.settings import HttpSettings
from truestep.tools.cli.gateway_reference import gateway_operations

KEY = "sesame"
RIGHT, JSON = {"Authorization": f"Bearer {KEY}"}, {"Content-Type": "application/json"}
NEAR_MISSES = (b"", b"Bearer", b"Bearer sesam", b"Bearer sesame1", b"Basic sesame", b"sesame", b"Bearer \xff")
WRONG = [{}, {"x-api-key": "sesam"}, *({"Authorization": value} for value in NEAR_MISSES)]
OPEN = re.compile(r"/health|/|/docs|/openapi\.json|/static/\w+\.(js|css|svg)")
# Each starts like an open path. They are sent as they are written.
DETOURS = ("/health/", "/health/../metrics", "/static/../metrics", "/static/%2e%2e/metrics", "//metrics")
FILES = ("__init__.py", "../settings.py", "%2e%2e%2fsettings.py", "../page/api.js")


@contextmanager
def guarded(kind, vlm, **options):
    """Every route is switched on. No body in this file holds an address."""
    with ExitStack() as stack:
        if kind == "encoder":
            running = stack.enter_context(working(vlm, api_key=KEY, **options))
        else:
            updates = {"update_root": str(vlm), "weight_transfer": "gloo"}
            running = stack.enter_context(serving(vlm, api_key=KEY, **updates, **options))
        if kind == "gateway":
            routes = [reference_route(gateway_operations, HttpSettings(api_key=KEY))]
            gateway = gateway_for(running, more_routes=routes, api_key=KEY, probe_timeout=60, **options)
            running = stack.enter_context(gateway)
        client = stack.enter_context(httpx.Client(base_url=running.url, timeout=120, trust_env=False))
        routes = [(method, x.path) for x in running.server.config.app.routes for method in x.methods]
        yield SimpleNamespace(client=client, routes=routes)


@pytest.mark.parametrize(("kind", "least"), [("server", 45), ("encoder", 4), ("gateway", 40)])
def test_only_health_and_the_static_pages_are_open(vlm, kind, least):
    with guarded(kind, vlm) as app:

        def status(method, path, headers):
            target = {"target": re.sub(r"\{.*\}", "x", path).encode()}
            return app.client.request(method, "/", headers=headers, extensions=target).status_code

        closed = [(method, path) for method, path in app.routes if not OPEN.fullmatch(path)]
        assert len({path for _, path in closed}) >= least
        for method, path in [*closed, *(("GET", path) for path in (*DETOURS, f"/metrics?api_key={KEY}"))]:
            assert {status(method, path, headers) for headers in WRONG} == {401}, path
        # After these, other requests would wait, so they come last.
        for method, path in sorted(app.routes, key=lambda route: route[1] in ("/pause", "/sleep")):
            assert status(method, path, {} if OPEN.fullmatch(path) else RIGHT) != 401, path
        assert {status("GET", f"/static/{name}", RIGHT) for name in FILES} == {404}
        assert app.client.get("/metrics").json()["error"]["type"] == "authentication_error"


@pytest.mark.parametrize("kind", ["server", "gateway"])
def test_every_route_is_in_the_reference_and_within_the_limits(vlm, kind):
    """schemathesis works from the reference."""
    with guarded(kind, vlm, max_body_size="2KiB", max_json_depth=8) as app:
        paths = app.client.get("/openapi.json").json()["paths"]
        for method, path in app.routes:
            if method == "HEAD" or (OPEN.fullmatch(path) and path != "/health"):
                continue
            operation = paths[path.replace(":path}", "}")][method.lower()]
            send = partial(app.client.request, method, re.sub(r"\{.*\}", "x", path), headers=RIGHT | JSON)
            if path == FROM_STREAM:  # its limit is the model's size, which test_training.py tries
                continue
            for content in (b" " * 2049, iter([b" " * 2000, b" " * 49])):  # with a length, and without
                reply = send(content=content)
                assert reply.status_code == 413 and "--max-body-size" in reply.text, path
            if "requestBody" in operation:
                reply = send(content=b'{"a":' * 9 + b"1" + b"}" * 9)
                assert reply.status_code == 400 and "--max-json-depth" in reply.text, path
