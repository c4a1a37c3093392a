"""Passes over a model's graph that let one kernel do the work of several ops."""

from dataclasses import replace

from truestep.backends.cuda.kernels.rowwise import HeadNorms
from truestep.backends.graph import Fusion, Graph, Node, Rows


def fuse(graph: Graph) -> Graph:
    graph = _list_pairs_while_routing(_separate_residuals(graph)).fuse(_fuse_add_into_norm)
    return graph.fuse(_fuse_rope_into_attention).fuse(_fuse_head_norms_into_attention)


def _separate_residuals(graph: Graph) -> Graph:
    """No product's kernel adds the residual, so that sum becomes an op of its own."""
    nodes, numbers = [], graph.unused_numbers()
    for node in graph.nodes:
        if residual := node.inputs.get("add"):
            product = replace(node.outputs[0], number=next(numbers))
            nodes.append(replace(node.with_arguments(add=None), outputs=[product]))
            nodes.append(Node("add", {"x": product, "y": residual}, node.outputs, node.scope))
        else:
            nodes.append(node)
    return Graph(nodes, graph.output)


def _fuse_add_into_norm(graph: Graph, node: Node) -> Fusion | None:
    """The norm gives the sum too, so it need only be the first to read it."""
    if node.op not in ("rms_norm", "layer_norm"):
        return None
    total = node.inputs["x"]
    add = graph.makers[total]
    if add.op != "add" or graph.readers[total][0] is not node:
        return None
    return Node("add_and_norm", node.arguments | add.arguments, [total, *node.outputs], node.scope), [add]


def _fuse_rope_into_attention(graph: Graph, node: Node) -> Fusion | None:
    """The kernel that writes the cache rotates queries and keys as it reads them."""
    if node.op != "attention" or node.arguments["spec"].layer is None:
        return None
    q, k = (graph.fusable_maker(node.inputs[name], "rope") for name in ("q", "k"))
    if not (q and k) or q.inputs["angles"] != k.inputs["angles"]:
        return None
    if not q.arguments["head_dim"] == k.arguments["head_dim"] == node.arguments["spec"].head_dim:
        return None
    return node.with_arguments(q=q.inputs["x"], k=k.inputs["x"], angles=q.inputs["angles"]), [q, k]


def _fuse_head_norms_into_attention(graph: Graph, node: Node) -> Fusion | None:
    """The same kernel normalises each head before it rotates it."""
    if node.op != "attention" or node.arguments["spec"].layer is None:
        return None
    q, k = (graph.fusable_maker(node.inputs[name], "rms_norm") for name in ("q", "k"))
    if not (q and k) or q.arguments["eps"] != k.arguments["eps"]:
        return None
    norms = HeadNorms(q.arguments["weight"], k.arguments["weight"], q.arguments["eps"])
    if not len(norms.q) == len(norms.k) == node.arguments["spec"].head_dim:
        return None
    return node.with_arguments(q=q.inputs["x"], k=k.inputs["x"], norms=norms), [q, k]


def _list_pairs_while_routing(graph: Graph) -> Graph:
    """A router's kernel also lists each expert's pairs, which become its third output."""
    nodes, numbers = [], graph.unused_numbers()
    lists: dict[Rows, Rows] = {}  # by the chosen experts
    for node in graph.nodes:
        if node.op in ("route", "sigmoid_route"):
            lists[node.outputs[0]] = pairs = replace(node.outputs[0], number=next(numbers))
            nodes.append(replace(node, op="route_and_list", outputs=[*node.outputs, pairs]))
        elif node.op == "experts":
            nodes.append(node.with_arguments(pairs=lists.get(node.inputs["chosen"])))
        else:
            nodes.append(node)
    return Graph(nodes, graph.output)
