"""Compiles every kernel, through its launcher, for GPUs that need not be here, and prints what it made.

python -m tests.cuda.compile_ahead 80 90
"""

import argparse
import json
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from truestep.backends.cache import Attention, Recurrence
from truestep.backends.cuda.kernels import (
    attention,
    codes,
    experts,
    linear,
    lora,
    readout,
    recurrence,
    routing,
    rowwise,
)
from truestep.backends.protocol import DeltaWeights

LLAMA = {"heads": 32, "kv_heads": 8, "head_dim": 128, "scale": 0.1, "layer": 0}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def floats(*shape):
    return empty(*shape, dtype=torch.float32)


def words(*shape):
    return empty(*shape, dtype=torch.int32)


def attend(
    tile_rows, programs, dtype=torch.bfloat16, paged=True, sinks=None, bias=None, ahead=None, **changes
):
    spec = Attention(**LLAMA | changes)
    q = empty(1, spec.heads * spec.head_dim, dtype=dtype)
    k, v = empty(64, 2, spec.kv_heads, spec.head_dim, dtype=dtype).unbind(1)
    tiles = attention.Tiles(words(1, 6), tile_rows, programs)
    attention.attend(
        q, k, v, q, spec, tiles, words(8192), words(4) if paged else None, 16, sinks, bias, ahead
    )


def stored(bits, *experts):
    if not bits:
        return codes.Stored(empty(*experts, 4096, 4096), 4096)
    values, scales = empty(*experts, 4096, 1024, dtype=torch.int16), empty(128, 4096, dtype=torch.float16)
    return codes.Stored(values, 4096, 4, 32, False, scales, None, None, floats(4096), floats(4096))


def mix(weights, x):
    pairs, shares = routing.route(x[:, :64], words(8192), 4, True)
    routing.list_pairs(pairs.chosen, 64, words(8192))
    experts.combine(experts.routed_linear(x, [experts.Bank(0, weights, None)], None, pairs, False), shares)


def launch_each():
    """As a decoding step of Llama-3-8B in bfloat16 would."""
    x, kv, logits = empty(1, 4096), empty(1, 1024), floats(1, 128256)
    rowwise.norm(x, x, floats(4096), None, 1e-5)
    rowwise.activate(x, "silu", x)
    rowwise.rope(kv, floats(1, 128), 128)
    rowwise.rope_and_cache(x, kv, kv, floats(1, 128), None, empty(64, 2, 8, 128), words(1))
    attend(4, 2048)
    linear.linear(x, stored(4), x, words(8192), False)
    codes.widen(stored(0), x, words(1))
    lora.adapt(x, x, words(1), empty(2, 64, 3, dtype=torch.int64), 1)
    mix(stored(0, 64), x)
    spec = Recurrence(key_heads=16, value_heads=32, key_dim=128, value_dim=128, taps=4, layer=0)
    weights = DeltaWeights(convolution=floats(8192 * 4), log_rate=floats(32), step_bias=floats(32))
    recurrence.delta_net(empty(1, 8192), x, x, weights, spec, [floats(1), floats(1)], words(1, 5), words(1))
    readout.adjust(logits, words(1, 12), words(1, 3), words(1, 4008), words(1))
    readout.sample(logits, words(1, 12), words(1, 5))
    readout.best_tokens(logits, 5)
    readout.score(logits, words(1, 12), words(1, 5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", nargs="+", type=int)
    options = parser.parse_args()
    launch = JITFunction.run

    def compile_only(function, *arguments, warmup, **named):
        kernel = launch(function, *arguments, warmup=True, **named)
        made = {"kernel": function.__name__, "capability": kernel.metadata.target.arch}
        made |= {"bytes": len(kernel.asm["cubin"]), "shared": kernel.metadata.shared}
        print(json.dumps(made | {"tf32": "tf32" in kernel.asm["ptx"]}), flush=True)

    JITFunction.run = compile_only
    for capability in options.capabilities:
        driver = SimpleNamespace(
            get_current_device=lambda capability=capability: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda capability=capability: GPUTarget("cuda", capability, 32),
        )
        triton.runtime.driver.set_active(driver)
        launch_each()


if __name__ == "__main__":
    main()
