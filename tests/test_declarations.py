"""One declaration gives a check, and the same range to pydantic."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pytest
from pydantic import TypeAdapter

from truestep import ConfigError, InvalidRequestError, SamplingParams
from truestep.declarations import (
    Count,
    Port,
    PositiveSize,
    Seconds,
    Settings,
    check_request,
    declarations,
    setting,
)


@dataclass(frozen=True, kw_only=True)
class Example(Settings):
    max_items: Count | None = setting(None, "Items.")
    port: Port = setting(0, "A port.")
    wait: Seconds = setting(1.0, "Seconds.")
    room: PositiveSize = setting("1KiB", "Bytes.")
    quiet: bool = setting(False, "A switch.")
    options: dict[str, int] | None = setting(None, "Options.")
    paths: Mapping[str, str] = setting({}, "Paths, by name.")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_items": 0}, "--max-items must be a whole number of at least 1, not 0"),
        ({"max_items": True}, "--max-items must be a whole number"),
        ({"port": 65536}, "--port must be a whole number from 0 to 65535, not 65536"),
        ({"port": None}, "--port must be"),
        ({"wait": math.inf}, "--wait must be a number above 0, not inf"),
        ({"wait": "1"}, "--wait must be a number"),
        ({"room": 0}, "--room must be at least 1 byte"),
        ({"room": "9" * 400}, "--room must be written like"),
        ({"quiet": 1}, "--quiet must be true or false"),
        ({"options": '{"a": 1}'}, "--options must be a mapping"),
        ({"paths": ["a=b"]}, "--paths must be a mapping"),
        ({"paths": None}, "--paths must be a mapping"),
    ],
)
def test_an_error_names_the_flag_and_its_bounds(given, message):
    with pytest.raises(ConfigError, match=message):
        Example(**given)


def test_numpy_values_become_plain_ones():
    made = Example(max_items=np.int64(3), wait=np.float32(2), quiet=np.True_)
    assert [type(made.max_items), type(made.wait), type(made.quiet)] == [int, float, bool]


@pytest.mark.parametrize("value", [-3, -2, -1, 0, 1, 2, 3])
def test_pydantic_and_the_engine_agree_on_each_range(value):
    ranged = [each for each in declarations(SamplingParams).values() if each.bounds]
    assert len(ranged) > 10
    for declared in ranged:
        try:
            TypeAdapter(declared.annotation).validate_python(value)
        except ValueError:
            with pytest.raises(InvalidRequestError) as refusal:
                check_request.declared(declared, value)
            assert refusal.value.param == declared.name
        else:
            assert check_request.declared(declared, value) == value
