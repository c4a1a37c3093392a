import json
import os
import re
import subprocess
import sys
from pathlib import Path

from truestep.backends.cuda import kernels

SHARED_MEMORY = 99 << 10  # what sm_86 and sm_89 give a program; sm_80 and sm_90 give more


def test_every_kernel_compiles_for_ampere_and_hopper():
    sources = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    launched = {name for name in re.findall(r"@triton\.jit.*\ndef (\w+)", sources) if f" {name}[" in sources}
    printed = subprocess.run(
        [sys.executable, "-m", "tests.cuda.compile_ahead", "80", "90"],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        check=True,
    ).stdout
    made = [json.loads(line) for line in printed.splitlines()]
    assert len(launched) > 10
    for capability in (80, 90):
        assert {each["kernel"] for each in made if each["capability"] == capability} == launched - {
            "_round_to_fp8"
        }
    assert all(each["bytes"] and each["shared"] <= SHARED_MEMORY and not each["tf32"] for each in made)
