"""Random weights in each quantised form that the kernels tell apart."""

from dataclasses import replace

import numpy as np
from ml_dtypes import bfloat16

from tests.checkpoints.gguf_files import encode
from tests.cuda.support import normal
from truestep.backends.formats import BLOCK_FORMATS, Blocks, int4_zero_blocks, nvfp4_blocks
from truestep.backends.quantized import Quantized


def integers(outputs, inputs, seed, bits, group, offsets=None, order=False, balanced=False):
    """`offsets` is "zeros" for zero points, or "free"."""
    random, groups, limit = np.random.default_rng(seed), -(-inputs // group), 2 ** (bits - 1)
    scales = normal(outputs, groups, seed=seed, scale=inputs**-0.5 / limit).astype(np.float16)
    shifts = {
        None: None,
        "zeros": random.integers(-limit + 1, limit + 1, scales.shape).astype(np.float32) * scales,
        "free": normal(outputs, groups, seed=seed + 1, scale=0.5 * inputs**-0.5),
    }
    return Quantized(
        bits=bits,
        group=group,
        codes=random.integers(-limit, limit, (outputs, groups * group), np.int8),
        scales=scales.astype(np.float32) if offsets == "free" else scales,
        offsets=shifts[offsets],
        order=random.permutation(inputs).astype(np.int32) if order else None,
        input_scales=random.uniform(0.5, 3, inputs).astype(np.float32) if balanced else None,
    )


def fp8(outputs, inputs, seed, by_row):
    groups = -(-inputs // 128)
    codes = np.random.default_rng(seed).integers(-128, 128, (outputs, groups * 128), np.int8)
    scales = np.abs(normal(outputs, 1 if by_row else groups, seed=seed, scale=inputs**-0.5 / 100))
    codes[codes & 127 == 127] = 0  # NaN
    return Quantized(bits=8, group=128, codes=codes, scales=scales * np.ones(groups, np.float32), e4m3=True)


def small_zero_points(outputs, inputs, seed):
    """As compressed-tensors' asymmetric weights in groups of 32 arrive."""
    random = np.random.default_rng(seed)
    scales = random.uniform(0.003, 0.01, (outputs, inputs // 32)).astype(bfloat16).astype(np.float32)
    zeros = random.integers(-8, 8, scales.shape).astype(np.float32)
    return int4_zero_blocks(random.integers(-8, 8, (outputs, inputs), np.int8), scales, zeros)


def bfloat16_scales(outputs, inputs, seed):
    """They arrive in float32, where float16 cannot hold them all."""
    rows = integers(outputs, inputs, seed, 4, 32)
    return replace(rows, scales=rows.scales.astype(bfloat16).astype(np.float32))


def nvfp4(outputs, inputs, seed):
    """Its halves have different factors, as two stacked modules do."""
    random = np.random.default_rng(seed)
    codes = random.integers(0, 256, (2, outputs // 2, inputs // 16, 8), np.uint8)
    scales = random.integers(0, 48, codes.shape[:3], np.uint8)
    return Blocks.concatenate([nvfp4_blocks(codes[half], scales[half], 0.1 + half / 50) for half in range(2)])


def mxfp4(outputs, inputs, seed):
    values = normal(outputs, inputs, seed=seed, scale=inputs**-0.5)
    return Blocks(BLOCK_FORMATS["MXFP4"], encode(values, "MXFP4"))


# Each takes the outputs, the inputs and a seed.
FORMS = {
    "int8": lambda *size: integers(*size, 8, 32),
    "int4": lambda *size: integers(*size, 4, 32, balanced=True),
    "awq": lambda *size: integers(*size, 4, 128, "zeros"),
    "gptq": lambda *size: integers(*size, 4, 128, order=True),
    "q4_k": lambda *size: integers(*size, 4, 32, "free"),
    "groups of 16": lambda *size: integers(*size, 8, 16, "free"),
    "groups of 96": lambda *size: integers(*size, 4, 96, "free", order=True, balanced=True),
    "bfloat16 scales": bfloat16_scales,
    "small zero points": small_zero_points,
    "fp8 by block": lambda *size: fp8(*size, by_row=False),
    "fp8 by row": lambda *size: fp8(*size, by_row=True),
    "mxfp4": mxfp4,
    "nvfp4": nvfp4,
}


def weights_in(form, backend, name, outputs, inputs, seed=0):
    """A form of None is dense, with values that any 16-bit type holds exactly."""
    if form is None:
        values = exact(outputs, inputs, seed=seed, scale=inputs**-0.5)
        return backend.matrix(name, (outputs, inputs), np.float32, [values])
    rows = FORMS[form](outputs, inputs, seed)
    return backend.quantized_matrix(name, (outputs, inputs), [rows[:3], rows[3:]])


def exact(*shape, **options):
    return normal(*shape, **options).astype(bfloat16).astype(np.float16).astype(np.float32)
