"""Launching a step: by replaying the smallest CUDA graph that holds it, or else op by op.

A CUDA graph holds the layers. The head and the readouts are launched behind it while it runs, and only their
results come back. Kernels are compiled and graphs captured in `warm_up`, never in a step.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from truestep.backends.batch import NO_ADAPTER, Batch, StepResult, pending_token
from truestep.backends.cuda.device import CaptureError, Upload, upload_arrays
from truestep.backends.cuda.fusion import fuse
from truestep.backends.cuda.inputs import (
    SHORT_SEGMENT,
    CudaCache,
    Inputs,
    StepShape,
    describe,
    empty_batch,
    smallest_shape,
)
from truestep.backends.cuda.ops import CudaContext, CudaOps, row_classes
from truestep.backends.cuda.readouts import FINITE, TILE_READOUTS, TOKEN, Readouts, with_every_kernel
from truestep.backends.cuda.rows import DeviceRows
from truestep.backends.graph import Graph
from truestep.backends.protocol import Head, Program
from truestep.scores import Floats, Scores

log = logging.getLogger("truestep")

STATIC_WORDS = 1 << 21  # of a graph's inputs: block tables for about 32 million tokens


class StepOps(CudaOps):
    """Its input rows may be on the device already."""

    given: Callable[[int], Tensor] | None = None  # from their width

    def inputs(self, width: int) -> Tensor:
        return self.given(width) if self.given else super().inputs(width)


@dataclass(frozen=True)
class Layers:
    """A step's layers, launched or captured."""

    ops: StepOps  # for the head
    output: Tensor
    replay: Callable[[], None] | None = None


@dataclass(frozen=True)
class CudaGraphs:
    """A graph for each shape, unless a capture failed."""

    static: Tensor  # the inputs of them all. A step's upload is copied in once the step before it is done
    adapters_version: int
    captured: dict[StepShape, Layers] = field(default_factory=dict)


