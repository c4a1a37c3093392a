"""Compiles the kernels that real models launch, for GPUs that need not be here, and prints what it made.

TRITON_INTERPRET=0 python -m tests.cuda.compile_ahead 80 89 90 [--settings NAME ...] [--decoding]
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch
from triton import knobs
from triton.runtime import JITFunction

from tests.cuda.real_models import CONFIGS, SETTINGS, RealModel
from tests.null_gpu import null_gpu
from truestep.backends.cache import Attention, Recurrence
from truestep.backends.cuda.kernels import attention, recurrence, routing, rowwise
from truestep.backends.protocol import MambaWeights

MULTIPLYING = ("_attend", "_linear", "_routed_linear", "_adapt")
COUNTED = ("I2F", "HMMA", "HGMMA", "LDGSTS")


def in_loops(listing):
    """How often each instruction occurs between a backward branch and its target."""
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)]
    branches = [(re.search(r"\bBRA\b.*0x([0-9a-f]+)", text), at) for at, text in code]
    loops = [(int(target[1], 16), at) for target, at in branches if target and int(target[1], 16) < at]
    inside = [text for at, text in code if any(start <= at <= end for start, end in loops)]
    names = [re.match(r"(?:@\S+ )?(\w+)", text)[1] for text in inside]
    return Counter("I2F" if name == "I2FP" else name for name in names)


def describe(kernel, folder):
    cubin = folder / "kernel.cubin"
    cubin.write_bytes(kernel.asm["cubin"])
    listed = ["-sass"] if kernel.name in MULTIPLYING else []  # listing takes as long as compiling
    command = [knobs.nvidia.cuobjdump.path, "-res-usage", *listed, cubin]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    names, looped = kernel.src.fn.arg_names, in_loops(listing)
    constants = {names[path[0]]: value for path, value in kernel.src.constants.items()}
    return {
        "kernel": kernel.name,
        "capability": kernel.metadata.target.arch,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", listing)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", listing)[1]),
        "tf32": "tf32" in kernel.asm["ptx"],
        "in loops": {name: looped[name] for name in COUNTED} | {"all": looped.total()} if listed else None,
        "constants": {name: value for name, value in constants.items() if value is not None},
    }


def compile_settings(capability, settings, only_decoding, folder):
    really_compile, step = JITFunction._do_compile, {}

    def compile_and_record(function, *arguments):
        print(json.dumps(step | describe(really_compile(function, *arguments), folder)), flush=True)
        return record(function, *arguments)

    with null_gpu(capability=capability):
        record = JITFunction._do_compile
        with patch.object(JITFunction, "_do_compile", compile_and_record):
            for setting in settings:
                name, mode = SETTINGS[setting]
                model = RealModel(folder / name, CONFIGS[name], mode, has_fp8=capability >= 89)
                step |= {"setting": setting, "dtype": mode.dtype, "decoding": True}
                model.step(1)
                if not only_decoding:
                    model.step(*[1] * 64)
                    step["decoding"] = False
                    model.step_at_every_size()
            if not only_decoding:
                step |= {"setting": "others", "dtype": "bfloat16"}
                launch_others()


def launch_others():
    """The kernels that only other families launch."""
    x, words = torch.empty(1, 256, dtype=torch.bfloat16), torch.empty(1, 8, dtype=torch.int32)
    floats = torch.empty(1, 256)
    rowwise.rope(x, floats[:, :64], 64)
    routing.list_pairs(words, 128, words)
    routing.route(x, words, 8, True, floats, 8, 4)
    spec = Recurrence(key_heads=8, value_heads=64, key_dim=128, value_dim=64, taps=4, layer=0)
    weights = MambaWeights(**dict.fromkeys(MambaWeights.__dataclass_fields__, floats))
    recurrence.mamba(x, x, weights, spec, recurrence.States(floats, floats, words, words, chunked=True))
    tower = Attention(heads=16, kv_heads=16, head_dim=72, scale=0.1, layer=None)
    latent = Attention(heads=128, kv_heads=1, head_dim=576, scale=0.1, layer=0)
    for spec, tiles, context in (
        (tower, attention.Tiles(words, 64), attention.Context(x, x)),
        (latent, attention.Tiles(words, 64), attention.Context(x, x, None, words, 16)),
        (latent, attention.Tiles(words, 4, 2048), attention.Context(x, x, None, words, 16)),
    ):
        attention.attend(x, context, x, spec, tiles, words)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", nargs="+", type=int)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SETTINGS)
    parser.add_argument("--decoding", action="store_true", help="only a step of one row")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for capability in options.capabilities:
            compile_settings(capability, options.settings, options.decoding, Path(folder))


if __name__ == "__main__":
    main()
