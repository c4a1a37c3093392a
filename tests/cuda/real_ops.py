"""Each op of a real model as a small program that compiles to the same kernels, and can be checked.

Whatever a kernel is specialised on stays real, such as heads and experts. Only the matrices shrink.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from unittest.mock import patch

import numpy as np
from ml_dtypes import float8_e4m3fn

from tests.cuda.quantized import exact, weights_in
from tests.cuda.real_models import Mode
from tests.cuda.support import ON_GPU, given, make_cache, normal
from tests.models.harness import Chunk, make_batch
from truestep.backends.batch import ADJUSTMENT, SAMPLE
from truestep.backends.cuda import weights
from truestep.backends.cuda.kernels.linear import FEW_ROWS, SOME_ROWS, Tiling
from truestep.backends.protocol import DeltaWeights, Experts, Head, LowRank, Rope

OUTPUTS = 80  # more than one tile


@dataclass(frozen=True)
class Case:
    """`make(backend, mode, *shape)` gives a program and its batches."""

    make: Callable
    mode: Mode
    shape: tuple
    tile_rows: int = 0  # if given, the products take the tile for this many rows, whatever they have

    def run(self, backend):
        tiling = Tiling.of
        forced = patch.object(Tiling, "of", lambda _, *others: tiling(self.tile_rows, *others))
        with (
            forced if self.tile_rows else nullcontext(),
            nullcontext() if ON_GPU else patch.object(weights, "has_fp8", lambda device: True),
        ):
            program, batches = self.make(backend, self.mode, *self.shape)
            return [program.run(batch) for batch in batches]


def cases_of(model):
    mode, graph = model.mode, model.graph
    plain = Mode(mode.dtype)
    products = replace(mode, cache=None)
    cases = [Case(sampling, Mode(), (model.head.weight.shape[0],))]
    cases.append(Case(product, replace(products, form=mode.form_of("lm_head")), (0, True)))
    for node in graph.nodes:
        arguments = node.arguments
        if node.op == "embed":
            cases.append(Case(look_up, replace(plain, form=mode.form_of("embed_tokens")), ()))
        elif node.op == "linear":
            own = replace(products, form=mode.form_of(arguments["weight"].name))
            cases.append(Case(product, own, (node.inputs["x"].width % 128, False)))
        elif node.op in ("rms_norm", "add_and_norm"):
            shape = node.inputs["x"].width, len(arguments["weight"]), node.op == "add_and_norm"
            cases.append(Case(norm, plain, shape))
        elif node.op == "activate":
            cases.append(Case(activation, plain, (arguments["function"], "times" in node.inputs)))
        elif node.op == "attention":
            extras = node.inputs["angles"].width // 2, "norms" in arguments, arguments["sinks"] is not None
            own = replace(mode, form=None, adapted=False)
            cases.append(Case(attention, own, (replace(arguments["spec"], layer=0), *extras)))
        elif node.op == "delta_net":
            cases.append(Case(delta_net, plain, (replace(arguments["spec"], layer=0),)))
        elif node.op == "experts":
            real, router = arguments["experts"], graph.makers[node.inputs["chosen"]].arguments
            shape = len(real.down), router["top_k"], router["renormalize"], node.inputs["x"].width % 128
            shape += real.activation, real.clamp, bool(real.down_biases)
            cases += [Case(experts, products, shape, rows) for rows in (1, FEW_ROWS + 1, SOME_ROWS + 1)]
    return list(dict.fromkeys(cases))


def _rows(x, mode):
    """With adapters, the rows take two of them and none in turn."""
    batch = given(x, *(Chunk([0] * len(run)) for run in np.array_split(x, -(-len(x) // 500))))
    slots = np.arange(len(x), dtype=np.int32) % 3 - 1
    return replace(batch, adapter_slots=slots[::-1].copy()) if mode.adapted else batch


def _adapt(backend, mode, matrices):
    for slot, rank in enumerate([8, 40] if mode.adapted else []):
        changes = {
            x.name: LowRank(
                exact(rank, x.shape[1], scale=x.shape[1] ** -0.5), exact(x.shape[0], rank, scale=0.1)
            )
            for x in matrices
        }
        backend.set_adapter(slot, changes)


def look_up(backend, mode):
    table = weights_in(mode.form, backend, "table", OUTPUTS, 384)
    return backend.compile(lambda ops: ops.embed(table), None, None), [make_batch(Chunk([79, 0, *range(20)]))]


def product(backend, mode, odd_inputs, is_head):
    inputs, outputs = 1024 + odd_inputs, 304 if is_head else OUTPUTS  # enough inputs to be split
    weight = weights_in(mode.form, backend, "weight", outputs, inputs)
    _adapt(backend, mode, [weight])
    batches = []
    for rows in (3, FEW_ROWS + 1, *([] if is_head else [weights.PACKED_ROWS + 1])):
        x = (normal(rows, inputs) * 64).astype(float8_e4m3fn).astype(np.float32)
        x[:, 0] = 448  # so rounding a row to FP8 changes nothing
        batches.append(_rows(x / 64, mode))
    if is_head:
        return backend.compile(lambda ops: ops.inputs(inputs), Head(weight), None), batches
    return backend.compile(lambda ops: ops.linear(ops.inputs(inputs), weight), None, None), batches


def norm(backend, mode, width, group, added):
    weight = backend.vector(normal(group))

    def forward(ops):
        x, y = ops.split(ops.inputs(2 * width), [width, width])
        return ops.rms_norm(ops.add(x, y) if added else x, weight, 1e-6)

    return backend.compile(forward, None, None), [_rows(exact(3, 2 * width), mode)]


def activation(backend, mode, function, gated):
    def forward(ops):
        x, y = ops.split(ops.inputs(2080), [1040, 1040])
        return ops.activate(x, function, y if gated else None)

    return backend.compile(forward, None, None), [_rows(exact(2, 2080, scale=2), mode)]


def attention(backend, mode, spec, pairs, normed, has_sinks):
    widths = [count * spec.head_dim for count in (spec.heads, spec.kv_heads, spec.kv_heads)]
    rope = Rope(frequencies=np.geomspace(1, 1e-4, pairs, dtype=np.float32), axes=np.zeros(pairs, np.int32))
    norms = [backend.vector(1 + normal(spec.head_dim, seed=seed, scale=0.1)) for seed in range(2)]
    sinks = backend.vector(normal(spec.heads) + 2) if has_sinks else None

    def forward(ops):
        q, k, v = ops.split(ops.inputs(sum(widths)), widths)
        if normed:
            q, k = ops.rms_norm(q, norms[0], 1e-6), ops.rms_norm(k, norms[1], 1e-6)
        angles = ops.rope_angles(rope)
        q, k = ops.rope(q, angles, spec.head_dim), ops.rope(k, angles, spec.head_dim)
        return ops.attention(q, k, v, spec, sinks)

    steps = [[Chunk([0] * 135)], [Chunk([0] * 2, 135)]]  # the second is split
    batches = [given(exact(len(chunks[0].ids), sum(widths)), *chunks) for chunks in steps]
    return backend.compile(forward, None, make_cache(backend, [spec], mode.cache or mode.dtype)), batches


def delta_net(backend, mode, spec):
    heads, widths = spec.value_heads, [spec.channels, spec.value_heads, spec.value_heads]
    own = DeltaWeights(
        convolution=backend.vector(normal(spec.channels * spec.taps)),
        log_rate=backend.vector(normal(heads) - 2),
        step_bias=backend.vector(normal(heads, seed=1)),
    )

    def forward(ops):
        return ops.delta_net(*ops.split(ops.inputs(sum(widths)), widths), own, spec)

    batches = [given(exact(rows, sum(widths)), Chunk([0] * rows, at)) for at, rows in ((0, 40), (40, 1))]
    return backend.compile(forward, None, make_cache(backend, [spec])), batches


def experts(backend, mode, count, top_k, renormalize, odd_inputs, function, clamp, biased):
    width = (256 if mode.form == "fp8 by block" else 128) + odd_inputs  # one block would be a scale by row
    gate_up, down = (
        [weights_in(mode.form, backend, f"{name}{index}", outputs, width, index) for index in range(count)]
        for name, outputs in (("in", 2 * width), ("out", width))
    )
    own = Experts(gate_up=gate_up, down=down, activation=function, clamp=clamp)
    if biased:
        biases = ([backend.vector(normal(n * width, seed=seed)) for seed in range(count)] for n in (2, 1))
        own = replace(own, gate_up_biases=next(biases), down_biases=next(biases))
    _adapt(backend, mode, [*gate_up[1:], *down[:-1]])

    def forward(ops):
        x, logits = ops.split(ops.inputs(width + count), [width, count])
        return ops.experts(x, *ops.route(logits, top_k, renormalize), own)

    x = exact(300 if ON_GPU else 2, width + count)
    x[:, [width, -1]] = 4  # every row chooses the first expert and the last
    return backend.compile(forward, None, None), [_rows(x, mode)]


def sampling(backend, mode, vocab):
    logits = exact(2, vocab, scale=3)
    weight = backend.matrix("head", (vocab, 2), np.float32, [logits.T])
    banned = np.array([(logits[0].argmax(), 1, -np.inf)], ADJUSTMENT)
    batch = given(np.eye(2, dtype=np.float32), Chunk([0, 0]), adjustments=banned)
    batch.readouts[["key", "target", "top_logprobs", "adjustments_end"]] = 7, SAMPLE, 2, 1
    batch.readouts[["temperature", "top_k", "top_p"]][1] = 2, 50, 0.8
    return backend.compile(lambda ops: ops.inputs(2), Head(weight), None), [batch]