class CudaProgram(Program):
    def __init__(
        self,
        context: CudaContext,
        graph: Graph,
        head: Head | None,
        cache: CudaCache | None,
        shapes: Sequence[StepShape],
        step_rows: int,
    ) -> None:
        self._context = context
        self._graph = graph if context.debug else fuse(graph)
        self._head = head
        self._cache = cache
        self._tables: dict[Any, Any] = {}
        # Given rows are part of no graph's inputs.
        self._shapes = shapes if cache and not any(node.op == "inputs" for node in graph.nodes) else ()
        self._graphs: dict[bool, CudaGraphs] = {}  # by whether they apply adapters
        self._compiled = False
        self._launched: Layers | None = None
        # The tokens of the last launch, where a graph can find them.
        self._sampled = torch.zeros(step_rows if head else 0, dtype=torch.int32, device=context.gpu.device)
        self._samples = 0

    def run(self, batch: Batch) -> StepResult:
        return self.launch(batch)()

    def run_rows(self, batch: Batch) -> Floats:
        with self._context.allocating("a step"):
            layers = self._run_layers(batch)
            rows = layers.output[: self._output_rows(batch)]
            return cast(Floats, DeviceRows(self._context.gpu, rows.clone() if layers.replay else rows))

    def launch_layers(self, batch: Batch) -> None:
        with self._context.allocating("a step"):
            self._launched = self._run_layers(batch)

    def launch(self, batch: Batch) -> Callable[[], StepResult]:
        launched, self._launched = self._launched, None
        with self._context.allocating("a step"):
            layers = launched or self._run_layers(batch)
            result = partial(StepResult, anomalies=layers.ops.anomalies, graphed=layers.replay is not None)
            if self._head is None:
                return self._return_rows(batch, layers.output, result)
            return self._read_out(batch, partial(layers.ops.logits, layers.output, head=self._head), result)

    def warm_up(self, rows: int, adapters: bool) -> None:
        """Its steps hold only padding, so they may go between real ones, from another thread."""
        if self._context.debug:  # padding rows hold NaN, which it would try to report
            return
        if not self._compiled:
            self._compile_kernels(rows, adapters)
            self._graphs[False], self._compiled = self._capture_graphs(adapted=False), True
        if adapters and self._context.adapters.version and not self._graphs_for(adapted=True):
            self._graphs[True] = self._capture_graphs(adapted=True)

    def _run_layers(self, batch: Batch) -> Layers:
        last = pending_token(int(batch.token_ids.min()))
        if last >= self._samples:  # on the device, this would end the process
            raise ValueError(f"a token awaits readout {last}, but the last launch had {self._samples}")
        given = batch.embeddings.tensor if isinstance(batch.embeddings, DeviceRows) else None
        # It is padded even if its graph is missing, since another rank's may not be.
        shape = smallest_shape(self._shapes, batch)
        if given is not None:
            batch = replace(batch, embeddings=np.zeros((0, 0), np.float32))
        upload, adapted = self._upload(batch, shape), bool(batch.adapter_slots.max() != NO_ADAPTER)
        graphs, words = self._graphs_for(adapted), upload.buffer.shape[0]
        if graphs and shape in graphs.captured and words <= STATIC_WORDS:
            layers = graphs.captured[shape]
            graphs.static[:words].copy_(upload.buffer)
            assert layers.replay
            layers.replay()
            return layers
        inputs = Inputs(**upload.views())
        ops = self._ops(batch, inputs, adapted)
        if given is not None:
            ops.given = lambda width: given.contiguous()
        return Layers(ops, self._forward(ops, inputs))

    def _graphs_for(self, adapted: bool) -> CudaGraphs | None:
        graphs = self._graphs.get(adapted)
        stale = graphs and adapted and graphs.adapters_version != self._context.adapters.version
        return None if stale else graphs

    def _upload(self, batch: Batch, shape: StepShape) -> Upload:
        context = self._context
        return upload_arrays(context.gpu, describe(batch, self._cache, context.batch_invariant, shape))

    def _ops(self, batch: Batch, inputs: Inputs, adapted: bool) -> StepOps:
        ops = StepOps(self._context, batch, inputs, self._cache, self._tables)
        ops.adapted = adapted
        return ops

    def _forward(self, ops: StepOps, inputs: Inputs) -> Tensor:
        if len(self._sampled):  # each `pending_token` becomes the token that the last launch sampled
            tokens = inputs.token_ids
            sampled = self._sampled.index_select(0, (-1 - tokens).clamp_(min=0))
            tokens.copy_(torch.where(tokens < 0, sampled, tokens))
        return ops.run(self._graph)

    def _output_rows(self, batch: Batch) -> int:
        return len(batch.readout_rows if self._graph.output.readout else batch.token_ids)

    def _return_rows(
        self, batch: Batch, hidden: Tensor, result: partial[StepResult]
    ) -> Callable[[], StepResult]:
        wait = self._context.gpu.download(hidden[: self._output_rows(batch)].float().contiguous())

        def finish() -> StepResult:
            rows = wait()
            return result(
                scores=Scores.zeros(0), finite=np.asarray(np.isfinite(rows).all(axis=1)), hidden=rows
            )

        return finish

    def _read_out(
        self, batch: Batch, logits_of: Callable[[slice], Tensor], result: partial[StepResult]
    ) -> Callable[[], StepResult]:
        gpu, readouts = self._context.gpu, Readouts(batch)
        results = readouts.compute(gpu, logits_of)
        wait = gpu.download(results)
        self._samples = min(len(batch.readouts), self._sampled.shape[0])
        self._sampled[: self._samples].copy_(results[: self._samples, TOKEN])

        def finish() -> StepResult:
            words = wait()
            return result(scores=readouts.scores(words), finite=words[:, FINITE] != 0)

        return finish

    # Warming up. Each step of it takes the device's lock anew, so that an adapter never waits for long.

    @cached_property
    def _looks_ahead(self) -> bool:
        return any(
            node.op == "attention" and node.arguments["spec"].looks_ahead for node in self._graph.nodes
        )

    def _compile_kernels(self, most_rows: int, adapters: bool) -> None:
        """The largest step comes first, so that the others reuse its memory."""
        context = self._context
        for rows in sorted({most_rows, *row_classes(self._graph, most_rows)}, reverse=True):
            long = most_rows > SHORT_SEGMENT and rows == most_rows
            shape = StepShape.bounding(rows, 1, rows, long, context.batch_invariant)
            with context.allocating("a step"), context.gpu.capturing:
                self._rehearse(shape, adapted=False, head=True)
                if self._looks_ahead and rows == most_rows:
                    self._rehearse(shape, adapted=False, lookahead=True)
                if adapters and not context.adapters.version:  # else an earlier warm-up has compiled them
                    with context.adapters.rehearsing():
                        self._rehearse(shape, adapted=True, head=True)

    def _capture_graphs(self, adapted: bool) -> CudaGraphs:
        context, batch, failed = self._context, empty_batch(self._cache), False
        with context.allocating("a step's inputs"):
            words = STATIC_WORDS if self._shapes else 0
            static = torch.empty(words, dtype=torch.int32, device=context.gpu.device)
        graphs = CudaGraphs(static, context.adapters.version)
        for shape in reversed(self._shapes):
            with context.allocating("a step"), context.gpu.capturing:
                upload = self._rehearse(shape, adapted)  # a capture may neither compile nor fill the tables
                if failed:
                    continue  # other ranks go on rehearsing, and need this one in their collectives
                static[: len(upload.buffer)].copy_(upload.buffer)
                inputs = Inputs(**upload.views(static))
                ops = self._ops(batch, inputs, adapted)
                try:
                    replay, output = context.gpu.capture(partial(self._forward, ops, inputs))
                    graphs.captured[shape] = Layers(ops, output, replay)
                except CaptureError as error:
                    failed = True
                    log.warning("Steps of up to %d rows run without CUDA graphs: %s", shape.rows, error)
        return graphs

    def _rehearse(
        self, shape: StepShape, adapted: bool, head: bool = False, lookahead: bool = False
    ) -> Upload:
        """Run a step of padding, op by op."""
        context, batch = self._context, empty_batch(self._cache)
        if lookahead:
            batch = replace(batch, lookahead=np.zeros(shape.rows, np.int32))
        upload = self._upload(batch, shape)
        inputs = Inputs(**upload.views())
        ops = self._ops(batch, inputs, adapted)
        ops.given = partial(torch.zeros, shape.rows, dtype=context.dtype, device=context.gpu.device)
        output = self._forward(ops, inputs)
        if head and self._head:
            readouts = Readouts(with_every_kernel(batch, min(shape.readouts, TILE_READOUTS)))
            readouts.compute(context.gpu, partial(ops.logits, output, head=self._head))
        return upload
