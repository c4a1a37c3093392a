"""Results have the bits that were recorded for this version of the arithmetic."""

import pytest

from tests.golden import record
from tests.golden.cases import GGUF_TYPES, GROUPS, run_case
from tests.golden.model_cases import ROPES
from truestep.backends.protocol import Ops
from truestep.models import FAMILIES
from truestep.models.rope import SCALINGS
from truestep.version import ARITHMETIC_VERSION

ADVICE = "see `python -m tests.golden.record --help`"


@pytest.mark.parametrize(("group", "name"), [(group, name) for group in GROUPS for name in GROUPS[group]])
def test_the_bits_are_the_recorded_ones(group, name):
    expected = {key: value for key, value in record.recorded(group).items() if key.startswith(f"{name}: ")}
    found = run_case(group, name)
    differing = [key for key in found | expected if found.get(key) != expected.get(key)]
    assert found and not differing, f"changed or not recorded: {differing}; {ADVICE}"


def test_the_version_names_the_recorded_hashes():
    assert ARITHMETIC_VERSION.partition("-")[2] == record.digest(), f"hashes were edited by hand: {ADVICE}"


def test_every_op_family_rope_and_gguf_type_has_a_case():
    cases = {name for group in GROUPS.values() for name in group}
    without_arithmetic = {"scope", "inputs", "readout_rows", "split"}
    assert {f"op {op}" for op in dir(Ops) if op[0] != "_" and op not in without_arithmetic} <= cases
    assert {f"family {family}" for family in FAMILIES} <= cases
    assert "Q4_K" in GGUF_TYPES and {f"gguf {name}" for name in GGUF_TYPES} <= cases
    assert SCALINGS.keys() <= ROPES.keys()
    assert {key.partition(": ")[0] for group in GROUPS for key in record.recorded(group)} <= cases
