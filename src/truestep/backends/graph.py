"""A model's `forward`, traced once into a list of ops over typed rows.

`Ops` (protocol.py) builds the graph and checks its shapes. Each back end then rewrites it with passes of its
own, such as fusion or sharding, and runs the result.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any


@dataclass(frozen=True)
class Rows:
    """Stands for activations: a row for each token of a step, or for each of its readouts."""

    number: int  # unique in its graph
    width: int
    readout: bool = False


@dataclass(frozen=True, eq=False)
class Node:
    """One op. Its arguments have the names and the order of its parameters in `Ops`."""

    op: str
    arguments: dict[str, Any]  # rows, weights and settings
    outputs: Sequence[Rows]
    scope: str = ""

    @cached_property
    def inputs(self) -> dict[str, Rows]:
        return {name: value for name, value in self.arguments.items() if isinstance(value, Rows)}

    @property
    def label(self) -> str:
        """For reports of NaN and Inf."""
        return f"{self.op} in {self.scope}" if self.scope else self.op

    def with_arguments(self, **arguments: object) -> "Node":
        return replace(self, arguments=self.arguments | arguments)


# A node that does the work of another and of some earlier ones, and those earlier ones.
Fusion = tuple[Node, Sequence[Node]]


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: Sequence[Node]  # in the order in which they run
    output: Rows

    @cached_property
    def makers(self) -> dict[Rows, Node]:
        return {rows: node for node in self.nodes for rows in node.outputs}

    @cached_property
    def readers(self) -> dict[Rows, list[Node]]:
        """In order, and once for each argument."""
        readers: dict[Rows, list[Node]] = {rows: [] for rows in self.makers}
        for node in self.nodes:
            for rows in node.inputs.values():
                readers[rows].append(node)
        return readers

    @cached_property
    def dead_after(self) -> dict[Node, list[Rows]]:
        """Liveness: for each node in order, the rows that nothing needs once it has run."""
        dead: dict[Node, list[Rows]] = {node: [] for node in self.nodes}
        for rows, readers in self.readers.items():
            if rows != self.output:
                dead[readers[-1] if readers else self.makers[rows]].append(rows)
        return dead

    def unused_numbers(self) -> Iterator[int]:
        """For the rows that a pass adds."""
        return count(1 + max(rows.number for rows in self.makers))

    def fusable_maker(self, rows: Rows, op: str) -> Node | None:
        """The node that makes these rows, if it is that op, and they are read only once."""
        maker = self.makers[rows]
        return maker if maker.op == op and len(self.readers[rows]) == 1 and rows != self.output else None

    def fuse(self, rule: Callable[["Graph", Node], Fusion | None]) -> "Graph":
        """Applies the rule to each node. A fused node runs where the last of its parts did."""
        nodes = {node: node for node in self.nodes}
        for node in self.nodes:
            if fusion := rule(self, node):
                nodes[node], absorbed = fusion
                for earlier in absorbed:
                    del nodes[earlier]
        return Graph(list(nodes.values()), self.output)
