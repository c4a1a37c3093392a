"""A case for each op, and for the readout, on the native back end. Each yields named results."""

from dataclasses import replace
from typing import get_args

import numpy as np
from ml_dtypes import bfloat16

from tests.golden.inputs import floats, integers, words
from tests.models.harness import Chunk, make_batch, open_cache
from truestep.backends.batch import ADJUSTMENT, NO_ADAPTER, READOUT, SAMPLE
from truestep.backends.cache import Attention, Recurrence, group_layers
from truestep.backends.protocol import Activation, DeltaWeights, Experts, Head, LowRank, MambaWeights, Rope

WEIGHT_TYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": bfloat16}


def matrix(backend, name, *shape, dtype=bfloat16):
    values = floats(name, *shape, deviation=0.3).astype(dtype)
    return backend.matrix(name, shape, values.dtype, [values])


def batch_of(x, *chunks, **fields):
    chunks = chunks or [Chunk([0] * len(x))]
    return make_batch(*chunks, embedded_rows=np.arange(len(x), dtype=np.int32), embeddings=x, **fields)


def run(backend, op, *inputs, cache=None, chunks=(), **fields):
    """`op` takes `Ops`, then rows for each of the inputs."""
    widths = [x.shape[1] for x in inputs]
    program = backend.compile(lambda ops: op(ops, *ops.split(ops.inputs(sum(widths)), widths)), None, cache)
    return program.run(batch_of(np.hstack(inputs), *chunks, **fields)).hidden


def of_every_size(name, rows, width, smallest=-140, largest=8):
    """Each row has its own power of two, from subnormal numbers up."""
    return np.ldexp(
        floats(name, rows, width), smallest + (largest - smallest) * np.arange(rows)[:, None] // rows
    )


def look_ups(backend):
    batch = make_batch(Chunk(integers("ids", 90, 40).tolist(), position=7))
    for name, dtype in WEIGHT_TYPES.items():
        table = matrix(backend, "table", 90, 37, dtype=dtype)
        yield name, table, batch


def embed(backend):
    for name, table, batch in look_ups(backend):
        yield name, backend.compile(lambda ops, t=table: ops.embed(t), None, None).run(batch).hidden


def embed_positions(backend):
    for name, table, batch in look_ups(backend):
        yield name, backend.compile(lambda ops, t=table: ops.embed_positions(t), None, None).run(batch).hidden


def embed_tokens(backend):
    given = {"embedded_rows": np.int32([3, 4]), "embeddings": floats("given", 2, 5)}
    for name, table, batch in look_ups(backend):
        program = backend.compile(lambda ops, t=table: ops.embed_tokens(t, 7), None, None)
        yield name, program.run(replace(batch, **given)).hidden


def clip(backend):
    yield "all", run(backend, lambda ops, x: ops.clip(x, -0.3, 2), of_every_size("x", 40, 37))


def add_embeddings(backend):
    yield "second part", run(backend, lambda ops, x, _: ops.add_embeddings(x, 1), *floats("x", 2, 9, 37))


def linear(backend):
    """Long enough that a kernel which cut the inputs into blocks would show it."""
    x, add, bias = floats("x", 70, 2100), floats("add", 70, 83), backend.vector(floats("bias", 83))
    for name, dtype in WEIGHT_TYPES.items():
        weight = matrix(backend, "weight", 83, 2100, dtype=dtype)
        yield name, [run(backend, lambda ops, x, w=weight: ops.linear(x, w), x[:n]) for n in (1, 5, 70)]
        yield (
            f"{name}, bias, add",
            run(backend, lambda ops, x, y, w=weight: ops.linear(x, w, bias, y), x, add),
        )
    yield "subnormal", run(backend, lambda ops, x: ops.linear(x, weight), of_every_size("x", 20, 2100))
    backend.set_adapter(0, {"weight": LowRank(floats("down", 5, 2100), floats("up", 83, 5))})
    slots = np.int32([0, NO_ADAPTER] * 35)
    yield (
        "adapter",
        run(backend, lambda ops, x, y: ops.linear(x, weight, bias, y), x, add, adapter_slots=slots),
    )


def add(backend):
    yield "all", run(backend, lambda ops, x, y: ops.add(x, y), *(of_every_size(n, 40, 37) for n in "xy"))


def mul(backend):
    x, y = (of_every_size(name, 40, 37, smallest=-70) for name in "xy")
    for name, factors in {"all": y, "one column": y[:, :1]}.items():
        yield name, run(backend, lambda ops, x, y: ops.mul(x, y), x, factors)


def scale(backend):
    yield "all", run(backend, lambda ops, x: ops.scale(x, 0.1), of_every_size("x", 40, 37))


