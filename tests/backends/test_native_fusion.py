"""A norm or an activation that is folded into a product gives the bits that it gave by itself."""

from contextlib import closing

import numpy as np
import pytest

from tests.backends.native_harness import assert_same_bits, feed, matrix, normal
from truestep.backends.native.backend import NativeBackend
from truestep.backends.protocol import LowRank
from truestep.backends.rounding import quantize

WIDTH = 75
WEIGHTS = {
    "floats": lambda backend, values: matrix(backend, values),
    "codes": lambda backend, values: backend.quantized_matrix("matrix", values.shape, [quantize(values, 4)]),
    "two halves": lambda backend, values: backend.stack(
        "matrix", [matrix(backend, half) for half in np.split(values, 2)]
    ),
    "two formats": lambda backend, values: backend.stack(
        "matrix", [WEIGHTS["codes"](backend, values[:16]), matrix(backend, values[16:])]
    ),
}


def gated(ops, x, y, width):
    gate, up = ops.split(y, [width // 2] * 2)
    return ops.activate(gate, "silu", up)


ENDINGS = {
    "gated": gated,
    "plain": lambda ops, x, y, width: ops.activate(y, "gelu"),
    "gate last": lambda ops, x, y, width: ops.activate(*ops.split(y, [width // 2] * 2)[1:], "silu"),
    "output used again": lambda ops, x, y, width: ops.add(ops.activate(y, "relu"), y),
    "norm used again": lambda ops, x, y, width: ops.add(ops.split(y, [WIDTH, width - WIDTH])[0], x),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("outputs", [2 * 144, 2 * 41])
def test_fused_ops_keep_their_bits(outputs, kind, ending):
    def results(backend):
        weight, bias = WEIGHTS[kind](backend, normal(outputs, WIDTH)), backend.vector(normal(outputs))
        backend.set_adapter(0, {"matrix": LowRank(normal(3, WIDTH), normal(outputs, 3))})

        def forward(ops):
            x = ops.rms_norm(ops.inputs(WIDTH), backend.vector(normal(WIDTH)), 1e-5)
            return ENDINGS[ending](ops, x, ops.linear(x, weight, bias), outputs)

        program = backend.compile(forward, None, None)
        batches = [feed(normal(rows, WIDTH)) for rows in (1, 14, 300)]
        batches.append(feed(normal(3, WIDTH), adapter_slots=np.array([-1, 0, 1], np.int32)))
        return np.concatenate([program.run(batch).hidden for batch in batches])

    # Naming the op that gives a NaN needs every op by itself.
    with closing(NativeBackend(2)) as fused, closing(NativeBackend(2, debug_anomalies=True)) as apart:
        assert_same_bits(results(fused), results(apart))
