"""FP8, MXFP4, NVFP4 and compressed-tensors: codes as `[outputs, inputs]`, with their scales beside them.

A checkpoint may mix these, so each module's form is told by its own tensors' names and types. The config is
only checked for what would change their meaning.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from truestep.backends.formats import (
    BLOCK_FORMATS,
    INT4_ZERO,
    NVFP4,
    BlockFormat,
    Blocks,
    Bytes,
    QuantizedRows,
    int4_zero_blocks,
    nvfp4_blocks,
)
from truestep.backends.quantized import GROUP, Quantized
from truestep.checkpoints.naming import FUSED_EXPERTS
from truestep.checkpoints.packed import read_order, require_supported, unpack_words
from truestep.checkpoints.tensors import FLOAT_TYPES, QuantizedTensor, Rows, Scheme, StoredTensor
from truestep.errors import CheckpointError
from truestep.scores import Floats

MODELOPT_ALGORITHMS = ("fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4", "mixed_precision")
COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
# The fields of a quantization_config that change the layout, and the values that are understood.
SUPPORTED: dict[str, dict[str, tuple[object, ...]]] = {
    "fp8": {"fmt": ("e4m3", "float8_e4m3fn")},
    "compressed-tensors": {"format": COMPRESSED_FORMATS, "transform_config": ({},)},
    "modelopt": {"quant_algo": MODELOPT_ALGORITHMS},
    "mxfp4": {},
}
# For rounding activations and the cache to a few bits, which we do not do.
ACTIVATION_PARTS = {
    *("input_scale", "input_global_scale", "input_zero_point", "activation_scale"),
    *("output_scale", "output_zero_point", "q_scale", "k_scale", "v_scale", "kv_scale"),
}
ACTIVATION_PARTS |= {f"{stack}_{part}" for stack in FUSED_EXPERTS for part in ACTIVATION_PARTS}
EXPONENT_TYPES = ("U8", "F8_E8M0")  # of scales that are powers of two
ROW_GROUP = 128  # a row's one scale is repeated this often, so that ranks can share out its inputs


class ScaledWeights:
    def __init__(self, method: str, config: Mapping[str, Any]) -> None:
        self.name = method
        require_supported(config, SUPPORTED[method], method)
        blocks = [config.get("weight_block_size")]
        for group in _objects(config, "config_groups"):
            require_supported(group, {"format": COMPRESSED_FORMATS}, method)
            weights = _object(group, "weights")
            require_supported(weights, {"num_bits": (4, 8), "type": ("int", "float")}, method)
            blocks.append(weights.get("block_structure"))
        for layer in _objects(config, "quantized_layers"):
            require_supported(layer, SUPPORTED["modelopt"], method)
        require_supported(_object(config, "sparsity_config"), {"format": ("dense",)}, "sparsity_config")
        self._blocks: list[list[int]] = [block for block in blocks if block is not None]
        for block in self._blocks:
            if not (
                isinstance(block, list) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)
            ):
                raise CheckpointError(f"a block must be two sizes, not {block!r:.80}")

    def gather(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """With one weight in place of each module's codes and scales."""
        rest = {name: x for name, x in tensors.items() if name.rpartition(".")[2] not in ACTIVATION_PARTS}
        for name, codes in tensors.items():
            module, _, part = name.rpartition(".")
            if part.endswith("_blocks"):  # gpt-oss keeps all of a layer's experts in one tensor
                stem = name.removesuffix("_blocks")
                rest[stem] = _fp4_stack(rest.pop(name), _take(rest, codes, f"{stem}_scales"))
            elif part in FUSED_EXPERTS and codes.type_name == "F8_E4M3":
                rest[name] = Fp8Stack.of(codes, _take(rest, codes, f"{name}_scale_inv"), self._blocks)
            elif part == "weight_packed" or (part == "weight" and codes.type_name not in FLOAT_TYPES):
                del rest[name]
                if f"{module}.weight" in rest:
                    raise CheckpointError(f"{codes} and {module}.weight are two forms of one tensor")
                rest[f"{module}.weight"] = self._join(rest, module, codes)
        return rest

    def _join(self, rest: dict[str, StoredTensor], module: str, codes: StoredTensor) -> StoredTensor:
        if len(codes.shape) != 2 or 0 in codes.shape:
            raise CheckpointError(f"{codes} has shape {list(codes.shape)}, but a matrix is expected")
        codes.require_type("F8_E4M3", "I8", "I32", "U8")
        # Whatever its name says, `weight_scale_inv` multiplies the codes too.
        scales = _take(rest, codes, f"{module}.weight_scale", f"{module}.weight_scale_inv")
        if codes.type_name == "U8":
            if scales.type_name in EXPONENT_TYPES:
                return Fp4Tensor.of(codes, scales, None)
            factor = _take(rest, codes, f"{module}.weight_global_scale", f"{module}.weight_scale_2")
            return Fp4Tensor.of(codes, scales, factor)
        (outputs, inputs), bits = codes.shape, 8
        if codes.type_name == "I32":
            inputs, bits = _packed_inputs(codes, _take(rest, codes, f"{module}.weight_shape"))
        zeros = groups = None
        if codes.type_name != "F8_E4M3":
            zeros, groups = (rest.pop(f"{module}.weight_{part}", None) for part in ("zero_point", "g_idx"))
        if groups:
            groups.require_shape(inputs)
        name = "FP8" if codes.type_name == "F8_E4M3" else f"INT{bits}"
        place = (codes.file, codes.name, name, (outputs, inputs), codes.offset, codes.nbytes)
        block = _find_block(scales, outputs, inputs, self._blocks)
        return ScaledTensor(*place, 4 if bits == 4 else 8, block, codes, scales, zeros, groups)