def route(backend):
    logits = floats("logits", 40, 19)
    logits[:8] = logits[:8].round()  # ties
    for name, whole in {"over the chosen": False, "over all": True}.items():
        yield (
            name,
            [run(backend, lambda ops, x, w=whole, i=i: ops.route(x, 4, not w)[i], logits) for i in (0, 1)],
        )


def experts(backend):
    x, logits, add = floats("x", 40, 37), floats("logits", 40, 19), floats("add", 40, 37)
    logits[:8] = logits[:8].round()  # ties
    for (name, dtype), top_k, renormalize in zip(
        WEIGHT_TYPES.items(), (1, 8, 3), (False, True, False), strict=True
    ):
        spec = Experts(
            gate_up=[matrix(backend, f"gate_up {i}", 42, 37, dtype=dtype) for i in range(19)],
            down=[matrix(backend, f"down {i}", 37, 21, dtype=dtype) for i in range(19)],
            activation="silu",
        )

        def mix(ops, x, logits, y, spec=spec, routing=(top_k, renormalize)):
            return ops.experts(x, *ops.route(logits, *routing), spec, y)

        yield name, run(backend, mix, x, logits, add)


def rms_norm(backend):
    x = of_every_size("x", 40, 1110, smallest=-20)
    for name, group in {"rows": 1110, "heads": 37}.items():
        weight = backend.vector(floats("weight", group))
        yield name, run(backend, lambda ops, x, w=weight: ops.rms_norm(x, w, 1e-6), x)


def layer_norm(backend):
    x = of_every_size("x", 40, 1110, smallest=-20) + np.float32(0.25)
    weight, bias = (backend.vector(floats(name, 1110)) for name in ("weight", "bias"))
    yield "rows", run(backend, lambda ops, x: ops.layer_norm(x, weight, bias, 1e-5), x)


def activate(backend):
    x = np.vstack([of_every_size("x", 20, 501), of_every_size("y", 60, 501, smallest=-4)])
    for name in get_args(Activation):
        plain = run(backend, lambda ops, x, f=name: ops.activate(x, f), x)
        yield name, [plain, run(backend, lambda ops, x, y, f=name: ops.activate(x, f, y), x, x[::-1])]


def rope_of(pairs):
    frequencies = np.abs(of_every_size("frequencies", pairs, 1, smallest=-20, largest=0)).ravel()
    return Rope(frequencies=frequencies, axes=integers("axes", 3, pairs), magnitude=1.1)


def rope_angles(backend):
    for name, stop in {"near": 500, "far": 2_000_000}.items():
        positions, x = integers("positions", stop, 200, 3), floats("x", 200, 1)
        yield name, run(backend, lambda ops, _: ops.rope_angles(rope_of(37)), x, rope_positions=positions)


def rope(backend):
    x = floats("x", 50, 3 * 74)
    for name, pairs in {"whole": 37, "partial": 10}.items():
        yield name, run(backend, lambda ops, x, n=pairs: ops.rope(x, ops.rope_angles(rope_of(n)), 74), x)


def attention(backend):
    """A prompt that crosses a span of positions, then a token after it."""
    for name, cache_type, fields in [
        ("float16 cache", np.float16, {}),
        ("float32 cache", np.float32, {}),
        ("window", np.float16, {"window": 100}),
        ("softcap", np.float16, {"softcap": 3.0}),
        ("wide heads", np.float16, {"heads": 2, "kv_heads": 1, "head_dim": 256}),
        ("bidirectional", np.float16, {"layer": None, "kv_heads": 6}),
    ]:
        spec = Attention(**{"heads": 6, "kv_heads": 2, "head_dim": 20, "scale": 0.3, "layer": 0} | fields)
        counts = {"q": spec.heads, "k": spec.kv_heads, "v": spec.kv_heads}
        inputs = [floats(part, 800, heads * spec.head_dim) for part, heads in counts.items()]
        cache = None
        if spec.layer is not None:
            cache = open_cache(backend, group_layers([spec]), cache_type)

        def attend(ops, q, k, v, spec=spec):
            return ops.attention(q, k, v, spec)

        prompt = run(backend, attend, *(x[:-1] for x in inputs), cache=cache)
        token = run(backend, attend, *(x[-1:] for x in inputs), cache=cache, chunks=[Chunk([0], 799)])
        yield name, [prompt, token]


def concat(backend):
    yield "all", run(backend, lambda ops, x, y: ops.concat(x, y), floats("x", 9, 37), floats("y", 9, 5))


def scale_columns(backend):
    factors = backend.vector(floats("factors", 37))
    yield "all", run(backend, lambda ops, x: ops.scale_columns(x, factors), of_every_size("x", 40, 37))


def linear_by_head(backend):
    weights = [matrix(backend, f"head {head}", 21, 37) for head in range(3)]
    x = floats("x", 40, 3 * 37)
    yield "all", [run(backend, lambda ops, x: ops.linear_by_head(x, weights), x[:n]) for n in (1, 40)]


