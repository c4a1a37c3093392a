"""From a 16- or 32-bit checkpoint to a calibrated GGUF file."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep import hardware
from truestep.backends.formats import Bytes
from truestep.backends.protocol import Backend
from truestep.backends.quantized import GROUP
from truestep.backends.selection import open_backend
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.gguf.architecture import ROPE_DIVISORS
from truestep.checkpoints.naming import HEAD
from truestep.checkpoints.tensors import StoredTensor
from truestep.checkpoints.weights import Weights
from truestep.config import EngineConfig
from truestep.engine.model_files import load_tokenizer
from truestep.errors import CheckpointError, ConfigError, NumericalError
from truestep.hardware import mebibytes
from truestep.models import FAMILIES, load_model
from truestep.models.decoder import Decoder
from truestep.models.opening import open_checkpoint
from truestep.tools.quantizer.calibration import Activations, Texts, write_texts
from truestep.tools.quantizer.output import (
    Llama,
    describe_tokenizer,
    gguf_name,
    replacing,
    size_in_file,
    write_gguf,
)
from truestep.tools.quantizer.rounding import CODE_BITS, K_BLOCK, Hessian, encode, pack, round_with_feedback

TABLE = "model.embed_tokens"
# A layer's modules, by the input that they share, in the order in which `Activations` gives those.
STACKS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)
HESSIAN_COPIES = 5  # in memory at once, while one is factored and used
SPARE_BYTES = 0.04  # for matrices that get a fifth bit, as a share of the size of llama.cpp's Q4_0 file

Advance = Callable[[int], None]
Stage = Callable[[str, int], Advance]  # is told each stage's name and amount of work, for a progress bar


def quantize_model(config: EngineConfig, folder: Path, tokens: int, overwrite: bool, stage: Stage) -> Path:
    """Write the file into `folder`. `config` gives the model, and the threads and instruction set to use."""
    checkpoint = open_checkpoint(config.model, config.revision)
    if stored_as := checkpoint.quantized_as():
        raise ConfigError(f"quantize needs 16- or 32-bit weights, but {checkpoint.name} is {stored_as}")
    llama, tokenizer = Llama(checkpoint), load_tokenizer(checkpoint)
    metadata = llama.metadata | describe_tokenizer(checkpoint, tokenizer)
    path = folder / f"{_model_name(checkpoint, config.model)}-Q4_0.gguf"
    with replacing(path) as partial:
        if path.exists() and not overwrite:
            raise ConfigError(f"{path} exists: add --overwrite to replace it")
        _require_whole_groups(checkpoint.tensors)
        _require_memory(checkpoint.tensors)
        context = checkpoint.config.max_position_embeddings
        texts = write_texts(config, tokenizer, context, tokens, stage("Writing calibration text", tokens))
        with closing(open_backend(config)) as backend:
            decoder, stored = _load(checkpoint, backend)
            layers = len(decoder.layers)
            types = choose_types({name: tensor.shape for name, tensor in stored.items()}, layers)
            calibrated = _calibrate(
                decoder, backend, texts, stored, types, stage("Quantising layers", layers)
            )
            entries = {gguf_name(name): (stored[name].shape, types[name]) for name in types}
            contents = _contents(llama, stored, types, calibrated)
            if llama.rope_divisors is not None:
                entries[ROPE_DIVISORS] = (llama.rope_divisors.shape, "F32")
                contents = chain(contents, [llama.rope_divisors])
            write_gguf(partial, metadata, entries, contents)
    return path


def _load(checkpoint: Checkpoint, backend: Backend) -> tuple[Decoder, dict[str, StoredTensor]]:
    """The model, and the tensors that the file needs."""
    weights = Weights(checkpoint, backend, require_finite=True)
    decoder = load_model(checkpoint.config, weights)
    assert isinstance(decoder, Decoder)
    tensors = checkpoint.tensors_to_load(FAMILIES[checkpoint.config.model_type].naming)
    stored = {name: tensor for name, tensor in tensors.items() if not name.endswith("inv_freq")}
    table, head = weights.sites[TABLE], weights.sites[HEAD]
    if head.matrix == table.matrix:  # tied, and stored under either name or both
        stored.pop(f"{HEAD}.weight", None)
        stored[f"{TABLE}.weight"] = table.stored
    return decoder, stored


def choose_types(shapes: Mapping[str, tuple[int, ...]], layers: int) -> dict[str, str]:
    """Each tensor's type, in the order of the file: first the layers' matrices, as they are calibrated."""

    def matrices(indices: range, *modules: str) -> list[str]:
        return [f"model.layers.{index}.{module}.weight" for index in indices for module in modules]

    types = dict.fromkeys(matrices(range(layers), *(name for stack in STACKS for name in stack)), "Q4_0")
    types |= {
        name: "F32" if len(shapes[name]) == 1 else "Q4_0" for name in sorted(shapes) if name not in types
    }
    head = f"{HEAD}.weight" if f"{HEAD}.weight" in shapes else f"{TABLE}.weight"
    types[head] = "Q8_0" if shapes[head][1] % K_BLOCK else "Q6_K"  # as llama.cpp does
    spare = SPARE_BYTES * sum(size_in_file(shapes[name], type_name) for name, type_name in types.items())
    # From the highest cost of an error for each weight, as measured on SmolLM2.
    backward = range(layers)[::-1]
    for name in (
        *matrices(backward[:1], "mlp.down_proj", "mlp.up_proj", "mlp.gate_proj"),
        *matrices(backward, "self_attn.v_proj"),
        *matrices(backward, "self_attn.k_proj"),
        *matrices(backward[1:], "mlp.down_proj", "mlp.up_proj"),
    ):
        if (extra := math.prod(shapes[name]) // 8) <= spare:
            types[name], spare = "Q5_0", spare - extra
    return types


def _calibrate(
    decoder: Decoder,
    backend: Backend,
    texts: Texts,
    stored: Mapping[str, StoredTensor],
    types: Mapping[str, str],
    advance: Advance,
) -> Iterator[Bytes]:
    """The blocks of each of the layers' matrices."""
    activations = Activations(decoder, backend, texts)
    for index, layer in enumerate(decoder.layers):
        stacks = [[f"model.layers.{index}.{module}.weight" for module in stack] for stack in STACKS]
        hessians = [Hessian(backend, stored[names[0]].shape[1]) for names in stacks]
        for inputs in activations.pass_through(layer):
            for hessian, rows in zip(hessians, inputs, strict=True):
                hessian.add(rows)
        finished = []
        for names, hessian in zip(stacks, hessians, strict=True):
            modules = [(stored[name].read(), CODE_BITS[types[name]]) for name in names]
            try:
                with np.errstate(over="raise", invalid="raise", divide="raise"):
                    rounded = round_with_feedback(backend, hessian, modules)
            except FloatingPointError as error:
                raise NumericalError(
                    f"the inputs or weights of {names[0]} are too large to quantise"
                ) from error
            finished += [pack(*each, bits) for each, (_, bits) in zip(rounded, modules, strict=True)]
        advance(1)
        yield from finished


