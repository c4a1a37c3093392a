"""How one op runs on several ranks, given the columns of its result that each is to have."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from truestep.backends.parallel import shares
from truestep.backends.parallel.messages import Held, HostVector, Joined, Sum
from truestep.backends.parallel.shares import Shares, whole, widen
from truestep.backends.parallel.trace import Call, Value
from truestep.backends.parallel.weights import LazyMatrix, Loaded, Loader
from truestep.backends.protocol import DeltaWeights, Experts, Vector
from truestep.errors import ConfigError


@dataclass(frozen=True, eq=False)
class Placement:
    gives: Sequence[Shares]  # for each output; maybe not what was wanted
    needs: Mapping[str, Shares] = field(default_factory=dict)  # by parameter; other rows are needed whole
    constants: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # those that change, for each rank


class Placer:
    """Each rule is named after its op. Placing an op loads its matrices."""

    def __init__(self, calls: Sequence[Call], loader: Loader) -> None:
        self._makers = {value: call for call in calls for value in call.outputs}
        self._loader = loader
        self._ranks = loader.ranks

    def place(self, call: Call, wanted: Sequence[Shares]) -> Placement:
        rule: Callable[..., Placement] | None = getattr(self, call.op, None)
        return rule(call, *wanted) if rule else Placement([self._whole(x) for x in call.outputs])

    def embed(self, call: Call, wanted: Shares) -> Placement:
        """A rank gives zeros for the tokens that it does not hold."""
        table = load_vocabulary(self._loader, call.constants["table"])
        parts = [Joined(table.held, Sum(), int(rows.argmax())) for rows in table.cut.outputs]
        tables = [table.held] * self._ranks if table.cut.outputs.all() else parts
        return Placement([self._whole(*call.outputs)], {}, {"table": tables})

    def embed_positions(self, call: Call, wanted: Shares) -> Placement:
        table = self._loader.load(call.constants["table"]).held
        return Placement([self._whole(*call.outputs)], {}, {"table": [table] * self._ranks})

    def linear(self, call: Call, wanted: Shares) -> Placement:
        """A matrix is cut by outputs on the way into attention or an activation, and by inputs after it."""
        weight, bias = call.constants["weight"], call.constants["bias"]
        if wanted.all():
            loaded = self._loader.load(weight, inputs=self._natural(call.rows["x"]))
        else:
            loaded = self._loader.load(weight, outputs=wanted)
        outputs = loaded.cut.outputs
        constants: dict[str, Sequence[Any]] = {"weight": [_summed(loaded)] * self._ranks}
        if bias is not None:
            constants["bias"] = _cut_vector(bias, outputs)
        return Placement([outputs], {"x": loaded.cut.inputs, "add": outputs}, constants)

    def experts(self, call: Call, wanted: Shares) -> Placement:
        """Every rank has a share of every expert, so their loads are equal wherever the rows are routed."""
        experts: Experts = call.constants["experts"]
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
        return Placement([self._whole(*call.outputs)], {}, constants)

    def attention(self, call: Call, wanted: Shares) -> Placement:
        spec = call.constants["spec"]
        q, kv = (widen(heads, spec.head_dim) for heads in shares.attention_heads(spec, self._ranks))
        return Placement([q], {"q": q, "k": kv, "v": kv}, {"spec": shares.attention_specs(spec, self._ranks)})

    def delta_net(self, call: Call, wanted: Shares) -> Placement:
        spec, weights = call.constants["spec"], call.constants["weights"]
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

    def split(self, call: Call, *wanted: Shares) -> Placement:
        widths = np.transpose([part.sum(axis=1) for part in wanted]).tolist()
        return Placement(wanted, {"x": np.hstack(wanted)}, {"widths": widths})

    def rms_norm(self, call: Call, wanted: Shares) -> Placement:
        return self._in_groups(call, wanted, len(call.constants["weight"].values))

    def rope(self, call: Call, wanted: Shares) -> Placement:
        return self._in_groups(call, wanted, call.constants["head_dim"])

    def _by_column(self, call: Call, wanted: Shares) -> Placement:
        return Placement([wanted], dict.fromkeys(call.rows, wanted))

    activate = add = scale = readout_rows = _by_column

    def _in_groups(self, call: Call, wanted: Shares, group: int) -> Placement:
        columns = wanted if shares.keeps_groups(wanted, group) else self._whole(*call.outputs)
        return Placement([columns], {"x": columns})

    def _natural(self, value: Value) -> Shares:
        """The shares in which the ranks can make these rows without hearing from each other."""
        call = self._makers[value]
        if call.op in ("attention", "delta_net"):
            return self.place(call, [self._whole(value)]).gives[0]
        if call.op in ("activate", "readout_rows", "rms_norm", "scale"):
            for columns in map(self._natural, call.rows.values()):
                if not columns.all():
                    return columns
        return shares.evenly(value.width, self._ranks) if call.op == "activate" else self._whole(value)

    def _whole(self, value: Value) -> Shares:
        return whole(value.width, self._ranks)


def load_vocabulary(loader: Loader, matrix: LazyMatrix) -> Loaded:
    """A table or a head, which may be one matrix: each rank has a run of the tokens."""
    return loader.load(matrix, outputs=shares.evenly(matrix.shape[0], loader.ranks))


def _summed(matrix: Loaded) -> Held | Joined:
    """The back end adds a bias or a residual after the sum, and so once."""
    return matrix.held if matrix.cut.inputs.all() else Joined(matrix.held, Sum())


def _cut_vector(vector: HostVector, columns: Shares) -> list[Vector]:
    """Each column may have several values."""
    values = vector.values
    by_column = values.reshape(columns.shape[1], -1)
    return [Vector(HostVector(by_column[own].reshape(-1, *values.shape[1:]))) for own in columns]