@dataclass(frozen=True)
class ScaledTensor(QuantizedTensor):
    """FP8, or integers. Those packed into words are raised by half their range, and so are their zeros."""

    bits: Literal[4, 8]
    block: tuple[int, int]
    codes: StoredTensor
    scales: StoredTensor
    zeros: StoredTensor | None
    groups: StoredTensor | None

    @property
    def scheme(self) -> Scheme | BlockFormat:
        fits_blocks = self.shape[1] % INT4_ZERO.weights == 0
        asymmetric = Scheme(bits=4, group=INT4_ZERO.weights, has_offsets=True)
        return INT4_ZERO if fits_blocks and self._grouping == asymmetric else self._grouping

    @cached_property
    def _grouping(self) -> Scheme:
        inputs, group = self.shape[1], self.block[1]
        if group == inputs:
            group = ROW_GROUP if inputs % ROW_GROUP == 0 and not self.groups else inputs + -inputs % GROUP
        e4m3, order = self.type_name == "FP8", read_order(self.groups, group)
        narrow = False
        if not e4m3:
            scales = self._read_scales()
            with np.errstate(over="ignore"):  # bfloat16 scales usually fit in float16 too
                narrow = np.array_equal(scales.astype(np.float16), scales)
        return Scheme(
            bits=self.bits,
            group=group,
            scale_bytes=2 if narrow else 4,
            has_offsets=self.zeros is not None,
            order=None if order is None else order.tobytes(),
            e4m3=e4m3,
        )

    def quantized_groups(self) -> Iterator[QuantizedRows]:
        scheme, inputs, scales = self._grouping, self.shape[1], self._read_scales()
        order = read_order(self.groups, scheme.group)
        zeros = self._read_zeros(self.zeros, scales.shape) if self.zeros else None
        columns = np.arange(0, inputs, scheme.group) // self.block[1]
        for rows in self.spans():
            codes = self._read_codes(rows)
            own = np.ix_(self._outputs(rows) // self.block[0], columns)
            if zeros is not None and self.scheme is INT4_ZERO:
                yield int4_zero_blocks(codes, scales[own], zeros[own])
                continue
            yield Quantized(
                bits=self.bits,
                group=scheme.group,
                codes=np.pad(
                    codes if order is None else codes[:, order], ((0, 0), (0, -inputs % scheme.group))
                ),
                scales=scales[own].astype(f"f{scheme.scale_bytes}"),
                offsets=None if zeros is None else -zeros[own] * scales[own],
                order=order,
                e4m3=scheme.e4m3,
            )

    def _outputs(self, rows: slice) -> NDArray[Any]:
        """Where these rows are in the matrix that the scales describe."""
        return np.asarray((range(self.shape[0]) if self.stored_rows is None else self.stored_rows)[rows])

    def _read_codes(self, rows: slice) -> NDArray[np.int8]:
        codes = self.codes.read_array(self.codes.type_name, rows=rows)
        if self.codes.type_name == "I32":
            return self._signed(codes)[:, : self.shape[1]]
        if self.type_name == "FP8":
            require_numbers(codes.view(np.uint8), self.codes)
        return codes.view(np.int8)

    def _read_scales(self) -> Floats:
        return _read_scales(self.scales).reshape(-(-self.shape[0] // self.block[0]), -1)

    def _read_zeros(self, zeros: StoredTensor, shape: tuple[int, ...]) -> Floats:
        if zeros.type_name != "I32":
            zeros.require_shape(*self.scales.shape)
            return zeros.read_array("I8").astype(np.float32).reshape(shape)
        zeros.require_shape(-(-shape[0] * self.bits // 32), shape[1])  # packed along the outputs
        return self._signed(zeros.read_array("I32").T).T[: shape[0]].astype(np.float32)

    def _signed(self, words: NDArray[Any]) -> NDArray[np.int8]:
        return (unpack_words(words, self.bits) - np.uint8(1 << self.bits - 1)).view(np.int8)


@dataclass(frozen=True)
class Fp8Expert(ScaledTensor):
    """One matrix of an `Fp8Stack`, or some of its outputs. `codes` and `scales` are the whole matrix's."""

    by_inputs: bool

    def _read_codes(self, rows: slice) -> NDArray[np.int8]:
        if self.by_inputs:
            codes = np.ascontiguousarray(self.codes.read_array("F8_E4M3").T[self._outputs(rows)])
        else:
            codes = self.codes.take(self._outputs(rows)).read_array("F8_E4M3")
        require_numbers(codes.view(np.uint8), self.codes)
        return codes.view(np.int8)

    def _read_scales(self) -> Floats:
        scales = _read_scales(self.scales)
        return scales.T if self.by_inputs else scales


@dataclass(frozen=True)
class Fp8Stack(QuantizedTensor):
    """All of a layer's experts. Their scales lie the same way round as their codes."""

    codes: StoredTensor
    scales: StoredTensor
    blocks: Sequence[Sequence[int]]

    @classmethod
    def of(cls, codes: StoredTensor, scales: StoredTensor, blocks: Sequence[Sequence[int]]) -> Self:
        for part in (codes, scales):
            if len(part.shape) != 3 or 0 in part.shape or part.shape[0] != codes.shape[0]:
                raise CheckpointError(f"{part} has shape {list(part.shape)}, not a matrix for each expert")
        return cls(*replace(codes, type_name="FP8").place, codes, scales, blocks)

    @property
    def scheme(self) -> Scheme:
        """An estimate: the groups are known only once it is known which side has the inputs."""
        return Scheme(bits=8, group=ROW_GROUP, scale_bytes=4, e4m3=True)

    def quantized_groups(self) -> Iterator[QuantizedRows]:
        for index in range(self.shape[0]):
            yield from self.unstack(index, by_inputs=False).quantized_groups()

    def unstack(self, index: int, by_inputs: bool) -> Fp8Expert:
        codes, scales = (part.unstack(index, by_inputs=False) for part in (self.codes, self.scales))
        side = -1 if by_inputs else 1
        outputs, inputs = shape = codes.shape[::side]
        block = _find_block(replace(scales, shape=scales.shape[::side]), outputs, inputs, self.blocks)
        place = replace(codes, type_name="FP8", shape=shape).place
        return Fp8Expert(*place, 8, block, codes, scales, None, None, by_inputs)


@dataclass(frozen=True)
class Fp4Tensor(QuantizedTensor):
    """MXFP4, or with a factor NVFP4. A byte holds two neighbours, the first in its low nibble."""

    codes: StoredTensor
    scales: StoredTensor
    factor: StoredTensor | None

    @classmethod
    def of(cls, codes: StoredTensor, scales: StoredTensor, factor: StoredTensor | None) -> Self:
        name, group = ("NVFP4", 16) if factor else ("MXFP4", 32)
        *outer, inputs = shape = (*codes.shape[:-1], 2 * codes.shape[-1])
        if inputs % group:
            raise CheckpointError(f"{codes} has {inputs} inputs, but {name} needs a multiple of {group}")
        scales.require_shape(*outer, inputs // group)
        if factor and math.prod(factor.shape) != 1:
            raise CheckpointError(f"{factor} has shape {list(factor.shape)}, but one number is expected")
        return cls(codes.file, codes.name, name, shape, codes.offset, codes.nbytes, codes, scales, factor)

    @property
    def scheme(self) -> BlockFormat:
        return NVFP4 if self.factor else BLOCK_FORMATS["MXFP4"]

    def take(self, rows: Rows, name: str | None = None) -> Self:
        return replace(super().take(rows, name), codes=self.codes.take(rows), scales=self.scales.take(rows))

    def quantized_groups(self) -> Iterator[Blocks]:
        for rows in self.spans():
            types = ("F8_E4M3",) if self.factor else EXPONENT_TYPES
            scales = self.scales.read_array(*types, rows=rows).view(np.uint8)
            numbers = unpack_words(self.codes.read_array("U8", rows=rows), 4).reshape(*scales.shape, 2, -1)
            # ggml pairs a group's two halves instead.
            codes = (numbers[:, :, 0] | numbers[:, :, 1] << 4).view(np.uint8)
            if self.factor:
                require_numbers(scales, self.scales)
                yield nvfp4_blocks(codes, scales, _read_factor(self.factor))
            else:
                blocks = np.concatenate([scales[..., None], codes], axis=2)
                yield Blocks(self.scheme, blocks.reshape(len(blocks), -1))


def _find_block(
    scales: StoredTensor, outputs: int, inputs: int, configured: Sequence[Sequence[int]]
) -> tuple[int, int]:
    """The outputs and inputs that share a scale."""
    blocks = [(rows, columns) for rows, columns in configured]
    if math.prod(scales.shape) == 1:
        return outputs, inputs
    if scales.shape == (outputs,):
        return 1, inputs
    if len(scales.shape) == 2 and scales.shape[1] and inputs % scales.shape[1] == 0:
        blocks.append((1, inputs // scales.shape[1]))
    for rows, columns in blocks:
        if scales.shape == (-(-outputs // rows), -(-inputs // columns)):
            if columns < inputs and columns != 16 and columns % GROUP:
                raise CheckpointError(
                    f"{scales} is for groups of {columns} inputs; supported: 16 and multiples of 32"
                )
            return min(rows, outputs), min(columns, inputs)
    raise CheckpointError(
        f"{scales} has shape {list(scales.shape)}, which does not fit [{outputs}, {inputs}]"
    )


def require_numbers(e4m3: Bytes, tensor: StoredTensor) -> None:
    """The kernels would read NaN as 480."""
    if (e4m3 & 0x7F).max() == 0x7F:
        raise CheckpointError(f"{tensor} has NaN")


def _read_scales(tensor: StoredTensor) -> Floats:
    scales = tensor.read_array(*FLOAT_TYPES, *EXPONENT_TYPES)
    if tensor.type_name in EXPONENT_TYPES:
        with np.errstate(over="ignore"):
            scales = np.ldexp(np.float32(1), scales.view(np.uint8).astype(np.int32) - 127)
    return scales.astype(np.float32)


def _read_factor(factor: StoredTensor) -> float:
    value = float(factor.read_array(*FLOAT_TYPES).ravel()[0])
    if not 0 < value < math.inf:
        raise CheckpointError(f"{factor} must be a number above 0, not {value}")
    # compressed-tensors divides by it, and ModelOpt multiplies.
    return 1 / value if factor.name.endswith("global_scale") else value


def _fp4_stack(blocks: StoredTensor, scales: StoredTensor) -> Fp4Tensor:
    if len(blocks.shape) != 4 or blocks.shape[3] != 16 or 0 in blocks.shape:
        raise CheckpointError(f"{blocks} has shape {list(blocks.shape)}, not [experts, outputs, blocks, 16]")
    blocks.require_type("U8")
    return Fp4Tensor.of(replace(blocks, shape=(*blocks.shape[:2], 16 * blocks.shape[2])), scales, None)


def _packed_inputs(codes: StoredTensor, shape: StoredTensor) -> tuple[int, int]:
    """The matrix's inputs, and the bits of a code."""
    shape.require_shape(2)
    outputs, inputs = shape.read_array("I32", "I64").tolist()
    for bits in (4, 8):
        if codes.shape == (outputs, -(-inputs * bits // 32)):
            return inputs, bits
    raise CheckpointError(f"{codes} has shape {list(codes.shape)}, which does not fit {shape}")


def _take(tensors: dict[str, StoredTensor], codes: StoredTensor, *names: str) -> StoredTensor:
    for name in names:
        if name in tensors:
            return tensors.pop(name)
    raise CheckpointError(f"{codes} needs {' or '.join(names)}")


def _object(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    if not isinstance(value := config.get(key) or {}, dict):
        raise CheckpointError(f"{key} must be an object, not {value!r:.80}")
    return value


def _objects(config: Mapping[str, Any], key: str) -> list[Mapping[str, Any]]:
    return [_object(config[key], name) for name in _object(config, key)]