def _contents(
    llama: Llama,
    stored: Mapping[str, StoredTensor],
    types: Mapping[str, str],
    calibrated: Iterator[Bytes],
) -> Iterator[NDArray[Any]]:
    for name, type_name in types.items():
        if type_name == "F32":
            yield llama.arrange(name, stored[name].read())
        elif name.startswith("model.layers."):
            yield llama.arrange(name, next(calibrated))
        else:
            groups = stored[name].row_groups()
            yield np.concatenate([encode(rows.astype(np.float32), type_name) for rows in groups])


def _require_whole_groups(tensors: Mapping[str, StoredTensor]) -> None:
    for tensor in tensors.values():
        if len(tensor.shape) > 1 and tensor.shape[1] % GROUP:
            raise CheckpointError(f"{tensor} has {tensor.shape[1]} inputs; GGUF needs a multiple of {GROUP}")


def _require_memory(tensors: Mapping[str, StoredTensor]) -> None:
    """Refuses now, not after the slow first stage."""
    widest = max(tensor.shape[-1] for tensor in tensors.values())
    weights, working = sum(tensor.loaded_bytes for tensor in tensors.values()), HESSIAN_COPIES * 4 * widest**2
    if weights + working > (available := hardware.available_memory()):
        raise ConfigError(
            f"quantize needs {mebibytes(weights)} of memory for the weights and about {mebibytes(working)} "
            f"to work in, but {mebibytes(available)} is available"
        )


def _model_name(checkpoint: Checkpoint, model: str) -> str:
    if checkpoint.source.on_hub:
        return checkpoint.name.rpartition("/")[2]
    return Path(model).stem if checkpoint.tokenizer_keys else checkpoint.folder.name
