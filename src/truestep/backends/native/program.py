"""Lowers a graph to a plan in C++, which runs a whole step without Python."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import starmap, zip_longest
from typing import Any, cast

import numpy as np

from truestep.backends.batch import Batch, StepResult
from truestep.backends.cache import Attention, Recurrence
from truestep.backends.cores import Cores
from truestep.backends.graph import Fusion, Graph, Node, Rows
from truestep.backends.native import _core
from truestep.backends.native.cache import NativeCache, delta_shape
from truestep.backends.native.weights import LANES, PackedMatrix, round_up
from truestep.backends.protocol import Activation, Experts, Head, Matrix, Program, Rope
from truestep.errors import CheckpointError
from truestep.scores import Floats, Ints, Scores

# Fusion keeps the bits. The rows between the fused ops never go to memory, and the threads meet less often.


def fuse_norm_into_linear(graph: Graph, node: Node) -> Fusion | None:
    norm = graph.fusable_maker(node.inputs["x"], "rms_norm") if node.op == "linear" else None
    if not norm or len(norm.arguments["weight"]) != norm.outputs[0].width:
        return None
    x, weight, eps = norm.arguments.values()
    return node.with_arguments(x=x, norm=_core.Norm(weight, eps)), [norm]


def fuse_activation_into_linear(graph: Graph, node: Node) -> Fusion | None:
    """An activation of all the outputs, or of their first half, times the second."""
    if node.op != "activate":
        return None
    x, function, times = node.arguments.values()
    splits = []
    if times:
        split = graph.fusable_maker(x, "split")
        if not split or list(split.outputs) != [x, times] or not graph.fusable_maker(times, "split"):
            return None
        x, splits = split.inputs["x"], [split]
    linear = graph.fusable_maker(x, "linear")
    if not linear or linear.arguments["add"]:
        return None
    return replace(linear.with_arguments(activation=function), outputs=node.outputs), [linear, *splits]


def place_rows(graph: Graph) -> tuple[dict[Rows, _core.View], int]:
    """Each rows' place in the arena, and its floats for each token. A dead buffer's place is reused."""
    places: dict[Rows, tuple[int, int, int]] = {}  # the buffer's offset and stride, and the first column
    users: Counter[int] = Counter()  # live rows, by offset: the parts of a split share their buffer
    vacant: defaultdict[int, list[int]] = defaultdict(list)  # offsets, by stride
    total = 0
    for node, dead in graph.dead_after.items():
        if node.op == "split":
            offset, stride, column = places[node.inputs["x"]]
            for part in node.outputs:
                places[part] = offset, stride, column
                column += part.width
        else:
            for rows in node.outputs:
                # An odd number of cache lines, so that rows do not share cache sets.
                stride = round_up(rows.width, 2 * LANES) + LANES
                if not vacant[stride]:
                    vacant[stride].append(total)
                    total += stride
                places[rows] = vacant[stride].pop(), stride, 0
        users.update(places[rows][0] for rows in node.outputs)
        for rows in dead:
            offset, stride, _ = places[rows]
            users[offset] -= 1
            if not users[offset]:
                vacant[stride].append(offset)
    return {rows: _core.View(*place, rows.width, rows.readout) for rows, place in places.items()}, total


class Lowering:
    """From a node's arguments to those of its function in native/ops.h, without the outputs.

    Each method is named after its op. An op that has none takes its arguments as they are.
    """

    def __init__(
        self, machine: _core.Machine, cache: NativeCache | None, adapters: Mapping[str, _core.Adapters]
    ) -> None:
        self.machine = machine
        self._cache = cache
        self._adapters = adapters

    def arguments(self, node: Node) -> Sequence[Any]:
        rule: Callable[..., Sequence[Any]] | None = getattr(self, node.op, None)
        return rule(**node.arguments) if rule else list(node.arguments.values())

    def embed(self, table: PackedMatrix) -> Sequence[Any]:
        return table.parts

    embed_positions = embed

    def embed_tokens(self, table: PackedMatrix, stand_in: int) -> Sequence[Any]:
        return *table.parts, stand_in

    def linear(
        self,
        x: Rows,
        weight: Matrix,
        bias: Floats | None,
        add: Rows | None,
        norm: _core.Norm | None = None,
        activation: str = "none",
    ) -> Sequence[Any]:
        return x, self._linear(weight, bias), add, norm or _core.Norm(), _core.Activation[activation]

    def linear_by_head(self, x: Rows, weights: Sequence[Matrix]) -> Sequence[Any]:
        return x, [self._linear(weight) for weight in weights]

    def experts(
        self, x: Rows, chosen: Rows, shares: Rows, experts: Experts, add: Rows | None
    ) -> Sequence[Any]:
        gate_up = list(starmap(self._linear, zip_longest(experts.gate_up, experts.gate_up_biases)))
        down = list(starmap(self._linear, zip_longest(experts.down, experts.down_biases)))
        limit, slope = (experts.clamp.limit, experts.clamp.slope) if experts.clamp else (0, 1)
        native = _core.Experts(
            self.machine, gate_up, down, _core.Activation[experts.activation], limit, slope
        )
        return x, chosen, shares, native, add

    def activate(self, x: Rows, function: Activation, times: Rows | None) -> Sequence[Any]:
        return x, _core.Activation[function], times

    def rope_angles(self, rope: Rope) -> Sequence[Any]:
        return rope.frequencies.tolist(), rope.axes.tolist(), rope.magnitude

    def attention(
        self, q: Rows, k: Rows, v: Rows, spec: Attention, sinks: Floats | None, distance_bias: Floats | None
    ) -> Sequence[Any]:
        if spec.head_dim > _core.MAX_HEAD_DIM:
            raise CheckpointError(f"head_dim {spec.head_dim} is above the limit of {_core.MAX_HEAD_DIM}")
        causal = spec.layer is not None
        shape = _core.AttentionShape(
            spec.heads, spec.kv_heads, spec.head_dim, spec.scale, spec.window or 0, causal, spec.softcap or 0
        )
        cache = self._required_cache().layers[spec] if causal else _core.CacheLayer()
        vectors = (np.empty(0, np.float32) if each is None else each for each in (sinks, distance_bias))
        return q, k, v, shape, cache, *vectors, spec.looks_ahead

    def delta_net(self, qkv: Rows, a: Rows, b: Rows, weights: Any, spec: Recurrence) -> Sequence[Any]:
        vectors = _by_tap(weights.convolution, spec), weights.log_rate, weights.step_bias
        return qkv, a, b, *vectors, *self._state(spec)

    def mamba(self, vkq: Rows, steps: Rows, weights: Any, spec: Recurrence) -> Sequence[Any]:
        convolution = _by_tap(weights.convolution, spec), weights.convolution_bias
        return vkq, steps, *convolution, weights.log_rate, weights.step_bias, weights.skip, *self._state(spec)

    def causal_conv(self, x: Rows, convolution: Floats, spec: Recurrence) -> Sequence[Any]:
        return x, _by_tap(convolution, spec), *self._state(spec)

    def read_out(self, x: Rows, head: Head) -> Sequence[Any]:
        weight = cast(PackedMatrix, head.weight)
        if len(weight.parts) > 1:
            raise CheckpointError(f"{weight.name} is a head, so all its rows need one format")
        return x, self._linear(head.weight, cast(Floats | None, head.bias)), head.softcap or 0

    def _linear(self, weight: Matrix, bias: Floats | None = None) -> _core.Linear:
        packed = cast(PackedMatrix, weight)
        return _core.Linear(packed.parts, bias, self._adapters[packed.name])

    def _state(self, spec: Recurrence) -> tuple[_core.DeltaShape, _core.StateLayer]:
        return delta_shape(spec), self._required_cache().recurrences[spec]

    def _required_cache(self) -> NativeCache:
        if self._cache is None:
            raise ValueError("this program needs a cache")
        return self._cache


def _by_tap(convolution: Floats, spec: Recurrence) -> Floats:
    return np.ascontiguousarray(convolution.reshape(-1, spec.taps).T)


class NativeProgram(Program):
    def __init__(
        self,
        graph: Graph,
        head: Head | None,
        lowering: Lowering,
        debug_anomalies: bool,
        cores: Cores,
        threads: int,
    ) -> None:
        self._cores, self._threads = cores, threads
        self._borrowed = graph, head, lowering  # the plan points to their weights, cache and adapters
        self._output = None if head else graph.output
        self._debug_anomalies = debug_anomalies
        if not debug_anomalies:
            graph = graph.fuse(fuse_norm_into_linear).fuse(fuse_activation_into_linear)
        views, row_floats = place_rows(graph)
        last = Node("output", {"x": graph.output}, ())
        if head:
            last = Node("read_out", {"x": graph.output, "head": head}, ())
        self._nodes = [node for node in (*graph.nodes, last) if node.op != "split"]

        def bind(argument: object) -> object:
            if isinstance(argument, Rows):
                return views[argument]
            return _core.View() if argument is None else argument

        self._plan = _core.Plan(lowering.machine, row_floats)
        for node in self._nodes:
            getattr(self._plan, node.op)(*map(bind, (*lowering.arguments(node), *node.outputs)))

    def run(self, batch: Batch) -> StepResult:
        readouts = len(batch.readouts)
        top_k = int(batch.readouts["top_logprobs"].max(initial=0))
        hidden = None
        if self._output is not None:
            rows = batch.readout_rows if self._output.readout else batch.token_ids
            hidden = np.empty((len(rows), self._output.width), np.float32)
        scores = Scores.zeros(readouts, top_k, batch.candidates.shape[1])
        result = StepResult(scores=scores, finite=np.ones(readouts, np.bool_), hidden=hidden)
        first_bad_op = np.full(len(batch.token_ids), -1, np.int32) if self._debug_anomalies else None
        self._cores.acquire(self._threads)
        try:
            self._plan.run(batch, result, first_bad_op)
        finally:
            self._cores.release(self._threads)
        if first_bad_op is not None:
            result.anomalies.update(self._name_anomalies(batch, first_bad_op))
        return result

    def _name_anomalies(self, batch: Batch, first_bad_op: Ints) -> dict[int, str]:
        names = {}
        for segment, rows in enumerate(np.split(first_bad_op, batch.segments["row"][1:])):
            if (rows >= 0).any():
                names[segment] = self._nodes[rows[rows >= 0].min()].label
        return names
