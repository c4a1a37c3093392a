"""Taking the port, which comes before loading the model so that a busy one fails at once."""

import resource
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from truestep.errors import ConfigError


def reserve(host: str, port: int) -> socket.socket:
    """A bound socket. It refuses connections until `listen`."""
    with _explained(host, port), ExitStack() as on_failure:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = on_failure.enter_context(socket.socket(family, kind, protocol))
        try:
            # Without SO_REUSEADDR if we can: with it, a second server could bind while we load.
            listener.bind(address)
        except OSError:
            # The connections of a server that has just stopped may linger.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        on_failure.pop_all()
    return listener


def listen(listener: socket.socket) -> None:
    with _explained(*listener.getsockname()[:2]):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # for our successor's sake
        listener.listen()
    # The usual limit of 1,024 open files is below a server's queue, and a gateway needs two for a stream.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports no limit, but refuses that
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def url_of(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    return (
        f"{scheme}://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"{scheme}://{host}:{port}"
    )


@contextmanager
def _explained(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"cannot listen on {host}:{port}: {reason} (--host, --port)") from None
