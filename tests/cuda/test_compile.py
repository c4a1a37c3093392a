"""What Triton makes of the kernels that real models launch, by cuobjdump."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from truestep.backends.cuda import kernels

SHARED_MEMORY = 99 << 10  # what sm_86 and sm_89 give a program; sm_80 and sm_90 give more
SLIGHT_SPILL = 512  # bytes a thread


def compile_and_check(*arguments):
    printed = subprocess.run(
        [sys.executable, "-m", "tests.cuda.compile_ahead", *arguments],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        check=True,
    ).stdout
    made = [json.loads(line) for line in printed.splitlines()]
    for each in made:
        is_16_bit, looped = each["dtype"] != "float32", each["in loops"]
        assert each["shared"] <= SHARED_MEMORY, each
        assert each["spilled"] <= (0 if is_16_bit and each["decoding"] else SLIGHT_SPILL), each
        assert not each["tf32"] or each["kernel"] == "_recur_in_chunks", each
        if looped and is_16_bit:  # tensor cores multiply, and their operands are fetched ahead
            assert min(looped["HMMA"] + looped["HGMMA"], looped["LDGSTS"]) > 0, each
        if looped and each["constants"].get("BITS"):
            assert not looped["I2F"], each
    return made


def test_decoding_in_int4_on_ada():
    made = compile_and_check("89", "--settings", "int4", "--decoding")
    assert {"_attend", "_linear"} < {each["kernel"] for each in made}
    assert any(each["constants"].get("BITS") == 4 for each in made)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 90])
def test_every_kernel_of_every_real_model(capability):
    sources = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    launched = {name for name in re.findall(r"@triton\.jit.*\ndef (\w+)", sources) if f" {name}[" in sources}
    assert len(launched) > 15
    if capability < 89:
        launched.remove("_round_to_fp8")
    assert {each["kernel"] for each in compile_and_check(str(capability))} == launched
