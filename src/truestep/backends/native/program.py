"""Turns recorded ops into a native plan, and runs it."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from truestep.backends.batch import Batch, StepResult
from truestep.backends.native import _core
from truestep.backends.native.fusion import fuse
from truestep.backends.native.recorder import Buffer, Columns, Op, Recorder
from truestep.scores import Ints, Scores


def place_buffers(ops: Sequence[Op]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the floats needed, for one row. A dead buffer's place is reused."""
    uses = [dict.fromkeys(x.buffer for x in op.arguments if isinstance(x, Columns)) for op in ops]
    last_use = {buffer: index for index, used in enumerate(uses) for buffer in used}
    offsets: dict[Buffer, int] = {}
    vacant: defaultdict[int, list[int]] = defaultdict(list)
    total = 0
    for index, used in enumerate(uses):
        for buffer in used:
            if buffer in offsets:
                continue
            if vacant[buffer.stride]:
                offsets[buffer] = vacant[buffer.stride].pop()
            else:
                offsets[buffer], total = total, total + buffer.stride
        for buffer in used:
            if last_use[buffer] == index:
                vacant[buffer.stride].append(offsets[buffer])
    return offsets, total


class NativeProgram:
    def __init__(
        self, machine: _core.Machine, recorded: Recorder, output: Columns | None, debug_anomalies: bool
    ) -> None:
        self._recorded = recorded
        self._output = output
        self._debug_anomalies = debug_anomalies
        ops = recorded.ops if debug_anomalies else fuse(recorded.ops)
        offsets, row_floats = place_buffers(ops)

        def bind(x: object) -> object:
            if isinstance(x, Columns):
                return _core.View(offsets[x.buffer], x.buffer.stride, x.first, x.width, x.buffer.readout)
            return _core.View() if x is None else x

        self._plan = _core.Plan(machine, row_floats)
        for op in ops:
            getattr(self._plan, op.method)(*map(bind, op.arguments))

    def run(self, batch: Batch) -> StepResult:
        readouts = len(batch.readouts)
        top_k = int(batch.readouts["top_logprobs"].max(initial=0))
        hidden = None
        if self._output is not None:
            rows = batch.readout_rows if self._output.buffer.readout else batch.token_ids
            hidden = np.empty((len(rows), self._output.width), np.float32)
        scores = Scores.zeros(readouts, top_k, batch.candidates.shape[1])
        result = StepResult(scores=scores, finite=np.ones(readouts, np.bool_), hidden=hidden)
        first_bad_op = np.full(len(batch.token_ids), -1, np.int32) if self._debug_anomalies else None
        self._plan.run(batch, result, first_bad_op)
        if first_bad_op is not None:
            result.anomalies.update(self._name_anomalies(batch, first_bad_op))
        return result

    def launch(self, batch: Batch) -> Callable[[], StepResult]:
        result = self.run(batch)
        return lambda: result

    def _name_anomalies(self, batch: Batch, first_bad_op: Ints) -> dict[int, str]:
        names = {}
        for segment, rows in enumerate(np.split(first_bad_op, batch.segments["row"][1:])):
            if (rows >= 0).any():
                op = self._recorded.ops[rows[rows >= 0].min()]
                names[segment] = f"{op.method} in {op.scope}" if op.scope else op.method
        return names
