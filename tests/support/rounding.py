"""The values that `--quantization` gives a model's matrices and their inputs, for a reference in float32."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
import torch

from truestep.backends.rounding import Balance, Moments, quantize

STACKS = (r"\.[qkv]_proj\.", r"\.(gate|up)_proj\.", r"\.in_proj_(qkv|z)\.")  # modules that share an input
INPUT_PLACES = {
    "linear": 0,
    "matmul": 0,
    "__matmul__": 0,
    "addmm": 1,
}  # the weights come next


def round_in_place(matrices: Mapping[str, torch.Tensor], bits_of: Callable[[str], int | None]) -> None:
    """Each is `[outputs, inputs]`, in float32. The modules of a stack must come in the model's order."""
    stacks = defaultdict(dict)
    for name in filter(bits_of, matrices):
        stack = name
        for index, pattern in enumerate(STACKS):
            stack = re.sub(pattern, f".stack{index}.", stack)
        stacks[stack][name] = matrices[name].numpy()
    for modules in stacks.values():
        balance = Balance.of([Moments.of(rows) for rows in modules.values()])
        for name, rows in modules.items():
            bits = bits_of(name)
            rows[:] = quantize(rows, bits, balance if bits == 4 else None).dequantize(rows.shape[1])


def rounded_to_bytes(x, group, byte_codes):
    padded = np.pad(x, ((0, 0), (0, -x.shape[1] % group))).reshape(len(x), -1, group).astype(np.float64)
    peaks, largest = np.abs(padded).max(axis=2, keepdims=True), 127
    if byte_codes:  # inputs 0, 1, 4 and 5 of an octet must fit together, sign by sign, and so must the others
        sides = np.stack([padded, -padded]).clip(min=0).reshape(2, len(x), -1, group // 8, 2, 2, 2)
        peaks, largest = sides.sum(axis=(4, 6)).max(axis=(0, 3, 4))[..., None], 126.9
    codes = np.rint(padded * (largest / peaks.astype(np.float32)))  # in float32, so that near ties agree
    return (codes * peaks / largest).reshape(len(x), -1)[:, : x.shape[1]]


class RoundedInputs(torch.overrides.TorchFunctionMode):
    """Within this, the inputs of these 8-bit matrices are rounded as the native kernels round them."""

    def __init__(self, matrices, head):
        super().__init__()
        self.groups = {_storage(matrix): 16 if matrix is head else 32 for matrix in matrices}

    def __torch_function__(self, function, types, arguments=(), options=None):
        at = INPUT_PLACES.get(getattr(function, "__name__", ""))
        if at is not None and (group := self.groups.get(_storage(arguments[at + 1]))):
            x = arguments[at]
            rounded = torch.from_numpy(rounded_to_bytes(x.flatten(0, -2).numpy(), group, byte_codes=True))
            arguments = (*arguments[:at], rounded.float().reshape(x.shape), *arguments[at + 1 :])
        return function(*arguments, **options or {})


def _storage(tensor):
    """An expert shares it with its layer's stack."""
    return tensor.untyped_storage().data_ptr()
