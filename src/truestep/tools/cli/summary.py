"""What a server says of itself as it starts."""

import logging
import resource
from contextlib import suppress
from pathlib import Path

from truestep.hardware import available_memory
from truestep.net.addresses import is_loopback
from truestep.server.settings import HttpSettings
from truestep.version import version

log = logging.getLogger(__name__)


def log_summary(description: str, settings: HttpSettings) -> None:
    """`description` names what is served: for an engine, its model, back end, threads and cache."""
    log.info("truestep %s: %s", version(), description)
    log.info("Memory: %s MiB in use, %s MiB available", *_mebibytes(_resident_bytes(), available_memory()))
    if settings.api_key is None and settings.ssl_cert_reqs != 2 and not is_loopback(settings.host):
        log.warning("Whoever can reach %s can use this server: set --api-key", settings.host)


def _resident_bytes() -> int:
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS tells only the peak


def _mebibytes(*counts: int) -> list[str]:
    return [f"{count >> 20:,}" for count in counts]
