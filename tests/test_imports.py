import subprocess
import sys

SERVERS = {"aiohttp", "fastapi", "pydantic", "pydantic_core", "starlette", "uvicorn", "uvloop"}


def test_the_engine_needs_none_of_the_servers_libraries():
    script = "import sys, truestep.engine.api; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "truestep.engine.served" in loaded and not SERVERS.intersection(loaded)
