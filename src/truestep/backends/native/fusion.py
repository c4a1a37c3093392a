"""Folds a norm before a matrix product, and an activation after it, into the product.

The bits are the same. The rows between never go to memory, and the threads meet less often.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from truestep.backends.native import _core
from truestep.backends.native.recorder import Buffer, Columns, Op


def fuse(ops: Sequence[Op]) -> list[Op]:
    uses = Counter(buffer for op in ops for buffer in _buffers(op))

    def feeds_only(first: Op, second: Op) -> bool:
        return uses[_buffers(first)[-1]] == 2 and _buffers(first)[-1] in _buffers(second)

    fused: list[Op] = []
    for op in ops:
        rule = RULES.get((fused[-1].method, op.method)) if fused else None
        if rule and feeds_only(fused[-1], op) and (joined := rule(fused[-1], op)):
            fused[-1] = joined
        else:
            fused.append(op)
    return fused


def _buffers(op: Op) -> list[Buffer]:
    """Each once, with the output's last."""
    return list(dict.fromkeys(x.buffer for x in op.arguments if isinstance(x, Columns)))


def _norm_then_linear(norm: Op, linear: Op) -> Op | None:
    arguments: tuple[Any, ...] = norm.arguments + linear.arguments
    given, weight, eps, normalized, layer, x, add, _, activation, out = arguments
    if x != normalized or len(weight) != x.width or (add and add.buffer is x.buffer):
        return None
    return replace(linear, arguments=(layer, given, add, _core.Norm(weight, eps), activation, out))


def _linear_then_activation(linear: Op, activate: Op) -> Op | None:
    arguments: tuple[Any, ...] = linear.arguments + activate.arguments
    layer, x, add, norm, earlier, raw, function, gate, times, out = arguments
    halves = (replace(raw, width=out.width), replace(raw, first=out.width, width=raw.width - out.width))
    if add or earlier != _core.Activation.none or (gate, times) not in ((raw, None), halves):
        return None
    return replace(linear, arguments=(layer, x, add, norm, function, out))


RULES = {("rms_norm", "linear"): _norm_then_linear, ("linear", "activate"): _linear_then_activation}
