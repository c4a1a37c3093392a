"""The pass that makes a graph for each rank from a model's graph.

It goes backwards to find which columns of each op's result each rank must have, then forwards to write the
ranks' nodes. An op with no rule in `Placer` runs whole on every rank.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from truestep.backends.graph import Graph, Node, Rows
from truestep.backends.parallel import shares
from truestep.backends.parallel.messages import AllReduce, Held, HostVector, Joined, Select
from truestep.backends.parallel.shares import Shares, whole, widen
from truestep.backends.parallel.weights import LazyMatrix, LoadedMatrix, ShardLoader
from truestep.backends.protocol import DeltaWeights, Experts, Head, Matrix, Vector
from truestep.errors import ConfigError


@dataclass(frozen=True, eq=False)
class Placement:
    gives: Sequence[Shares]  # for each output; maybe not what was wanted
    needs: Mapping[str, Shares] = field(default_factory=dict)  # by parameter; other rows are needed whole
    constants: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # those that change, for each rank


def shard(graph: Graph, loader: ShardLoader) -> list[Graph]:
    """Each rank's graph. The output is whole on every rank."""
    placements, writer = _place(graph, loader), _Writer(graph, loader.ranks)
    for node in graph.nodes:
        writer.write(node, placements[node])
    outputs = writer.fetch(graph.output, None, "")
    return [Graph(nodes, output) for nodes, output in zip(writer.nodes, outputs, strict=True)]


def shard_head(head: Head, loader: ShardLoader) -> list[Head]:
    """Every rank gathers all the logits, and so draws the same tokens."""
    loaded = load_vocabulary(loader, cast(LazyMatrix, head.weight))
    if loaded.cut.outputs.all():
        return [replace(head, weight=Matrix(loaded.held))] * loader.ranks
    gathers = _selections(loaded.cut.outputs, np.ones_like(loaded.cut.outputs))
    return [replace(head, weight=Matrix(Joined(loaded.held, gather))) for gather in gathers]


def _place(graph: Graph, loader: ShardLoader) -> dict[Node, Placement]:
    """Backwards, so that each op knows which columns the later ones want of it on each rank."""
    placer, placements = Placer(graph, loader), {}
    wanted = {graph.output: whole(graph.output.width, loader.ranks)}
    for node in reversed(graph.nodes):
        outputs = [wanted.pop(rows, whole(rows.width, loader.ranks)) for rows in node.outputs]
        placements[node] = placement = placer.place(node, outputs)
        for name, rows in node.inputs.items():
            needed = placement.needs.get(name, whole(rows.width, loader.ranks))
            wanted[rows] = wanted[rows] | needed if rows in wanted else needed
    return placements


class _Writer:
    """Where an op needs other columns than its input has, a `reshard` goes in between."""

    def __init__(self, graph: Graph, ranks: int) -> None:
        self.nodes: list[list[Node]] = [[] for _ in range(ranks)]
        self._shares: dict[Rows, Shares] = {}
        self._numbers = graph.unused_numbers()

    def write(self, node: Node, placement: Placement) -> None:
        changed = dict(placement.constants)
        for name, rows in node.inputs.items():
            changed[name] = self.fetch(rows, placement.needs.get(name), node.scope)
        self._shares.update(zip(node.outputs, placement.gives, strict=True))
        outputs = [self._parts(rows) for rows in node.outputs]
        for rank, nodes in enumerate(self.nodes):
            own = node.with_arguments(**{name: values[rank] for name, values in changed.items()})
            nodes.append(replace(own, outputs=[parts[rank] for parts in outputs]))

    def fetch(self, rows: Rows, needed: Shares | None, scope: str) -> list[Rows]:
        """For each rank, rows that have the needed columns, which are all of them by default."""
        had = self._shares[rows]
        needed = np.ones_like(had) if needed is None else needed
        if np.array_equal(had, needed):
            return self._parts(rows)
        selected = replace(rows, number=next(self._numbers))
        placement = Placement([needed], {"x": had}, {"select": _selections(had, needed)})
        self.write(Node("reshard", {"x": rows}, [selected], scope), placement)
        return self._parts(selected)

    def _parts(self, rows: Rows) -> list[Rows]:
        return [replace(rows, width=width) for width in self._shares[rows].sum(axis=1).tolist()]


