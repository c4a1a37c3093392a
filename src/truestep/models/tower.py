"""A vision tower: small programs that run in turn, so that other work can go between them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.backends.protocol import Forward, Ops, Rope, Rows
from truestep.models.blocks import Chain, Linear, Mlp, RowWise, SelfAttention
from truestep.scores import Floats, Ints

Pixels = Mapping[str, NDArray[Any]]  # what the image processor returns for one image


@dataclass(frozen=True, kw_only=True, eq=False)
class Patches:
    """A tile, or a whole image: the patches that can see each other. Those of one token are consecutive."""

    rows: Floats  # the first stage's input
    rope_positions: Ints | None = None
    windows: Sequence[int] = ()  # the lengths of the runs of rows that a windowed stage attends within
    token_order: NDArray[np.intp] | None = None  # indices that put the tokens in their placeholders' order
    visible: NDArray[np.bool_] | None = None  # set only if some rows are padding, which nothing may see


@dataclass(frozen=True)
class Stage:
    """Its output replaces the rows, unless it has a `part`."""

    forward: Forward
    windowed: bool = False
    row_wise: bool = False  # no row sees another
    # It reads each token's patches as one row, and its output is this run of the embeddings' columns.
    part: int | None = None
    # The same work, cut before and after attention, for patches with padding.
    in_steps: tuple[Forward, Forward, Forward] | None = None


@dataclass(frozen=True, kw_only=True)
class Tower:
    width: int  # of an image's embeddings
    patch_width: int  # of a patch, between layers
    tile_patches: int | None = None  # None if it takes whole images of any size
    patches_per_token: int
    cut: Callable[[Pixels], Iterable[Patches]]
    stages: Sequence[Stage]


@dataclass(frozen=True, kw_only=True)
class TowerLayer:
    width: int
    attention_norm: RowWise
    attention: SelfAttention
    mlp_norm: RowWise
    mlp: Mlp
    rope: Rope | None = None

    def stage(self, windowed: bool = False) -> Stage:
        steps = (self._project, self._attend, self._finish) if self.rope is None else None
        return Stage(self._forward, windowed, in_steps=steps)

    def _forward(self, ops: Ops) -> Rows:
        x = ops.inputs(self.width)
        angles = ops.rope_angles(self.rope) if self.rope else None
        return self._after_attention(ops, x, self.attention(ops, self.attention_norm(ops, x), angles))

    def _project(self, ops: Ops) -> Rows:
        return self.attention.qkv(ops, self.attention_norm(ops, ops.inputs(self.width)))

    def _attend(self, ops: Ops) -> Rows:
        return self.attention.attend(ops, ops.inputs(3 * self.width), angles=None)

    def _finish(self, ops: Ops) -> Rows:
        return self._after_attention(ops, *ops.split(ops.inputs(2 * self.width), [self.width] * 2))

    def _after_attention(self, ops: Ops, x: Rows, attended: Rows) -> Rows:
        x = self.attention.output(ops, attended, add=x)
        return self.mlp(ops, self.mlp_norm(ops, x), add=x)


def patch_stage(convolution: Linear, pixels: int, position_width: int = 0) -> Stage:
    """Each row holds a patch's pixels, then its position embedding if the tower has them."""

    def forward(ops: Ops) -> Rows:
        x = ops.inputs(pixels + position_width)
        if not position_width:
            return convolution(ops, x)
        patches, positions = ops.split(x, [pixels, position_width])
        return convolution(ops, patches, add=positions)

    return Stage(forward, row_wise=True)


def chain_stage(width: int, *blocks: RowWise, part: int | None = None) -> Stage:
    """The blocks, one after another."""

    def forward(ops: Ops) -> Rows:
        return Chain(blocks)(ops, ops.inputs(width))

    return Stage(forward, row_wise=True, part=part)


def merge_order(height: int, width: int, merge: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Each patch's row and column, when the `merge` × `merge` patches of each token come together."""
    grid = np.arange(height * width).reshape(height // merge, merge, width // merge, merge)
    return np.divmod(grid.swapaxes(1, 2).ravel(), width)
