"""Rounding weights to codes and scales, and packing those into ggml's blocks.

With error feedback, as in GPTQ, each column's error is made up for by those not yet rounded.
With H the sum of `outer(x, x)` over a matrix's inputs, an error e in a row of weights costs `e @ H @ e`.
Given the Cholesky factor `H = R.T @ R`, that is the sum over k of `(e @ R[k]) ** 2`, and term k holds only
columns k and later. So columns are rounded from last to first, each to bring its own term nearest to zero.

BLAS and LAPACK round differently on different CPUs. Here every sum is the native back end's, and the rest is
elementwise.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.backends.batch import NO_ADAPTER
from truestep.backends.formats import BLOCK_FORMATS, Bytes
from truestep.backends.protocol import Backend
from truestep.backends.quantized import GROUP
from truestep.backends.rounding import round_weights
from truestep.scores import Floats
from truestep.vision.tower import run_rows

# The calibration text is short, so H is drawn toward its diagonal: by these shares of each input's energy,
# and of the median input's. The first also keeps H positive definite in float32.
OWN_DAMPING, COMMON_DAMPING = 0.02, 0.1
LEAF = 16  # columns whose effects on one another are worked out one by one
BANDS = 4  # of H, of which only the upper triangle is computed

Rounded = tuple[NDArray[np.int8], NDArray[np.float16]]

CODE_BITS = {"Q4_0": 4, "Q5_0": 5, "Q8_0": 8}  # the types with one float16 scale for each 32 weights
K_BLOCK = BLOCK_FORMATS["Q6_K"].weights


def product(backend: Backend, a: Floats, b: Floats) -> Floats:
    """`a @ b.T`."""
    matrix = backend.matrix("product", (len(b), b.shape[1]), b.dtype, [b])
    program = backend.compile(lambda ops: ops.linear(ops.inputs(a.shape[1]), matrix), None, None)
    return run_rows(program, a, NO_ADAPTER, [len(a)])


class Hessian:
    def __init__(self, backend: Backend, inputs: int) -> None:
        self._backend = backend
        self._upper = np.zeros((inputs, inputs), np.float32)

    def add(self, rows: Floats) -> None:
        columns = np.ascontiguousarray(rows.T)
        for start, stop in pairwise(len(columns) * band // BANDS for band in range(BANDS + 1)):
            self._upper[:stop, start:stop] += product(self._backend, columns[:stop], columns[start:stop])

    def factor(self) -> tuple[NDArray[np.intp], Floats]:
        """The inputs from the weakest to the strongest, and the upper triangle R for that order."""
        energies = self._upper.diagonal()
        order = np.argsort(energies, kind="stable")
        r: Floats = np.where(np.tri(len(order), dtype=np.bool_), self._upper.T, self._upper)[order][:, order]
        common = energies[order[len(order) // 2]] or energies[order[-1]] or np.float32(1)
        np.fill_diagonal(r, (1 + OWN_DAMPING) * r.diagonal() + COMMON_DAMPING * common)

        def settle(k: int, stop: int) -> None:
            r[k, k:] /= np.sqrt(r[k, k])
            r[k + 1 : stop, k:] -= r[k, k + 1 : stop, None] * r[k, k:]

        def carry(done: slice, rest: slice) -> None:
            r[rest, rest.start :] -= product(self._backend, r[done, rest].T, r[done, rest.start :].T)

        _sweep(0, len(r), settle, carry)
        return order, np.triu(r)


def round_with_feedback(
    backend: Backend, hessian: Hessian, modules: Sequence[tuple[Floats, int]]
) -> list[Rounded]:
    """The codes and scales of modules that share an input, each given with its bits."""
    order, r = hessian.factor()
    importance = np.empty(len(order), np.float32)
    importance[order] = np.square(r.diagonal() / r.diagonal().max())
    # The scales are fixed first, so that a group's columns need not be rounded together.
    scales = [round_weights(rows, bits, np.ones_like(importance), importance)[1] for rows, bits in modules]
    limits = np.concatenate([np.full(len(rows), 2 ** (bits - 1), np.float32) for rows, bits in modules])
    lowest, highest = -limits, limits - 1
    steps = np.ascontiguousarray(np.concatenate(scales).T, np.float32)
    inverses = np.divide(1, steps, out=np.zeros_like(steps), where=steps != 0)

    # From here on, each array has a row for each column of weights, in the order in which they are rounded.
    order, shares = order[::-1], np.ascontiguousarray((r / r.diagonal()[:, None])[::-1, ::-1])
    errors = np.concatenate([rows for rows, _ in modules]).T[order]  # the weights, until they are rounded
    targets, codes = errors.copy(), np.empty(errors.shape, np.int8)

    def settle(k: int, stop: int) -> None:
        group = order[k] // GROUP
        codes[order[k]] = code = np.minimum(
            np.maximum(np.rint(targets[k] * inverses[group]), lowest), highest
        )
        errors[k] -= code * steps[group]
        targets[k + 1 : stop] += shares[k + 1 : stop, k, None] * errors[k]

    def carry(done: slice, rest: slice) -> None:
        targets[rest] += product(backend, shares[rest, done], errors[done].T)

    _sweep(0, len(order), settle, carry)
    stops = np.cumsum([len(rows) for rows, _ in modules])
    return list(zip(np.split(np.ascontiguousarray(codes.T), stops[:-1]), scales, strict=True))


def _sweep(
    start: int, stop: int, settle: Callable[[int, int], None], carry: Callable[[slice, slice], None]
) -> None:
    """Visit columns in order, where each affects all later ones. Halving turns most of that into products.

    `settle(k, stop)` finishes column k, and applies its effect up to `stop`. `carry(done, rest)` applies the
    effects of one run of columns on the next.
    """
    if stop - start <= LEAF:
        for k in range(start, stop):
            settle(k, stop)
        return
    middle = (start + stop) // 2
    _sweep(start, middle, settle, carry)
    carry(slice(start, middle), slice(middle, stop))
    _sweep(middle, stop, settle, carry)


def pack(codes: NDArray[np.int8], scales: NDArray[np.float16], bits: int) -> Bytes:
    blocks = codes.reshape(-1, GROUP).view(np.uint8)
    raised = blocks + np.uint8(2 ** (bits - 1))
    fields = [blocks] if bits == 8 else [_join(raised, 4, 16)]
    if bits == 5:
        fields.insert(0, np.packbits(raised >> 4, axis=1, bitorder="little"))
    return np.hstack([_halves(scales), *fields]).reshape(len(codes), -1)


def encode(rows: Floats, type_name: str) -> Bytes:
    """Round without calibration, and pack."""
    if type_name == "Q6_K":
        return _encode_q6_k(rows)
    ones, bits = np.ones(rows.shape[1], np.float32), CODE_BITS[type_name]
    return pack(*round_weights(rows, bits, ones, ones), bits)


def _encode_q6_k(rows: Floats) -> Bytes:
    """Each 16 weights have a scale of 8 bits, which is itself a code under the block's float16 factor."""
    groups = rows.reshape(-1, K_BLOCK // 16, 16)
    wanted = _peaks(groups) / np.float32(-32)
    factors = (_peaks(wanted) / np.float32(-128)).astype(np.float16)
    scales = _nearest(wanted, factors.astype(np.float32), 128)
    codes = _nearest(groups, scales * factors.astype(np.float32)[:, None], 32)
    raised = (codes + 32).view(np.uint8).reshape(-1, K_BLOCK)
    fields = [_join(raised, 4, 64), _join(raised >> 4, 2, 32), scales.view(np.uint8), _halves(factors)]
    return np.hstack(fields).reshape(len(rows), -1)


def _peaks(groups: Floats) -> Floats:
    low, high = groups.min(axis=-1), groups.max(axis=-1)
    peaks: Floats = np.where(high > -low, high, low)
    return np.add(peaks, 0)  # turns -0 into 0: which of the two is least varies by CPU


def _nearest(groups: Floats, scales: Floats, limit: int) -> NDArray[np.int8]:
    exact = groups / np.where(scales == 0, 1, scales)[..., None]
    return np.asarray(np.rint(exact).clip(-limit, limit - 1), np.int8)


def _halves(values: NDArray[np.float16]) -> Bytes:
    return values.reshape(-1, 1).view(np.uint8)


def _join(numbers: NDArray[Any], bits: int, run: int) -> Bytes:
    """Each run of bytes takes the low bits of one run of numbers, the next run above those, and so on."""
    runs = numbers.reshape(len(numbers), -1, 8 // bits, run) & np.uint8(2**bits - 1)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.asarray(np.bitwise_or.reduce(runs << shifts, axis=2)).reshape(len(numbers), -1)
