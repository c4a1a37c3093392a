"""The native kernels' rates, without a server, to set against those of limits.cpp.

python benchmarks/kernel_rates.py [--threads N] [--isa NAME] [--layers N] [--rounds N]
"""

import argparse
import os
import time
from contextlib import closing

import numpy as np
from ml_dtypes import bfloat16

from truestep.backends.batch import NO_ADAPTER, SEGMENT, Batch
from truestep.backends.native.backend import NativeBackend
from truestep.backends.protocol import Backend, Experts, Forward, Matrix, Ops, Rows
from truestep.backends.rounding import quantize
from truestep.images import ROPE_AXES

WIDTH, INNER = 960, 2560  # as in SmolLM2-360M
EXPERTS, CHOSEN = 8, 2  # one such MLP, cut into experts
BITS = {"float32": 32, "bfloat16": 16, "int8": 8.5, "int4": 4.5}
RANDOM = np.random.default_rng(0)


def random_matrices(backend: Backend, form: str, count: int, outputs: int, inputs: int) -> list[Matrix]:
    values = RANDOM.standard_normal((outputs, inputs), np.float32) / inputs**0.5
    if form.startswith("int"):
        codes = quantize(values, 8 if form == "int8" else 4)
        return [backend.quantized_matrix("", values.shape, [codes]) for _ in range(count)]
    values = values.astype(bfloat16 if form == "bfloat16" else np.float32)
    return [backend.matrix("", values.shape, values.dtype, [values]) for _ in range(count)]


def mlps(backend: Backend, form: str, layers: int, experts: int) -> Forward:
    """Every layer reads the same input, so that the values stay in range."""
    inner, count = INNER // experts, layers * experts
    gate_up = random_matrices(backend, form, count, 2 * inner, WIDTH)
    down = random_matrices(backend, form, count, WIDTH, inner)

    def forward(ops: Ops) -> Rows:
        x = total = ops.inputs(WIDTH)
        for first in range(0, count, experts):
            if experts == 1:
                gate, up = ops.split(ops.linear(x, gate_up[first]), [inner, inner])
                total = ops.linear(ops.activate(gate, "silu", up), down[first], add=total)
            else:
                own = slice(first, first + experts)
                mixture = Experts(gate_up=gate_up[own], down=down[own], activation="silu")
                chosen, shares = ops.route(ops.split(x, [experts, WIDTH - experts])[0], CHOSEN, True)
                total = ops.experts(x, chosen, shares, mixture, total)
        return total

    return forward


def random_batch(rows: int) -> Batch:
    zeros = np.zeros(rows, np.int32)
    return Batch(
        token_ids=zeros,
        rope_positions=np.zeros((rows, ROPE_AXES), np.int32),
        adapter_slots=zeros + NO_ADAPTER,
        segments=np.array([(0, rows, 0, 0)], SEGMENT),
        blocks=zeros[None, :0],
        readout_rows=zeros[:0],
        embedded_rows=np.arange(rows, dtype=np.int32),
        embeddings=RANDOM.standard_normal((rows, WIDTH), np.float32),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--isa", default="auto")
    parser.add_argument("--layers", type=int, default=32, help="enough that the weights do not stay in cache")
    parser.add_argument("--rounds", type=int, default=5, help="the best counts")
    args = parser.parse_args()
    with closing(NativeBackend(args.threads, args.isa)) as backend:
        print(f"{backend.description}\n{'':18}{'1 row':>13}{'16 rows':>13}{'512 rows':>13}")
        for experts, kind in ((1, "dense"), (EXPERTS, "experts")):
            weights = 3 * WIDTH * INNER * args.layers * min(1, CHOSEN / experts)
            for form, bits in BITS.items():
                program = backend.compile(mlps(backend, form, args.layers, experts), None, None)
                cells = []
                for rows in (1, 16, 512):
                    batch, times = random_batch(rows), []
                    for _ in range(args.rounds):
                        started = time.perf_counter()
                        program.run(batch)
                        times.append(time.perf_counter() - started)
                    each, unit = (bits / 8, "GB/s") if rows == 1 else (2 * rows, "GOP/s")
                    cells.append(f"{weights * each / min(times) / 1e9:.1f} {unit}".rjust(13))
                print(f"{kind:9}{form:9}{''.join(cells)}")


if __name__ == "__main__":
    main()
