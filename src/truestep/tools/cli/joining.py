"""`--register`, for `truestep serve` and `truestep encoder`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from truestep.fleet.settings import JoinSettings

if TYPE_CHECKING:
    from truestep.fleet.registry import Role
    from truestep.server.draining import DrainingServer


def join(
    server: "DrainingServer",
    joining: JoinSettings,
    url: str,
    role: "Role",
    model: str,
    set_encoders: Callable[[Sequence[str]], None] | None = None,
) -> None:
    """Make the server a member of its gateways for as long as it accepts requests."""
    if joining.register:
        from truestep.fleet.joining import Membership  # brings in an HTTP client

        key = joining.register_api_key or server.settings.api_key
        member = Membership(joining.gateways, key, url=url, role=role, model=model, set_encoders=set_encoders)
        server.alongside = member.keep
