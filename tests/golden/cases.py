"""Every golden case by name, in two groups, and the hashes of a case's results."""

import hashlib
import tempfile
from contextlib import closing
from dataclasses import astuple
from functools import partial
from pathlib import Path

import numpy as np

from tests.golden import model_cases
from tests.golden.families import BIDIRECTIONAL_GEMMA, DECODERS, ENCODERS
from tests.golden.files import GGUF_FACTORS
from tests.golden.gemma_towers import GEMMA_TOWERS
from tests.golden.mixtures import MIXTURES
from tests.golden.model_cases import PACKINGS, WIDE, decoder, encoder, gguf, packed
from tests.golden.op_cases import OPS
from truestep import Scores
from truestep.backends.native.backend import NativeBackend

GGUF_FLOATS = ("F32", "F16", "BF16")
GGUF_TYPES = model_cases.gguf_types()
SHARED_PARTS = (model_cases.requests, model_cases.storage, model_cases.int8_cache, model_cases.ropes)
SHARED_PARTS += (model_cases.pooling, model_cases.reranking, model_cases.pictures, model_cases.tool_chat)


def _on_backend(op_case, folder):
    with closing(NativeBackend(2)) as backend:
        yield from op_case(backend)


def _rounded(quantization):
    """The families whose matrices are rounded by different rules: tied, experts, recurrent, towers."""
    models = {name: DECODERS[name] for name in ("qwen2", "gpt2", "mixtral", "qwen3_5_moe", "smolvlm")}
    cases = {name: partial(decoder, model=model) for name, model in (models | {"llama": WIDE}).items()}
    cases["bert"] = partial(encoder, model=ENCODERS["bert"])
    return {f"{quantization} {name}": partial(cases[name], quantization=quantization) for name in cases}


# A case takes an empty folder, and yields named results.
GROUPS = {
    "float": {
        **{f"op {case.__name__}": partial(_on_backend, case) for case in OPS},
        **{
            f"family {name}": partial(decoder, model=model)
            for name, model in (DECODERS | MIXTURES | GEMMA_TOWERS).items()
        },
        **{f"family {name}": partial(encoder, model=model) for name, model in ENCODERS.items()},
        "bidirectional gemma": partial(encoder, model=BIDIRECTIONAL_GEMMA),
        **{case.__name__: case for case in SHARED_PARTS},
        **{f"gguf {name}": partial(gguf, type_name=name) for name in GGUF_FLOATS},
    },
    "quantized": {
        **_rounded("int8"),
        **_rounded("int4"),
        **{name: partial(packed, config=config) for name, config in PACKINGS.items()},
        **{f"gguf {name}": partial(gguf, type_name=name) for name in GGUF_FACTORS if name in GGUF_TYPES},
        **{form: partial(model_cases.scaled, form=form) for form in ("fp8", "nvfp4")},
        "gguf mixed": partial(gguf, type_name="Q4_K", attn_v="Q6_K", attn_k="F16", ffn_up="Q8_0"),
    },
}


def run_case(group, name):
    """Its hashes, by `case: result`."""
    with tempfile.TemporaryDirectory() as folder:
        return {f"{name}: {part}": _hash(result) for part, result in GROUPS[group][name](Path(folder))}


def _hash(result):
    digest = hashlib.sha256()
    for array in _arrays(result):
        # A NaN would hide any change before it, and its bits differ between processors.
        assert not np.isnan(array).any(), "a golden result holds NaN"
        digest.update(f"{array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()[:16]


def _arrays(result):
    if isinstance(result, np.ndarray):
        return [result]
    return [
        array
        for part in (astuple(result) if isinstance(result, Scores) else result)
        for array in _arrays(part)
    ]
