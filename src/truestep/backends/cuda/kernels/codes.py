"""How weights lie on the device, and the kernel that widens rows of them.

Converting an integer to a float is slow on a GPU. A code's bits are moved into a 16-bit float instead.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

NIBBLES = 4  # in a word
WIDEN_ROWS, WIDEN_COLUMNS = 16, 128


@dataclass(frozen=True, eq=False)
class Stored:
    """Rows of weights in one format: `(code * scale + offset) * column scale * row scale`.

    In a stack of matrices, each tensor has one more axis in front.
    """

    # [outputs, columns]. 8-bit codes are int8 integers, or uint8 E4M3 floats. 4-bit codes are integers raised
    # by 8, or E2M1 floats, as `pack_nibbles` lays them out.
    values: Tensor
    inputs: int
    bits: int = 0  # 0 is dense
    group: int = 0
    floats: bool = False  # what the codes are
    scales: Tensor | None = None  # [groups, outputs]: floats, MXFP4's exponents as uint8, or E4M3 as int8
    offsets: Tensor | None = None  # [groups, outputs]: floats, or as uint8 the raised code that means zero
    order: Tensor | None = None  # as in `Quantized`
    column_scales: Tensor | None = None  # at most 1, so that they cannot make a float16 input overflow
    row_scales: Tensor | None = None

    @property
    def outputs(self) -> int:
        return self.values.shape[-2]

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def with_tensors(self, tensors: dict[str, Any]) -> "Stored":
        return replace(self, **tensors)

    def arguments(self, step: int) -> dict[str, Any]:
        """How the kernels take it, apart from its order. They read it in steps of RUNS runs of columns.

        A step has at most `step` columns, except that the layout of 4-bit codes sets its own.
        """
        run, runs = step, 1
        if self.bits == 4:
            run, runs = nibble_run(self.inputs, self.group), NIBBLES
        elif self.bits:
            run = math.gcd(self.group, step)
            runs = min(step // run, 4)
        return {
            "values": self.values,
            "scales": self.scales,
            "offsets": self.offsets,
            "column_scales": self.column_scales,
            "row_scales": self.row_scales,
            "outputs": self.outputs,
            "inputs": self.inputs,
            "stride": self.values.shape[-1],
            "BITS": self.bits,
            "FLOATS": self.floats,
            "GROUP": self.group,
            "RUN": run,
            "RUNS": runs,
        }


def nibble_run(inputs: int, group: int) -> int:
    """A run's columns share a scale. Shorter runs leave less padding at the end of a row."""
    return math.gcd(group, 32 if inputs % (NIBBLES * 32) == 0 else 16)


def pack_nibbles(codes: NDArray[np.uint8], inputs: int, group: int) -> NDArray[np.int16]:
    """A run of words holds four runs of codes, one in each nibble, so unpacking moves none between lanes."""
    run = nibble_run(inputs, group)
    padded = np.pad(codes[:, :inputs], ((0, 0), (0, -inputs % (NIBBLES * run))))
    runs = padded.reshape(len(codes), -1, NIBBLES, run)
    low, high = runs[:, :, 0] | runs[:, :, 1] << 4, runs[:, :, 2] | runs[:, :, 3] << 4
    return np.stack([low, high], axis=-1).view(np.int16).reshape(len(codes), -1)


@triton.constexpr_function
def _twice(half: int) -> str:
    return f"0x{half:04X}{half:04X}"


@triton.constexpr_function
def _decoding_ptx(bits: int, floats: bool, lowest_bit: int, to_bfloat16: bool) -> str:
    """Turns a code in each half of a register into a 16-bit float. Triton would take the halves apart.

    With the table 0xEA, `lop3` computes `a & b | c`.
    """
    places, bias = (7, 127) if to_bfloat16 else (10, 15)
    negative, factor = 0x8000, bias << places
    power = (bias + places) << places  # 128 or 1,024: its last bit counts one, so bits put there add to it
    if floats:  # moved into the larger type, a code is too small by a power of two
        exponent, mantissa = (2, 1) if bits == 4 else (4, 3)
        left, magnitude = places - mantissa - lowest_bit, (2 ** (bits - 1) - 1) << (places - mantissa)
        factor = (2 * bias + 1 - 2 ** (exponent - 1)) << places
        steps = [
            f"shl.b32 sign, $1, {16 - bits - lowest_bit}",
            f"and.b32 sign, sign, {_twice(negative)}",
            f"shl.b32 code, $1, {left}" if left >= 0 else f"shr.b32 code, $1, {-left}",
            f"lop3.b32 code, code, {_twice(magnitude)}, sign, 0xEA",
            f"mov.b32 addend, {_twice(negative)}",
        ]
    elif bits == 4:
        steps = [
            f"shr.b32 code, $1, {lowest_bit}",
            f"lop3.b32 code, code, {_twice(15)}, {_twice(power)}, 0xEA",
            f"mov.b32 addend, {_twice(negative | power | 8)}",
        ]
    else:  # the sign bit counts -128
        steps = [
            f"lop3.b32 code, $1, {_twice(127)}, {_twice(power)}, 0xEA",
            f"lop3.b32 addend, $1, {_twice(128)}, {_twice(negative | power)}, 0xEA",
        ]
    steps.append(f"mov.b32 factor, {_twice(factor)}")
    steps.append(f"fma.rn.{'bf16x2' if to_bfloat16 else 'f16x2'} $0, code, factor, addend")
    return "{ .reg .b32 code, sign, factor, addend; " + "; ".join(steps) + "; }"


