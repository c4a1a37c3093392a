"""Real models' configs, cut to a few layers, and steps that make them launch every kernel they can."""

import functools
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import ml_dtypes  # noqa: F401  # gives numpy the name "bfloat16"
import numpy as np
import torch

from tests.cuda.quantized import FORMS
from tests.cuda.support import cuda_backend
from tests.models.harness import Chunk, LoadedModel, make_batch
from tests.null_gpu import LLAMA_3_8B, QWEN3_30B_A3B, save_hollow
from truestep.backends.batch import ADJUSTMENT, SAMPLE
from truestep.backends.cuda import weights
from truestep.backends.cuda.fusion import fuse
from truestep.backends.cuda.ops import row_classes
from truestep.backends.protocol import LowRank, trace

HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")
SIZES = ("vocab_size", "hidden_size", "intermediate_size", *HEADS)


def _config(model_type, *sizes, **others):
    return {
        "model_type": model_type,
        "num_hidden_layers": 2,
        **dict(zip(SIZES, sizes, strict=True)),
        **others,
    }


CONFIGS = {
    "Llama-3.2-1B": _config("llama", 128256, 2048, 8192, 32, 8, 64),
    "Llama-3-8B": LLAMA_3_8B | {"num_hidden_layers": 1},
    "Qwen3-30B-A3B": QWEN3_30B_A3B | {"num_hidden_layers": 1},
    "gemma-2-9b": _config("gemma2", 256000, 3584, 14336, 16, 8, 256, query_pre_attn_scalar=256),
    "gpt-oss-20b": _config("gpt_oss", 201088, 2880, 2880, 64, 8, 64, num_local_experts=32),
    "Qwen3.5-4B": _config(
        "qwen3_5_text", 248320, 2560, 9216, 16, 4, 256, layer_types=["linear_attention", "full_attention"]
    ),
}


@dataclass(frozen=True)
class Mode:
    """What chooses among kernels, apart from the model."""

    dtype: str = "bfloat16"
    cache: str | None = None  # the dtype, unless it is given
    form: str | None = None  # of the layers' matrices
    adapted: bool = False
    batch_invariant: bool = False

    def backend(self):
        return cuda_backend(self.dtype, batch_invariant=self.batch_invariant, enforce_eager=True)

    def form_of(self, name):
        if "embed_tokens" in name or "lm_head" in name:
            return "int8" if self.form in ("int4", "int8") else None  # as --quantization does
        return None if name.endswith((".gate", ".router")) else self.form


SETTINGS = {name: (name, Mode()) for name in CONFIGS} | {
    "int4": ("Llama-3-8B", Mode(form="int4")),
    "int8 with an int8 cache": ("Llama-3-8B", Mode(form="int8", cache="int8")),
    "AWQ in float16": ("Llama-3-8B", Mode("float16", form="awq")),
    "Q4_K": ("Llama-3-8B", Mode(form="q4_k")),
    "FP8 by row": ("Llama-3-8B", Mode(form="fp8 by row")),
    "LoRA": ("Llama-3-8B", Mode(adapted=True)),
    "float32": ("Llama-3-8B", Mode("float32")),
    "batch-invariant": ("Llama-3-8B", Mode(batch_invariant=True)),
    "experts in int4 with LoRA": ("Qwen3-30B-A3B", Mode(form="int4", adapted=True)),
    "experts in FP8": ("Qwen3-30B-A3B", Mode(form="fp8 by block")),
    "experts in MXFP4": ("gpt-oss-20b", Mode(form="mxfp4")),
    "heads of 64 with an int8 cache": ("Llama-3.2-1B", Mode(cache="int8")),
    "heads of 256 with an int8 cache": ("gemma-2-9b", Mode(cache="int8")),
    "heads of 256 in float32": ("gemma-2-9b", Mode("float32")),
}


def _save(folder, config):
    if config["model_type"] in ("llama", "qwen3_moe"):
        return save_hollow(folder, config)
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    return save_hollow(folder, config, {name: list(x.shape) for name, x in model.state_dict().items()})


@functools.cache
def _sample(form, inputs):
    return weights.quantized(FORMS[form](2, inputs, 0), inputs, torch.device("cpu"))[0]


@contextmanager
def _hollow_in(mode, has_fp8):
    """Each matrix takes the layout that two real rows in its form get."""
    dense = weights.dense

    def load(name, shape, groups, dtype, gpu):
        if not (form := mode.form_of(name)):
            return dense(name, shape, groups, dtype, gpu)
        sample = _sample(form, shape[1])
        return sample.with_tensors(
            {
                field: x.new_empty([shape[0] if size == 2 else size for size in x.shape], device=gpu.device)
                for field, x in sample.tensors.items()
            }
        )

    with patch.object(weights, "dense", load), patch.object(weights, "has_fp8", lambda device: has_fp8):
        yield


class RealModel:
    """For a null GPU."""

    def __init__(self, folder, config, mode, has_fp8=True):
        self.mode, self._has_fp8, backend = mode, has_fp8, mode.backend()
        with _hollow_in(mode, has_fp8):
            self._loaded = loaded = LoadedModel(backend, _save(folder, config), mode.cache or mode.dtype)
        self.head, self.graph = loaded.decoder.head, fuse(trace(loaded.decoder.forward, loaded.decoder.head))
        if mode.adapted:
            sites = [site for site in loaded.sites.values() if not site.is_embedding]
            backend.set_adapter(0, {site.matrix: _no_change(site) for site in sites})

    def step(self, *lengths, every_row=False):
        """With segments of these lengths, and every way of sampling."""
        chunks = [Chunk([5] * length, adapter=0 if self.mode.adapted else -1) for length in lengths]
        rows = range(sum(lengths)) if every_row else np.cumsum(lengths) - 1
        batch = make_batch(*chunks, readout_rows=rows, adjustments=np.zeros(1, ADJUSTMENT))
        batch.readouts[["target", "temperature", "top_k", "top_p", "top_logprobs"]] = SAMPLE, 1, 5, 0.5, 2
        with _hollow_in(self.mode, self._has_fp8):
            self._loaded.program.run(batch)

    def step_at_every_size(self):
        for rows in row_classes(self.graph, 4096):
            self.step(*[500] * (rows // 500), rows % 500, every_row=True)
        self.step(40, 1)


def _no_change(site):
    return LowRank(np.zeros((1, site.inputs), np.float32), np.zeros((site.matrix_outputs, 1), np.float32))
