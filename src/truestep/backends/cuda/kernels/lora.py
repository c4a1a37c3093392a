"""LoRA in one launch for a matrix. Each row reads only its own adapter, which it finds in a table.

Rows come in tiles. The first row of a tile that uses an adapter computes it for all the others that do.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

# An entry of the table: the addresses of `[rank, inputs]` and `[rank, outputs]`, and the rank, or 0.
DOWN, UP, RANK, ENTRY_FIELDS = map(tl.constexpr, range(4))
ALIGNMENT = tl.constexpr(16)  # bytes, of both addresses
TILE_ROWS, TILE_RANK = tl.constexpr(16), tl.constexpr(32)
# A matrix's outputs are split among programs, each of which repeats the first product.
OUTPUTS_PER_PROGRAM, MOST_SPLITS, MOST_PROGRAMS = 1024, 32, 8192


@dataclass(frozen=True)
class ByExpert:
    """For a product that has a row for each pair."""

    chosen: Tensor  # [rows, top_k]
    matrices: Tensor  # each expert's row of the table


@triton.jit
def _entries(
    rows, live, slots, chosen, matrices, matrix, capacity, TOP_K: tl.constexpr,
):  # fmt: skip
    """Each row's place in the table, or -1."""
    slot = tl.load(slots + rows // TOP_K, live, -1)
    if chosen is not None:
        matrix = tl.load(matrices + tl.load(chosen + rows, live, 0))
    return tl.where((slot >= 0) & (slot < capacity), matrix * capacity + slot, -1)


@triton.jit(do_not_specialize=["matrix", "capacity"], do_not_specialize_on_alignment=["slots"])
def _adapt(
    x, y, table, slots, chosen, matrices, matrix, capacity, x_stride, y_stride, inputs, outputs,
    TOP_K: tl.constexpr, ROWS_PER_INPUT: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    own = tl.program_id(0)
    rows = own // TILE_ROWS * TILE_ROWS + tl.arange(0, TILE_ROWS)
    entries = _entries(rows, rows < tl.num_programs(0), slots, chosen, matrices, matrix, capacity, TOP_K)
    entry = tl.max(tl.where(rows == own, entries, -1))
    live = (entries == entry)[:, None]
    if (entry < 0) | (tl.min(tl.where(entries == entry, rows, own)) < own):
        return
    fields = table + entry * ENTRY_FIELDS
    rank = tl.load(fields + RANK).to(tl.int32)
    down = tl.multiple_of(tl.load(fields + DOWN).to(x.dtype), ALIGNMENT)
    up = tl.multiple_of(tl.load(fields + UP).to(x.dtype), ALIGNMENT)
    x_rows = x + (rows // ROWS_PER_INPUT).to(tl.int64)[:, None] * x_stride
    y_rows = y + rows.to(tl.int64)[:, None] * y_stride
    for first_rank in range(0, rank, TILE_RANK):
        ranks = first_rank + tl.arange(0, TILE_RANK)[:, None]
        inner = tl.full((TILE_ROWS, TILE_RANK), 0, tl.float32)
        for start in range(0, inputs, TILE):
            columns = start + tl.arange(0, TILE)[None, :]
            values = tl.load(x_rows + columns, live & (columns < inputs), 0)
            weights = tl.load(down + ranks * inputs + columns, (ranks < rank) & (columns < inputs), 0)
            inner = tl.dot(values, tl.trans(weights), inner, input_precision="ieee")
        for start in range(tl.program_id(1) * TILE, outputs, tl.num_programs(1) * TILE):
            columns = tl.multiple_of(start, TILE) + tl.arange(0, TILE)[None, :]
            weights = tl.load(up + ranks * outputs + columns, (ranks < rank) & (columns < outputs), 0)
            change = tl.dot(inner.to(x.dtype.element_ty), weights, input_precision="ieee")
            wanted = live & (columns < outputs)
            tl.store(y_rows + columns, tl.load(y_rows + columns, wanted, 0).to(tl.float32) + change, wanted)
        tl.debug_barrier()  # the next ranks may read an output in another thread than stored it


def adapt(x: Tensor, y: Tensor, slots: Tensor, table: Tensor, matrix: int | ByExpert) -> None:
    """Add what each row's adapter changes in y, a matrix's product with x. The table is [matrices, slots]."""
    rows, outputs = y.shape
    splits = min(triton.cdiv(outputs, OUTPUTS_PER_PROGRAM), MOST_SPLITS, triton.cdiv(MOST_PROGRAMS, rows))
    where = (matrix.chosen, matrix.matrices, 0) if isinstance(matrix, ByExpert) else (None, None, matrix)
    _adapt[rows, splits](
        x, y, table, slots, *where, table.shape[1], x.stride(0), y.stride(0), x.shape[1], outputs,
        matrix.chosen.shape[1] if isinstance(matrix, ByExpert) else 1, rows // len(x),
        256 if x.itemsize == 2 else 32,
    )  # fmt: skip
