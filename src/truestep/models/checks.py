"""Refusing a config by the name of the field at fault."""

import math
from collections.abc import Mapping
from typing import Any

from truestep.errors import CheckpointError

LARGEST = 2**31 - 1  # the back ends count in 32 bits


def require_sizes(config: Any, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if type(value) is not int or value < 1:
            raise CheckpointError(f"{name} must be a whole number, at least 1, not {value!r}")
        if value > LARGEST:
            raise CheckpointError(f"{name} must be at most {LARGEST}, not {value}")


def require_positive(config: Any, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise CheckpointError(f"{name} must be a number above 0, not {value!r}")


def require_epsilon(eps: float) -> None:
    if type(eps) not in (int, float) or not 0 <= eps <= 1:
        raise CheckpointError(f"the epsilon of a norm must be from 0 to 1, not {eps!r}")


def require_multiple(config: Any, name: str, divisor: str) -> None:
    if getattr(config, name) % getattr(config, divisor):
        raise CheckpointError(f"{name} must be a multiple of {divisor}")


def require_neutral(config: Any, neutral: Mapping[str, object]) -> None:
    """These fields change the maths, unless they are absent or have these values."""
    for name, harmless in neutral.items():
        if (value := getattr(config, name, None)) not in (None, harmless):
            raise CheckpointError(f"{name}={value!r} is not supported for {config.model_type}")