def sigmoid_route(backend):
    logits, bias = floats("logits", 40, 24), backend.vector(floats("bias", 24).round() / np.float32(4))
    logits[:8] = logits[:8].round()  # ties
    for name, options in {"one group": (5, 1, 1, False), "best groups": (4, 6, 2, True)}.items():
        yield (
            name,
            run(backend, lambda ops, x, o=options: ops.concat(*ops.sigmoid_route(x, bias, *o)), logits),
        )


def gather(backend):
    values = backend.vector(floats("values", 19))
    yield "all", run(backend, lambda ops, x: ops.gather(values, ops.route(x, 3, True)[0]), floats("x", 9, 19))


def causal_conv(backend):
    spec, taps = Recurrence.of_convolution(37, taps=3, layer=0), backend.vector(floats("taps", 37 * 3))
    cache = open_cache(backend, group_layers([spec]))
    yield "all", run(backend, lambda ops, x: ops.causal_conv(x, taps, spec), floats("x", 40, 37), cache=cache)


def mamba(backend):
    spec = Recurrence(key_heads=2, value_heads=4, key_dim=20, value_dim=37, taps=4, layer=0)
    lengths = {"convolution": spec.channels * spec.taps, "convolution_bias": spec.channels}
    lengths |= dict.fromkeys(("log_rate", "step_bias", "skip"), 4)
    weights = MambaWeights(**{name: backend.vector(floats(name, length)) for name, length in lengths.items()})
    inputs, cache = (
        (floats("x", 40, spec.channels), floats("steps", 40, 4)),
        open_cache(backend, group_layers([spec])),
    )
    yield "all", run(backend, lambda ops, x, steps: ops.mamba(x, steps, weights, spec), *inputs, cache=cache)


def delta_net(backend):
    spec = Recurrence(key_heads=2, value_heads=4, key_dim=20, value_dim=37, taps=4, layer=0)
    weights = DeltaWeights(
        convolution=backend.vector(floats("convolution", spec.channels * spec.taps)),
        log_rate=backend.vector(floats("rate", 4) - np.float32(2)),
        step_bias=backend.vector(floats("step", 4)),
    )
    cache = open_cache(backend, group_layers([spec]))
    inputs = (
        floats("qkv", 80, spec.channels),
        floats("a", 80, 4, deviation=9),
        floats("b", 80, 4, deviation=3),
    )
    yield "prompt", run(backend, lambda ops, *x: ops.delta_net(*x, weights, spec), *inputs, cache=cache)


def readout(backend):
    """Over a vocabulary of a real size. Sampling has many rows, since each shows only a token."""
    vocabulary, rows = 50021, 96
    weight, bias = matrix(backend, "head", vocabulary, 21), backend.vector(floats("bias", vocabulary))
    adjustments = np.zeros(5000, ADJUSTMENT)
    adjustments["token"], adjustments["offset"] = np.arange(5000) * 10, floats("offsets", 5000)
    adjustments["penalty"] = 1.3
    masks = words("masks", np.uint32, rows, -(-vocabulary // 32))
    masks[:, -1] = 0

    def read(head, batch_fields=None, **settings):
        readouts = np.zeros(rows, READOUT)
        usual = {"key": words("keys", np.uint64, rows), "target": SAMPLE, "top_logprobs": 5}
        for field, value in (
            usual | {"score_temperature": 1, "temperature": 1, "top_p": 1} | settings
        ).items():
            readouts[field] = value
        batch = batch_of(
            floats("x", rows, 21, deviation=2),
            readouts=readouts,
            adjustments=adjustments,
            **batch_fields or {},
        )
        return backend.compile(lambda ops: ops.inputs(21), head, None).run(batch).scores

    plain = Head(weight)
    yield "scores", read(plain, target=integers("targets", vocabulary, rows), score_temperature=0.7)
    yield "bias, softcap", read(Head(weight, bias, 5.0), temperature=0)
    yield "temperature", read(plain, temperature=1.3)
    yield "top_k", read(plain, top_k=40)
    yield "top_p", read(plain, top_p=0.6, temperature=0.8)
    yield "min_p", read(plain, min_p=0.05)
    yield "every filter", read(plain, top_k=300, top_p=0.8, min_p=0.01)
    yield "adjustments", read(plain, adjustments_end=len(adjustments))
    yield "masks", read(plain, {"masked_readouts": np.arange(rows, dtype=np.int32), "masks": masks})


OPS = [
    *(embed, embed_positions, add_embeddings, linear, add, mul, scale, route, experts),
    *(rms_norm, layer_norm, activate),
    *(rope_angles, rope, attention, delta_net, readout),
    *(concat, scale_columns, linear_by_head, sigmoid_route, gather, causal_conv, mamba),
    *(embed_tokens, clip),
]