@triton.jit
def load_codes(
    values, rows, live, step, stride, INDEX: tl.constexpr, DTYPE: tl.constexpr,
    BITS: tl.constexpr, FLOATS: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    """One run of a step, as exact floats."""
    # The runs of a 4-bit step load the same words, and the compiler merges the loads.
    columns = (step if BITS == 4 else step * RUNS + INDEX) * RUN + tl.arange(0, RUN)[None, :]
    inside = live[:, None] if BITS == 4 else live[:, None] & (columns < stride)  # nibbles fill whole steps
    codes = tl.load(values + rows[:, None] * stride + columns, inside, 0)
    if BITS > 0:
        HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
        PTX: tl.constexpr = _decoding_ptx(BITS, FLOATS, 4 * INDEX if BITS == 4 else 0, tl.bfloat16 == HALF)
        words = tl.inline_asm_elementwise(PTX, "=r,r", [codes.to(tl.int16)], tl.int16, True, 2)
        codes = words.to(HALF, bitcast=True)
    return codes.to(DTYPE)


@triton.jit
def load_factors(
    factors, rows, live, step, outputs, inputs, GROUP: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr
):
    """A step's scales or offsets as they are stored: [rows, runs], or [rows, 1] if it lies in one group."""
    starts = (step * RUNS + tl.arange(0, 1 if GROUP % (RUN * RUNS) == 0 else RUNS)[None, :]) * RUN
    return tl.load(factors + starts // GROUP * outputs + rows[:, None], live[:, None] & (starts < inputs), 0)


@triton.jit
def _of_run(factors, INDEX: tl.constexpr):
    if factors.shape[1] == 4:
        factors = tl.split(tl.reshape(factors, (factors.shape[0], 2, 2)))[INDEX % 2]
        factors = tl.split(factors)[INDEX // 2][:, None]
    elif factors.shape[1] == 2:
        factors = tl.split(factors)[INDEX][:, None]
    return factors


@triton.jit
def scale_of_run(scales, INDEX: tl.constexpr):
    """A column of float32, from `load_factors`."""
    scale = _of_run(scales, INDEX)
    if scale.dtype == tl.uint8:
        scale = (scale.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    elif scale.dtype == tl.int8:  # E4M3, whose sign is repeated in the wider integer
        scale = (scale.to(tl.int16) << 7 & ~0x4000).to(tl.float16, bitcast=True).to(tl.float32) * 256
    return scale.to(tl.float32)


@triton.jit
def offset_of_run(offsets, scale, INDEX: tl.constexpr):
    offset = _of_run(offsets, INDEX)
    if offset.dtype == tl.uint8:  # in the last bits of 2**23, a zero point adds itself to that
        offset = (2.0**23 + 8 - (offset.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)) * scale
    return offset


@triton.jit(do_not_specialize=["rows", "first"])
def _widen(
    ids, out, rows, first, order, values, scales, offsets, column_scales, row_scales, outputs, inputs, stride,
    BITS: tl.constexpr, FLOATS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, RUNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
):  # fmt: skip
    row, step = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS), tl.program_id(1)
    own = row
    if ids is not None:
        own = tl.load(ids + row, row < rows, 0).to(tl.int64) - first
    live = (own >= 0) & (own < outputs)
    if scales is not None:
        factors = load_factors(scales, own, live, step, outputs, inputs, GROUP, RUN, RUNS)
    if offsets is not None:
        shifts = load_factors(offsets, own, live, step, outputs, inputs, GROUP, RUN, RUNS)
    for index in tl.static_range(RUNS):
        columns = (step * RUNS + index) * RUN + tl.arange(0, RUN)
        tile = load_codes(values, own, live, step, stride, index, tl.float32, BITS, FLOATS, RUN, RUNS)
        if scales is not None:
            scale = scale_of_run(factors, index)
            tile *= scale
            if offsets is not None:
                tile += offset_of_run(shifts, scale, index)
        wanted = columns < inputs
        if column_scales is not None:
            tile *= tl.load(column_scales + columns, wanted, 0)[None, :]
        if row_scales is not None:
            tile *= tl.load(row_scales + own, live, 0)[:, None]
        if order is not None:
            columns = tl.load(order + columns, wanted, 0)
        tl.store(
            out + row[:, None] * inputs + columns[None, :], tile, (row < rows)[:, None] & wanted[None, :]
        )


def widen(table: Stored, out: Tensor, ids: Tensor | None = None, first: int = 0) -> None:
    """All rows; or each id's row, of a table that starts at id `first`. An id that it lacks gives zeros."""
    arguments = table.arguments(WIDEN_COLUMNS)
    grid = triton.cdiv(len(out), WIDEN_ROWS), triton.cdiv(table.inputs, arguments["RUN"] * arguments["RUNS"])
    _widen[grid](ids, out, len(out), first, table.order, **arguments, TILE_ROWS=WIDEN_ROWS)
