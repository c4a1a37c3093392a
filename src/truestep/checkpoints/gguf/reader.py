"""A GGUF model as the folder that it was made from."""

import json
import logging
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.numpy

from truestep.checkpoints.gguf.architecture import Architecture, Settings
from truestep.checkpoints.gguf.file import GgufFile
from truestep.checkpoints.gguf.locations import Location
from truestep.checkpoints.gguf.tensors import WidenedTensor
from truestep.checkpoints.gguf.towers import PROJECTORS, Projector
from truestep.checkpoints.tensors import QuantizedTensor, StoredTensor
from truestep.errors import CheckpointError
from truestep.hardware import mebibytes

log = logging.getLogger("truestep")

IDENTITY = "torch.nn.modules.linear.Identity"
POOLING_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}  # by pooling_type
SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class GgufReader:
    def __init__(self, location: Location, architectures: Mapping[str, type[Architecture]]) -> None:
        self.files = location.open_parts()
        self._file = file = self.files[0]
        self.config_file = file.name
        self.tokenizer_keys: Mapping[str, Any] | None = file.metadata
        self.generation = _read_sampling(file)
        stored = _by_name(item for part in self.files for item in part.tensors.items())
        architecture = _find_architecture(file, architectures)(file, stored)
        tokens = file.metadata.get("tokenizer.ggml.tokens")
        if not isinstance(tokens, list) or not all(type(token) is str for token in tokens):
            raise CheckpointError(f"{file.name} has no list of tokenizer.ggml.tokens")
        self._tokens: list[str] = tokens
        self.settings = {"eos_token_id": self._read_end_tokens(architecture)} | architecture.settings()
        architecture.refuse_unread_keys()
        self._small_files = _pooling_files(architecture)
        self.tensors = _by_name(architecture.tensors())
        if found := self._find_tower(location, architecture):
            self._add_tower(*found, architecture)
        self.source = replace(location.source, folder=self._write_small_files(), root=None, complete=True)
        if widened := [tensor for tensor in self.tensors.values() if isinstance(tensor, WidenedTensor)]:
            log.warning(
                "%s has %s weights, which have no kernel: they are widened, without loss, from %s to %s",
                file.name,
                ", ".join(sorted({tensor.type_name for tensor in widened})),
                mebibytes(sum(tensor.nbytes for tensor in widened)),
                mebibytes(sum(tensor.loaded_bytes for tensor in widened)),
            )

    def quantized_as(self) -> str:
        stored = (tensor for file in self.files for tensor in file.tensors.values())
        return ", ".join(sorted({each.type_name for each in stored if isinstance(each, QuantizedTensor)}))

    def _read_end_tokens(self, architecture: Architecture) -> list[int] | None:
        metadata = self._file.metadata
        ends = {id for id, token in enumerate(self._tokens) if token in architecture.end_tokens}
        for key in (f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom")):
            if key in metadata:
                if type(metadata[key]) is not int or not 0 <= metadata[key] < len(self._tokens):
                    raise CheckpointError(f"{key} in {self._file.name} is not a token: {metadata[key]!r}")
                ends.add(metadata[key])
        return sorted(ends) or None

    def _find_tower(self, location: Location, architecture: Architecture) -> tuple[GgufFile, str] | None:
        """Its file and its projector type. Without one, the model is served for text alone."""
        kinds = [
            kind
            for kind in architecture.towers
            if all(token in self._tokens for token in PROJECTORS[kind].tokens.values())
        ]
        names, only_ours = location.find_towers() if kinds else ([], False)
        for name in names:
            file = location.open(name)
            kind = file.metadata.get("clip.vision.projector_type", file.metadata.get("clip.projector_type"))
            fits = kind in kinds and file.metadata.get("clip.vision.projection_dim") == architecture.width
            # Fine-tunes of one model have towers of one shape, so among several models the name must tell.
            if fits and (
                only_ours or file.metadata.get("general.name") == self._file.metadata.get("general.name")
            ):
                return file, str(kind)
            if location.source.on_hub:
                break  # the others are the same tower in other types, and not worth their download
        if names:
            log.warning("%s is served without images: %s is another model's tower", self._file.name, names[0])
        return None

    def _add_tower(self, file: GgufFile, kind: str, architecture: Architecture) -> None:
        tower: Projector = PROJECTORS[kind](file)
        text = dict(self.settings)
        if kind != "idefics3":  # which alone can have any text model
            del text["model_type"]
        self.settings = {
            "model_type": architecture.towers[kind],
            **{key: text[key] for key in ("tie_word_embeddings", "eos_token_id")},
            **{field: self._tokens.index(token) for field, token in tower.tokens.items()},
            **tower.settings(text, architecture.keys),
        }
        renamed = {
            tower.text_prefix + name.removeprefix("model.") if name.startswith("model.") else name: tensor
            for name, tensor in self.tensors.items()
        }
        self.tensors = _by_name([*renamed.items(), *tower.tensors()])
        self.files.append(file)
        self.config_file = f"{self._file.name} with {file.name}"
        self._small_files["preprocessor_config.json"] = tower.processor()
        template = self._file.metadata.get("tokenizer.chat_template")
        if isinstance(template, str):
            self._small_files["chat_template.json"] = {"chat_template": template}

    def _write_small_files(self) -> Path:
        """For the readers that take a folder. The files beside the model's own may be another model's."""
        if not self._small_files:
            return self._file.path  # below which there is nothing
        folder = Path(tempfile.mkdtemp(prefix="truestep-")).resolve()
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        for name, content in self._small_files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(
                content if isinstance(content, bytes) else json.dumps(content).encode()
            )
        return folder


def _find_architecture(file: GgufFile, architectures: Mapping[str, type[Architecture]]) -> type[Architecture]:
    name = file.metadata.get("general.architecture")
    if name == "clip":
        raise CheckpointError(
            f"{file.name} is a vision tower alone: name the model's file, and keep this beside it"
        )
    if not isinstance(name, str) or name not in architectures:
        raise CheckpointError(
            f"{file.name} has the GGUF architecture {name!r:.80}; supported: {', '.join(architectures)}"
        )
    if rotated := [key for key in file.metadata if "hadamard" in key]:
        raise CheckpointError(f"{rotated[0]} in {file.name} is not supported")
    return architectures[name]


def _by_name(tensors: Iterable[tuple[str, StoredTensor]]) -> dict[str, StoredTensor]:
    found: dict[str, StoredTensor] = {}
    for name, tensor in tensors:
        if (other := found.setdefault(name, tensor)) is not tensor:
            raise CheckpointError(f"{other} and {tensor} are two forms of one tensor")
    return found


def _read_sampling(file: GgufFile) -> Settings:
    """Floats are stored in 32 bits, so 0.6 is read as 0.600000024."""
    values = {name: file.metadata.get(f"general.sampling.{key}") for key, name in SAMPLING.items()}
    return {name: round(x, 6) if isinstance(x, float) else x for name, x in values.items() if x is not None}


def _pooling_files(architecture: Architecture) -> dict[str, object]:
    """Those of sentence-transformers. A file does not say whether to normalise, and llama.cpp does."""
    kind = architecture.keys.get("pooling_type")
    if not isinstance(kind, int) or kind not in POOLING_MODES:
        return {}
    files: dict[str, object] = {"pooling/config.json": {"pooling_mode": POOLING_MODES[kind]}}
    modules = {"": "Transformer", "pooling": "Pooling"}
    for name in ("dense_2", "dense_3"):  # EmbeddingGemma's projections of the pooled vector
        if tensor := architecture.stored.pop(f"{name}.weight", None):
            modules[name] = "Dense"
            sizes = {"in_features": tensor.shape[-1], "out_features": tensor.shape[0]}
            files[f"{name}/config.json"] = sizes | {"bias": False, "activation_function": IDENTITY}
            files[f"{name}/model.safetensors"] = safetensors.numpy.save({"linear.weight": tensor.read()})
    modules["normalize"] = "Normalize"
    listed = [{"type": f"sentence_transformers.models.{modules[path]}", "path": path} for path in modules]
    return files | {"modules.json": listed}
