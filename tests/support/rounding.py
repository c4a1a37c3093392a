"""The values that `--quantization` gives a model's matrices, for a reference in float32."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch

from truestep.backends.rounding import Balance, Moments, quantize

STACKS = (r"\.[qkv]_proj\.", r"\.(gate|up)_proj\.", r"\.in_proj_(qkv|z)\.")  # modules that share an input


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
