"""GPTQ, AWQ and AutoRound: a matrix is `(code - zero) * scale`, with codes and zeros in 32-bit words.

All store it transposed, as qweight, qzeros and scales. GPTQ packs codes along the inputs, and may add
g_idx, the group of each input. AWQ packs them along the outputs, in an order of its own.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from truestep.backends.quantized import GROUP, Quantized
from truestep.checkpoints.tensors import QuantizedTensor, Scheme, StoredTensor
from truestep.errors import CheckpointError
from truestep.scores import Ints

Layout = Literal["gptq", "gptq_v2", "awq"]

AUTO_ROUND_LAYOUTS: dict[str, Layout] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
}
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs is
# The fields of a quantization_config that change the layout, and the values that are understood.
SUPPORTED: dict[str, dict[str, tuple[object, ...]]] = {
    "gptq": {
        "bits": (4, 8),
        "checkpoint_format": ("gptq", "gptq_v2"),
        "format": ("gptq", "gptq_v2"),
        "is_marlin_format": (False,),
        "pack_dtype": ("int32",),
    },
    "awq": {"bits": (4,), "version": ("gemm",), "format": ("gemm",), "zero_point": (True,)},
    "auto-round": {"bits": (4, 8), "data_type": ("int",), "packing_format": tuple(AUTO_ROUND_LAYOUTS)},
}


def require_supported(fields: Mapping[str, Any], supported: Mapping[str, Sequence[object]], of: str) -> None:
    """A field that is absent or null has its first supported value."""
    for name, values in supported.items():
        value = fields.get(name)
        if value is not None and (value.lower() if isinstance(value, str) else value) not in values:
            raise CheckpointError(
                f"{of} with {name}={value!r:.80} is not supported; supported: {', '.join(map(str, values))}"
            )


@dataclass(frozen=True)
class Packing:
    layout: Layout
    bits: Literal[4, 8]
    group: int  # -1 is a whole row
    symmetric: bool

    @classmethod
    def parse(cls, method: str, fields: Mapping[str, Any]) -> Self:
        fields = {name: x.lower() if isinstance(x, str) else x for name, x in fields.items() if x is not None}
        layout: Layout = "awq" if method == "awq" else "gptq"
        if method == "auto-round":
            fields.setdefault("packing_format", fields.get("backend", "auto_round:auto_gptq"))
        require_supported(fields, SUPPORTED[method], method)
        if method == "auto-round":
            layout = AUTO_ROUND_LAYOUTS[fields["packing_format"]]
        elif "gptq_v2" in (fields.get("checkpoint_format"), fields.get("format")):
            layout = "gptq_v2"
        if layout == "awq":
            require_supported(fields, {"bits": (4,)}, "awq")
        group = fields.get("group_size", 128)
        if type(group) is not int or not (group in (-1, 16) or (group > 0 and group % GROUP == 0)):
            raise CheckpointError(
                f"group_size={group!r:.80} is not supported; supported: -1, 16 and multiples of 32"
            )
        return cls(layout, 8 if fields.get("bits") == 8 else 4, group, fields.get("sym") is True)

    def shapes(self, codes: StoredTensor) -> tuple[tuple[int, int], int, tuple[int, int], tuple[int, int]]:
        """The matrix's shape and its group, then the shapes that its scales and its zeros must have."""
        per_word, (inputs, outputs) = 32 // self.bits, codes.shape
        if self.layout == "awq":
            outputs *= per_word
        else:
            inputs *= per_word
        group = self.group if 0 < self.group < inputs else inputs + -inputs % GROUP
        groups = -(-inputs // group)
        return (outputs, inputs), group, (groups, outputs), (groups, -(-outputs // per_word))

    def unpack(self, words: NDArray[Any]) -> NDArray[np.uint8]:
        numbers = unpack_words(words, self.bits)
        if self.layout == "awq":
            return numbers.reshape(-1, 8)[:, AWQ_PLACES].reshape(len(words), -1)
        return numbers


def unpack_words(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """The numbers in each row's words, from the lowest bits up."""
    numbers = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        numbers = np.stack([numbers & 15, numbers >> 4], axis=-1)
    return numbers.reshape(len(words), -1)


def read_order(groups: StoredTensor | None, group: int) -> Ints | None:
    """With activation order, a group's inputs are scattered. Sorting the columns brings them together."""
    if groups is None:
        return None
    scattered, in_order = groups.read_array("I32"), np.arange(groups.shape[0]) // group
    order = np.argsort(scattered, kind="stable").astype(np.int32)
    if not np.array_equal(scattered[order], in_order):
        raise CheckpointError(f"{groups} does not put {group} inputs in each group")
    return None if np.array_equal(scattered, in_order) else order


class PackedWeights:
    """From a quantization_config. The tensors' names tell which modules were left unquantised."""

    def __init__(self, method: str, config: Mapping[str, Any]) -> None:
        rules = config.get("dynamic") or config.get("extra_config") or {}
        if not isinstance(rules, dict):
            raise CheckpointError(f"its rules for modules must be an object, not {rules!r:.80}")
        # Rules give some modules other settings. Their tensors' shapes tell which, so patterns are not read.
        packings = [Packing.parse(method, config)]
        for pattern, rule in rules.items():
            if isinstance(rule, dict) and not pattern.startswith("-:") and rule.get("bits") not in (16, 32):
                packings.append(Packing.parse(method, {**config, **rule}))
        self._packings = list(dict.fromkeys(packings))
        self.name = packings[0].layout if method == "gptq" else method

    def gather(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """With one weight in place of each module's packed tensors."""
        gathered = dict(tensors)
        for module in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
            codes = gathered.pop(f"{module}.qweight")
            zeros, scales, groups = (
                gathered.pop(f"{module}.{part}", None) for part in ("qzeros", "scales", "g_idx")
            )
            if zeros is None or scales is None:
                raise CheckpointError(f"{codes} needs both {module}.qzeros and {module}.scales")
            if f"{module}.weight" in tensors:
                raise CheckpointError(f"{codes} and {module}.weight are two forms of one tensor")
            gathered[f"{module}.weight"] = self._join(codes, zeros, scales, groups)
        return gathered

    def _join(
        self, codes: StoredTensor, zeros: StoredTensor, scales: StoredTensor, groups: StoredTensor | None
    ) -> "PackedTensor":
        if len(codes.shape) != 2 or 0 in codes.shape:
            raise CheckpointError(f"{codes} has shape {list(codes.shape)}, but a matrix is expected")
        fitting = [each for each in self._packings if each.shapes(codes)[2:] == (scales.shape, zeros.shape)]
        if len({each.shapes(codes) for each in fitting}) > 1:
            raise CheckpointError(f"{scales} fits more than one group_size")
        packing = (fitting or self._packings)[0]
        shape, group, scales_shape, zeros_shape = packing.shapes(codes)
        scales.require_shape(*scales_shape)
        zeros.require_shape(*zeros_shape)
        if groups:
            groups.require_shape(shape[1])
        place = (codes.file, codes.name, packing.layout, shape, codes.offset, codes.nbytes)
        return PackedTensor(*place, packing, group, codes, zeros, scales, groups)


@dataclass(frozen=True)
class PackedTensor(QuantizedTensor):
    packing: Packing
    group: int
    codes: StoredTensor
    zeros: StoredTensor
    scales: StoredTensor
    groups: StoredTensor | None

    @cached_property
    def scheme(self) -> Scheme:
        order = read_order(self.groups, self.group)
        return Scheme(
            bits=self.packing.bits,
            group=self.group,
            scale_bytes=2 if self.scales.dtype == np.float16 else 4,
            has_offsets=bool((self._read_zeros() != self._middle).any()),
            order=None if order is None else order.tobytes(),
        )

    def quantized_groups(self) -> Iterator[Quantized]:
        scheme, order = self.scheme, read_order(self.groups, self.group)
        words, scales = self.codes.read_array("I32"), self.scales.read().T
        offsets = (self._middle - self._read_zeros().astype(np.float32)) * scales
        narrow: NDArray[Any] = scales.astype(f"f{scheme.scale_bytes}")
        for rows in self.spans():
            numbers = self._unpack_rows(words, rows)
            codes = (numbers if order is None else numbers[:, order]) - np.uint8(self._middle)
            yield Quantized(
                bits=scheme.bits,
                group=self.group,
                codes=np.pad(codes.view(np.int8), ((0, 0), (0, -self.shape[1] % self.group))),
                scales=np.ascontiguousarray(narrow[rows]),
                offsets=np.ascontiguousarray(offsets[rows]) if scheme.has_offsets else None,
                order=order,
            )

    @property
    def _middle(self) -> int:
        return 1 << (self.packing.bits - 1)

    def _unpack_rows(self, words: Ints, rows: slice) -> NDArray[np.uint8]:
        if self.packing.layout != "awq":
            return self.packing.unpack(words[:, rows].T)
        first, skipped = divmod(rows.start, 8)
        outputs = self.packing.unpack(words[:, first : -(-rows.stop // 8)])
        return np.ascontiguousarray(outputs[:, skipped : skipped + rows.stop - rows.start].T)

    def _read_zeros(self) -> NDArray[np.uint8]:
        words = self.zeros.read_array("I32")
        if self.packing.layout == "gptq":
            # The first format stores each zero less one. Adding to whole words undoes any borrow too.
            words += 0x11111111 if self.packing.bits == 4 else 0x01010101
        zeros = self.packing.unpack(words).T[: self.shape[0]]
        if self.packing.symmetric and (zeros == zeros[0, 0]).all():
            # Some quantisers, Qwen's among them, subtract nothing, and do not say so.
            return np.full_like(zeros, self._middle)
        return zeros
