"""Every route of every application, as its router lists them, against missing and wrong keys."""

import re
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest

from tests.encoders.helpers import working
from tests.fleet.stand_ins import gateway_for
from tests.support.server import serving

KEY = "sesame"
WRONG = (None, b"", b"Bearer", b"Bearer sesam", b"Bearer sesame1", b"Basic sesame", b"sesame", b"Bearer \xff")
OPEN = re.compile(r"/health|/|/docs|/openapi\.json|/static/\w+\.(js|css|svg)")
# Each starts like an open path. They are sent as they are written.
DETOURS = ("/health/", "/health/../metrics", "/static/../metrics", "/static/%2e%2e/metrics", "//metrics")
FILES = ("__init__.py", "../settings.py", "%2e%2e%2fsettings.py", "../page/api.js")


@contextmanager
def guarded(kind, vlm, api):
    start = {
        "server": lambda: serving(vlm, api_key=KEY),
        "encoder": lambda: working(vlm, api_key=KEY),
        "gateway": lambda: gateway_for(api, api_key=KEY),
    }
    with start[kind]() as running, httpx.Client(base_url=running.url, trust_env=False) as client:
        yield SimpleNamespace(client=client, routes=running.server.config.app.routes)


@pytest.mark.parametrize(("kind", "least"), [("server", 17), ("encoder", 4), ("gateway", 19)])
def test_only_health_and_the_static_pages_are_open(vlm, api, kind, least):
    with guarded(kind, vlm, api) as app:

        def status(method, path, key):
            headers = {} if key is None else {"Authorization": key}
            target = {"target": re.sub(r"\{.*\}", "x", path).encode()}
            return app.client.request(method, "/", headers=headers, extensions=target).status_code

        routes = [(method, x.path) for x in app.routes for method in x.methods]
        closed = [(method, path) for method, path in routes if not OPEN.fullmatch(path)]
        assert len({path for _, path in closed}) >= least
        for method, path in [*closed, *(("GET", path) for path in (*DETOURS, f"/metrics?api_key={KEY}"))]:
            assert {status(method, path, key) for key in WRONG} == {401}, path
        for method, path in routes:
            assert status(method, path, None if OPEN.fullmatch(path) else f"Bearer {KEY}") != 401, path
        assert {status("GET", f"/static/{name}", f"Bearer {KEY}") for name in FILES} == {404}
        assert app.client.get("/metrics").json()["error"]["type"] == "authentication_error"