def _selections(had: Shares, needed: Shares) -> list[Select]:
    """They gather if any rank lacks a column, because all must take part."""
    places = had.cumsum(axis=1) - 1  # of each column among a rank's own
    if not (needed & ~had).any():
        return [Select(own[columns]) for own, columns in zip(places, needed, strict=True)]
    width, holders = int(had.sum(axis=1).max()), had.argmax(axis=0)
    gathered = holders * width + places[holders, np.arange(had.shape[1])]
    return [Select(gathered[columns], width) for columns in needed]


class Placer:
    """Each rule is named after its op. Placing an op loads its matrices."""

    def __init__(self, graph: Graph, loader: ShardLoader) -> None:
        self._makers = graph.makers
        self._loader = loader
        self._ranks = loader.ranks

    def place(self, node: Node, wanted: Sequence[Shares]) -> Placement:
        rule: Callable[..., Placement] | None = getattr(self, node.op, None)
        return rule(node, *wanted) if rule else Placement([self._whole(x) for x in node.outputs])

    def embed(self, node: Node, wanted: Shares) -> Placement:
        """A rank gives zeros for the tokens that it does not hold."""
        table = load_vocabulary(self._loader, node.arguments["table"])
        parts = [Joined(table.held, AllReduce(), int(rows.argmax())) for rows in table.cut.outputs]
        tables = [table.held] * self._ranks if table.cut.outputs.all() else parts
        return Placement([self._whole(*node.outputs)], {}, {"table": tables})

    def embed_positions(self, node: Node, wanted: Shares) -> Placement:
        table = self._loader.load(node.arguments["table"]).held
        return Placement([self._whole(*node.outputs)], {}, {"table": [table] * self._ranks})

    def linear(self, node: Node, wanted: Shares) -> Placement:
        """A matrix is cut by outputs on the way into attention or an activation, and by inputs after it."""
        weight, bias = node.arguments["weight"], node.arguments["bias"]
        if wanted.all():
            loaded = self._loader.load(weight, inputs=self._natural(node.inputs["x"]))
        else:
            loaded = self._loader.load(weight, outputs=wanted)
        outputs = loaded.cut.outputs
        constants: dict[str, Sequence[Any]] = {"weight": [_summed(loaded)] * self._ranks}
        if bias is not None:
            constants["bias"] = _cut_vector(bias, outputs)
        return Placement([outputs], {"x": loaded.cut.inputs, "add": outputs}, constants)

    def experts(self, node: Node, wanted: Shares) -> Placement:
        """Every rank has a share of every expert, so their loads are equal wherever the rows are routed."""
        experts: Experts = node.arguments["experts"]
        gate_ups, downs = (cast(Sequence[LazyMatrix], part) for part in (experts.gate_up, experts.down))
        inner = shares.evenly(downs[0].shape[1], self._ranks)
        parts: dict[str, Any] = {"gate_up": [], "down": []}
        for gate_up, down in zip(gate_ups, downs, strict=True):
            loaded = self._loader.load(down, inputs=inner)
            if parts["down"] and not np.array_equal(loaded.cut.inputs.sum(axis=1), inner.sum(axis=1)):
                raise ConfigError(
                    f"--tensor-parallel-size cannot cut {down.name} as it did the layer's other experts, "
                    "because it is quantised in other groups"
                )
            inner = loaded.cut.inputs
            parts["gate_up"].append(self._loader.load(gate_up, outputs=np.hstack([inner, inner])).held)
            parts["down"].append(_summed(loaded))
        constants = {"experts": [replace(experts, **parts)] * self._ranks}
        return Placement([self._whole(*node.outputs)], {}, constants)

    def attention(self, node: Node, wanted: Shares) -> Placement:
        spec = node.arguments["spec"]
        q, kv = (widen(heads, spec.head_dim) for heads in shares.attention_heads(spec, self._ranks))
        return Placement([q], {"q": q, "k": kv, "v": kv}, {"spec": shares.attention_specs(spec, self._ranks)})

    def delta_net(self, node: Node, wanted: Shares) -> Placement:
        spec, weights = node.arguments["spec"], node.arguments["weights"]
        heads, key_heads = shares.recurrence_heads(spec, self._ranks)
        keys, values = widen(key_heads, spec.key_dim), widen(heads, spec.value_dim)
        qkv = np.hstack([keys, keys, values])
        convolutions = _cut_vector(weights.convolution, qkv)
        rates, biases = _cut_vector(weights.log_rate, heads), _cut_vector(weights.step_bias, heads)
        parts = [
            DeltaWeights(convolution=convolution, log_rate=rate, step_bias=bias)
            for convolution, rate, bias in zip(convolutions, rates, biases, strict=True)
        ]
        constants: dict[str, Any] = {"weights": parts, "spec": shares.recurrence_specs(spec, self._ranks)}
        return Placement([values], {"qkv": qkv, "a": heads, "b": heads}, constants)

    def split(self, node: Node, *wanted: Shares) -> Placement:
        widths = np.transpose([part.sum(axis=1) for part in wanted]).tolist()
        return Placement(wanted, {"x": np.hstack(wanted)}, {"widths": widths})

    def rms_norm(self, node: Node, wanted: Shares) -> Placement:
        return self._in_groups(node, wanted, len(node.arguments["weight"]))

    def rope(self, node: Node, wanted: Shares) -> Placement:
        return self._in_groups(node, wanted, node.arguments["head_dim"])

    def _by_column(self, node: Node, wanted: Shares) -> Placement:
        return Placement([wanted], dict.fromkeys(node.inputs, wanted))

    activate = add = scale = readout_rows = _by_column

    def mul(self, node: Node, wanted: Shares) -> Placement:
        if node.inputs["y"].width == 1:
            return Placement([wanted], {"x": wanted})
        return self._by_column(node, wanted)

    def _in_groups(self, node: Node, wanted: Shares, group: int) -> Placement:
        columns = wanted if shares.keeps_groups(wanted, group) else self._whole(*node.outputs)
        return Placement([columns], {"x": columns})

    def _natural(self, rows: Rows) -> Shares:
        """The shares in which the ranks can make these rows without hearing from each other."""
        node = self._makers[rows]
        if node.op in ("attention", "delta_net"):
            return self.place(node, [self._whole(rows)]).gives[0]
        if node.op == "mul":
            return self._natural(node.inputs["x"])
        if node.op in ("activate", "readout_rows", "rms_norm", "scale"):
            for columns in map(self._natural, node.inputs.values()):
                if not columns.all():
                    return columns
        return shares.evenly(rows.width, self._ranks) if node.op == "activate" else self._whole(rows)

    def _whole(self, rows: Rows) -> Shares:
        return whole(rows.width, self._ranks)


def load_vocabulary(loader: ShardLoader, matrix: LazyMatrix) -> LoadedMatrix:
    """A table or a head, which may be one matrix: each rank has a run of the tokens."""
    return loader.load(matrix, outputs=shares.evenly(matrix.shape[0], loader.ranks))


def _summed(matrix: LoadedMatrix) -> Held | Joined:
    """The back end adds a bias or a residual after the sum, and so once."""
    return matrix.held if matrix.cut.inputs.all() else Joined(matrix.held, AllReduce())


def _cut_vector(vector: HostVector, columns: Shares) -> list[Vector]:
    """Each column may have several values."""
    by_column = vector.values.reshape(columns.shape[1], -1)
    return [Vector(HostVector(by_column[own].ravel())) for own in columns]
