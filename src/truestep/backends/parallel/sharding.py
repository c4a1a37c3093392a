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
from truestep.backends.protocol import Experts, Head, Matrix, Vector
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

    embed_tokens = embed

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

    def linear_by_head(self, node: Node, wanted: Shares) -> Placement:
        """A rank runs the heads that it has in attention with one key head, but holds all their matrices."""
        matrices = node.arguments["weights"]
        (outputs, inputs), heads = matrices[0].shape, self._latent_heads(node)
        held = [self._loader.load(matrix).held for matrix in matrices]
        weights = [[held[head] for head in np.flatnonzero(own)] for own in heads]
        return Placement([widen(heads, outputs)], {"x": widen(heads, inputs)}, {"weights": weights})

    def experts(self, node: Node, wanted: Shares) -> Placement:
        """Every rank has a share of every expert, so their loads are equal wherever the rows are routed."""
        experts: Experts = node.arguments["experts"]
        gate_ups, downs = (cast(Sequence[LazyMatrix], part) for part in (experts.gate_up, experts.down))
        inner = shares.evenly(downs[0].shape[1], self._ranks)
        parts: dict[str, Any] = {"gate_up": [], "down": []}
        halves, biases = gate_ups[0].shape[0] // downs[0].shape[1], []
        for index, (gate_up, down) in enumerate(zip(gate_ups, downs, strict=True)):
            loaded = self._loader.load(down, inputs=inner)
            if parts["down"] and not np.array_equal(loaded.cut.inputs.sum(axis=1), inner.sum(axis=1)):
                raise ConfigError(
                    f"--tensor-parallel-size cannot cut {down.name} as it did the layer's other experts, "
                    "because it is quantised in other groups"
                )
            inner = loaded.cut.inputs
            outputs = np.tile(inner, halves)
            parts["gate_up"].append(self._loader.load(gate_up, outputs=outputs).held)
            if experts.gate_up_biases:
                biases.append(_cut_vector(cast(HostVector, experts.gate_up_biases[index]), outputs))
            parts["down"].append(_summed(loaded))
        self._loader.keep_together(gate_ups)
        self._loader.keep_together(downs)
        own = [
            replace(
                experts,
                **parts,
                gate_up_biases=[cuts[rank] for cuts in biases],
                down_biases=experts.down_biases if rank == 0 or inner.all() else (),  # once in the ranks' sum
            )
            for rank in range(self._ranks)
        ]
        return Placement([self._whole(*node.outputs)], {}, {"experts": own})

    def attention(self, node: Node, wanted: Shares) -> Placement:
        spec = node.arguments["spec"]
        heads, kv_heads = shares.attention_heads(spec, self._ranks)
        q, kv = widen(heads, spec.head_dim), widen(kv_heads, spec.head_dim)
        constants: dict[str, Sequence[Any]] = {"spec": shares.attention_specs(spec, self._ranks)}
        for name in ("sinks", "distance_bias"):
            if node.arguments[name] is not None:
                constants[name] = _cut_vector(node.arguments[name], heads)
        return Placement([q], {"q": q, "k": kv, "v": kv}, constants)

    def delta_net(self, node: Node, wanted: Shares) -> Placement:
        heads, keys, values = self._recurrent_shares(node)
        qkv = np.hstack([keys, keys, values])
        return Placement(
            [values], {"qkv": qkv, "a": heads, "b": heads}, self._cut_recurrence(node, qkv, heads)
        )

    def mamba(self, node: Node, wanted: Shares) -> Placement:
        heads, keys, values = self._recurrent_shares(node)
        vkq = np.hstack([values, keys, keys])
        return Placement([values], {"vkq": vkq, "steps": heads}, self._cut_recurrence(node, vkq, heads))

    def scale_columns(self, node: Node, wanted: Shares) -> Placement:
        return Placement([wanted], {"x": wanted}, {"factors": _cut_vector(node.arguments["factors"], wanted)})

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

    def _recurrent_shares(self, node: Node) -> tuple[Shares, Shares, Shares]:
        """Of the value heads, of the columns of keys, and of the columns of values."""
        spec = node.arguments["spec"]
        heads, key_heads = shares.recurrence_heads(spec, self._ranks)
        return heads, widen(key_heads, spec.key_dim), widen(heads, spec.value_dim)

    def _cut_recurrence(self, node: Node, channels: Shares, heads: Shares) -> dict[str, Sequence[Any]]:
        """The convolution's weights go by channel, and the others by head."""
        weights = node.arguments["weights"]
        cuts = {
            name: _cut_vector(vector, channels if name.startswith("convolution") else heads)
            for name, vector in vars(weights).items()
        }
        parts = [replace(weights, **{name: cuts[name][rank] for name in cuts}) for rank in range(self._ranks)]
        return {"weights": parts, "spec": shares.recurrence_specs(node.arguments["spec"], self._ranks)}

    def _latent_heads(self, node: Node) -> Shares:
        return shares.grouped_heads(len(node.arguments["weights"]), 1, self._ranks)[0]

    def _in_groups(self, node: Node, wanted: Shares, group: int) -> Placement:
        columns = wanted if shares.keeps_groups(wanted, group) else self._whole(*node.outputs)
        return Placement([columns], {"x": columns})

    def _natural(self, rows: Rows) -> Shares:
        """The shares in which the ranks can make these rows without hearing from each other."""
        node = self._makers[rows]
        if node.op in ("attention", "delta_net", "mamba"):
            return self.place(node, [self._whole(rows)]).gives[0]
        if node.op == "linear_by_head":
            return widen(self._latent_heads(node), node.arguments["weights"][0].shape[0])
        if node.op == "mul":
            return self._natural(node.inputs["x"])
        if node.op in ("activate", "readout_rows", "rms_norm", "scale", "scale_columns"):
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
