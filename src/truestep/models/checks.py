"""Refusing a config by the name of the field at fault."""

from collections.abc import Mapping
from typing import Any

from truestep.declarations import check_checkpoint
from truestep.errors import CheckpointError

LARGEST = 2**31 - 1  # the back ends count in 32 bits


def require_sizes(config: Any, *names: str) -> None:
    for name in names:
        check_checkpoint.integer(name, getattr(config, name), 1, LARGEST)


def require_positive(config: Any, *names: str) -> None:
    for name in names:
        check_checkpoint.number(name, getattr(config, name), gt=0)


def require_epsilon(eps: float) -> None:
    check_checkpoint.number("the epsilon of a norm", eps, ge=0, le=1)


def require_multiple(config: Any, name: str, divisor: str) -> None:
    if getattr(config, name) % getattr(config, divisor):
        raise CheckpointError(f"{name} must be a multiple of {divisor}")


def require_neutral(config: Any, neutral: Mapping[str, object]) -> None:
    """These fields change the maths, unless they are absent or have these values."""
    for name, no_op in neutral.items():
        if (value := getattr(config, name, None)) not in (None, no_op):
            raise CheckpointError(f"{name}={value!r} is not supported for {config.model_type}")
