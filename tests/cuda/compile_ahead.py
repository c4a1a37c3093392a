"""Compiles every kernel, through its launcher, for GPUs that need not be here, and prints what it made.

python -m tests.cuda.compile_ahead [--every-variant] 80 90
"""

import argparse
import json
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from truestep.backends.cache import Attention, Recurrence
from truestep.backends.cuda.kernels import attention, experts, linear, readout, recurrence, rowwise
from truestep.backends.protocol import DeltaWeights, MambaWeights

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
    attention.attend(q, k, v, q, spec, tiles, words(4) if paged else None, 16, sinks, bias, ahead)


def stored(bits, dtype=torch.bfloat16, order=None):
    if not bits:
        return linear.Stored(empty(4096, 4096, dtype=dtype), 4096)
    values = empty(4096, 512 * bits, dtype=torch.uint8 if bits == 4 else torch.int8)
    return linear.Stored(values, 4096, bits, 32, floats(4096, 128), floats(4096, 128), order, floats(4096))


def mix(weights, x):
    routing = experts.Routing.of(*experts.route(x[:, :60], 4, True), 60)
    banks = [experts.Bank(0, weights, empty(60, 6, dtype=torch.int64))]
    experts.combine(experts.routed_linear(x, banks, routing, False), routing)


def launch_each():
    """As a decoding step of Llama-3-8B in bfloat16 would."""
    x, kv, logits = empty(1, 4096), empty(1, 1024), floats(1, 128256)
    rowwise.norm(x, x, floats(4096), None, 1e-5)
    rowwise.activate(x, "silu", x)
    rowwise.rope(kv, floats(1, 128), 128)
    rowwise.rope_and_cache(x, kv, kv, floats(1, 128), empty(64, 2, 8, 128), words(1))
    attend(4, 2048)
    linear.linear(x, stored(4), x, False)
    linear.look_up(words(1), stored(0), 0, x)
    mix(stored(0), x)
    spec = Recurrence(key_heads=16, value_heads=32, key_dim=128, value_dim=128, taps=4, layer=0)
    weights = DeltaWeights(convolution=floats(8192 * 4), log_rate=floats(32), step_bias=floats(32))
    recurrence.delta_net(empty(1, 8192), x, x, weights, spec, [floats(1), floats(1)], words(1, 5), words(1))
    readout.adjust(logits, words(1, 12), words(1, 3), words(1, 4008), words(1))
    readout.sample(logits, words(1, 12), words(1, 5))
    readout.best_tokens(logits, 5)
    readout.score(logits, words(1, 12), words(1, 5))


def launch_variants():
    x, codes = empty(1, 4096), empty(4096, 2048, dtype=torch.int8)
    for small_floats in (
        linear.Stored(empty(4096, 4096, dtype=torch.uint8), 4096, 8, 128, floats(4096, 32)),
        linear.Stored(codes, 4096, 4, 32, empty(4096, 128, dtype=torch.uint8)),
        linear.Stored(codes, 4096, 4, 16, empty(4096, 256, dtype=torch.int8), column_scales=floats(4096)),
    ):
        linear.linear(x, small_floats, x, False)
    attend(64, 0)
    attend(64, 0, paged=False, head_dim=72, kv_heads=32)
    attend(64, 0, head_dim=256, window=512, softcap=50.0)
    attend(64, 0, head_dim=256, window=1024, ahead=words(64))
    attend(64, 0, head_dim=512, kv_heads=4)
    attend(16, 0, head_dim=576, kv_heads=1)
    attend(4, 2048, head_dim=576, kv_heads=1)
    attend(4, 2048, head_dim=64, window=128, sinks=floats(32))
    attend(64, 0, paged=False, window=65, bias=floats(32 * 1029))
    spec = Recurrence(key_heads=8, value_heads=64, key_dim=128, value_dim=64, taps=4, layer=0)
    weights, x = MambaWeights(**dict.fromkeys(MambaWeights.__dataclass_fields__, floats(64))), empty(1, 6144)
    recurrence.mamba(x, x, weights, spec, [floats(1), floats(1)], words(1, 5), words(1))
    recurrence.causal_conv(x, floats(64), spec, floats(1), words(1, 5), words(1))
    attend(16, 0, torch.float16, window=512)
    attend(4, 0, kv_heads=1, head_dim=64)
    attend(64, 0, torch.float32)
    attend(64, 0, torch.float32, head_dim=256)
    for rows, bits, dtype in [(64, 0, torch.bfloat16), (512, 8, torch.float16), (512, 4, torch.bfloat16)]:
        linear.linear(empty(rows, 4096, dtype=dtype), stored(bits, dtype), floats(rows, 4096), False)
    linear.linear(floats(1, 4096), stored(0, torch.float32), floats(1, 4096), True)
    mix(stored(0), empty(4096, 4096))
    mix(stored(4, order=words(4096)), empty(1, 4096))
    x = empty(1, 4096)
    linear.look_up(words(1), stored(4, order=words(4096)), 0, x)
    rowwise.norm(x, None, floats(128), floats(128), 1e-5)
    rowwise.rope_and_cache(x, x, x, None, empty(64, 2, 1, 128, dtype=torch.float16), words(1))
    rowwise.rope(x, floats(1, 32), 128)
    for function in ("gelu", "gelu_tanh", "relu", "sigmoid"):
        rowwise.activate(x, function, None)
    readout.sample(floats(1, 301), words(1, 12), words(1, 5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", nargs="+", type=int)
    parser.add_argument("--every-variant", action="store_true", help="other types, tiles and formats too")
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
        if options.every_variant:
            launch_variants()


if __name__ == "__main__":
    main()
