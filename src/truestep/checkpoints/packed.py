"""GPTQ and AWQ: a matrix is `(code - zero) * scale`, with codes and zeros packed into 32-bit words.

Both store it transposed, as qweight, qzeros and scales. GPTQ packs codes along the inputs, and may add
g_idx, the group of each input. AWQ packs them along the outputs, in an order of its own.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from truestep.backends.quantized import GROUP, Quantized
from truestep.checkpoints.tensors import QuantizedTensor, Scheme, StoredTensor
from truestep.errors import CheckpointError
from truestep.scores import Ints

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
}


@dataclass(frozen=True)
class Packing:
    layout: Literal["gptq", "gptq_v2", "awq"]
    bits: Literal[4, 8]
    group: int  # -1 is a whole row

    @classmethod
    def parse(cls, config: Any, model: str) -> Self:
        """From a quantization_config. The tensors' names tell which modules were left unquantised."""

        def refuse(what: str, supported: str) -> CheckpointError:
            return CheckpointError(
                f"{what} in the quantization_config of {model} is not supported; supported: {supported}"
            )

        given = config if isinstance(config, dict) else {"quant_method": config}
        fields = {"bits": 4, "group_size": 128} | {
            name: value.lower() if isinstance(value, str) else value
            for name, value in given.items()
            if value is not None
        }
        method = str(fields.get("quant_method"))
        if method not in SUPPORTED:
            raise refuse(f"quant_method={method!r}", ", ".join(SUPPORTED))
        for name, values in SUPPORTED[method].items():
            if fields.get(name, values[0]) not in values:
                raise refuse(f"{method} with {name}={fields[name]!r}", ", ".join(map(str, values)))
        group = fields["group_size"]
        if type(group) is not int or not (group in (-1, 16) or (group > 0 and group % GROUP == 0)):
            raise refuse(f"group_size={group!r}", "-1, 16 and multiples of 32")
        rules = fields.get("dynamic", {})
        if not isinstance(rules, dict) or not all(rule.startswith("-:") for rule in rules):
            raise refuse(f"dynamic={rules!r}", "rules that leave modules out ('-:')")
        second = "gptq_v2" in (fields.get("checkpoint_format"), fields.get("format"))
        layout: Any = "gptq_v2" if second else method
        return cls(layout, 4 if fields["bits"] == 4 else 8, group)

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
        per_word = 32 // self.bits
        inputs, outputs = codes.shape
        inputs, outputs = (
            (inputs, outputs * per_word) if self.layout == "awq" else (inputs * per_word, outputs)
        )
        group = self.group if 0 < self.group < inputs else inputs + -inputs % GROUP
        scales.require_shape(-(-inputs // group), outputs)
        zeros.require_shape(scales.shape[0], -(-outputs // per_word))
        if groups:
            groups.require_shape(inputs)
        place = (codes.file, codes.name, self.layout, (outputs, inputs), codes.offset, codes.nbytes)
        return PackedTensor(*place, self, group, codes, zeros, scales, groups)

    def unpack(self, words: NDArray[Any]) -> NDArray[np.uint8]:
        """The numbers in each row's words."""
        numbers = np.ascontiguousarray(words).view(np.uint8)
        if self.bits == 4:
            numbers = np.stack([numbers & 15, numbers >> 4], axis=-1)
        if self.layout == "awq":
            numbers = numbers.reshape(-1, 8)[:, AWQ_PLACES]
        return numbers.reshape(len(words), -1)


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
        order = self._read_order()
        return Scheme(
            bits=self.packing.bits,
            group=self.group,
            scale_bytes=2 if self.scales.dtype == np.float16 else 4,
            has_offsets=bool((self._read_zeros() != self._middle).any()),
            order=None if order is None else order.tobytes(),
        )

    def quantized_groups(self) -> Iterator[Quantized]:
        scheme, order = self.scheme, self._read_order()
        words, scales = self.codes.read_words(), self.scales.read().T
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
        words = self.zeros.read_words()
        if self.packing.layout == "gptq":
            # The first format stores each zero less one. Adding to whole words undoes any borrow too.
            words += 0x11111111 if self.packing.bits == 4 else 0x01010101
        return self.packing.unpack(words).T[: self.shape[0]]

    def _read_order(self) -> Ints | None:
        """With desc_act, a group's inputs are scattered. Sorting the columns brings them together."""
        if self.groups is None:
            return None
        groups, in_order = self.groups.read_words(), np.arange(self.shape[1]) // self.group
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], in_order):
            raise CheckpointError(f"{self.groups} does not put {self.group} inputs in each group")
        return None if np.array_equal(groups, in_order) else order
