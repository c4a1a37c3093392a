"""How a checkpoint embeds a text or scores a pair, from its sentence-transformers files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.files import Source
from truestep.checkpoints.safetensors import SafetensorsFile
from truestep.errors import CheckpointError
from truestep.request import PoolingMode
from truestep.scores import Floats

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
TEXT_SETTINGS = tuple(f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta"))
TOKENIZER_SETTINGS = "tokenizer_config.json"

ROBERTAS = ("roberta", "xlm-roberta")

# Older files have a switch for each mode. The results are joined in this order.
MODE_SWITCHES: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# Settings that change the vectors, each at the value that asks for nothing.
PLAIN_TEXT = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}
PLAIN_PAIRS = {
    "transformer_task": "sequence-classification",
    "module_output_name": "scores",
    "modality_config": {"text": {"method": "forward", "method_output_name": "logits"}},
}
PLAIN_NORMALIZE = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
# Read below, or about how PyTorch runs the model.
KNOWN_TEXT = ("max_seq_length", "do_lower_case", "unpad_inputs")
KNOWN_DENSE = ("in_features", "out_features", "bias", "activation_function")
TANH, IDENTITY = "torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"


@dataclass(frozen=True, kw_only=True, eq=False)
class Projection:
    """A Dense module: the pooled vector becomes `vector @ weight + bias`, or the tanh of that."""

    name: str
    weight: Floats  # [inputs, outputs]
    bias: Floats
    tanh: bool
    sha256: str  # of its weights' file


@dataclass(frozen=True, kw_only=True)
class Recipe:
    modes: tuple[PoolingMode, ...]
    include_prompt: bool = True  # whether a prompt's tokens are pooled with the text's
    projections: tuple[Projection, ...] = ()
    normalize: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # name -> what goes before the text
    default_prompt_name: str | None = None
    max_length: int | None = None  # in tokens; None is the model's limit
    lower_case: bool = False
    truncate_dim: int | None = None
    position_padding: int | None = None  # see `position_padding`

    def summary(self) -> dict[str, object]:
        """As JSON, for a fingerprint."""
        settings = {name: value for name, value in vars(self).items() if name != "projections"}
        projections = [[each.sha256, each.tanh] for each in self.projections]
        return settings | {"projections": projections} if projections else settings


def position_padding(config: Any) -> int | None:
    """RoBERTa counts positions on from its padding token's id, which is also that token's position."""
    if config.model_type not in (*ROBERTAS, "mpnet"):
        return None
    if type(config.pad_token_id) is not int or config.pad_token_id < 0:
        raise CheckpointError(f"pad_token_id must be a token id, not {config.pad_token_id!r}")
    return config.pad_token_id


def default_recipe(config: Any, causal: bool) -> Recipe:
    """For a checkpoint without the files. Only a decoder's last token has seen the whole text."""
    mode: PoolingMode = "lasttoken" if causal else "mean"
    return Recipe(modes=(mode,), position_padding=position_padding(config))


def read_recipe(checkpoint: Checkpoint) -> Recipe | None:
    """None if sentence-transformers did not save this checkpoint."""
    if not (checkpoint.folder / MODULES).exists():
        return None
    source = checkpoint.source
    pooling_file, dense_folders, normalize_file = _module_files(source)
    source.gather([MODEL_SETTINGS, *TEXT_SETTINGS, pooling_file, *filter(None, [normalize_file])])
    if normalize_file:
        _Settings(source, normalize_file).require_only(PLAIN_NORMALIZE)
    pooling, model, text = (
        _Settings(source, pooling_file),
        _model_settings(source),
        _text_settings(source, PLAIN_TEXT),
    )
    prompts, default_prompt_name = _prompts(model)
    return Recipe(
        modes=_modes(pooling),
        position_padding=position_padding(checkpoint.config),
        projections=tuple(_projection(source, folder) for folder in dense_folders),
        include_prompt=pooling.get("include_prompt", bool, True),
        normalize=normalize_file is not None,
        prompts=prompts,
        default_prompt_name=default_prompt_name,
        max_length=text.count("max_seq_length") or _tokenizer_length(source),
        lower_case=text.get("do_lower_case", bool, False),
        truncate_dim=model.count("truncate_dim"),
    )


def names_a_classifier(config: Any) -> bool:
    """Some embedders keep the name of the classifier that they were made from, so this is not proof."""
    return any(str(name).endswith("ForSequenceClassification") for name in config.architectures or ())


def cross_encoder_recipe(checkpoint: Checkpoint) -> Recipe | None:
    """None unless this encoder has a classifier."""
    config, source = checkpoint.config, checkpoint.source
    if not names_a_classifier(config) or not any(
        name.startswith("classifier.") for name in checkpoint.tensors
    ):
        return None
    source.gather([MODEL_SETTINGS, *TEXT_SETTINGS])
    model, text = _Settings(source, MODEL_SETTINGS), _text_settings(source, PLAIN_PAIRS)
    if model.get("default_prompt_name", str):
        raise model.refusal("default_prompt_name", "is not supported for a cross-encoder")
    return Recipe(
        modes=("cls",),
        max_length=text.count("max_seq_length") or _tokenizer_length(source),
        lower_case=text.get("do_lower_case", bool, False),
        position_padding=position_padding(config),
    )


class _Settings:
    """One file's object, read with errors that name the file and the key."""

    def __init__(self, source: Source, file: str) -> None:
        self.values = source.read_json(file)
        self.where = f"{file} of {source.name}"

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        if (value := self.values.get(key)) is None:
            return default
        if type(value) is not kind:
            raise self.refusal(key, f"is not of type {kind.__name__}")
        return value

    def count(self, key: str) -> int | None:
        value: int | None = self.get(key, int)
        if value is not None and value < 1:
            raise self.refusal(key, "must be at least 1")
        return value

    def require_only(self, plain: Mapping[str, object], known: tuple[str, ...] = ()) -> None:
        for key, value in self.values.items():
            if key not in known and value not in (None, {}, plain.get(key)):
                raise self.refusal(key, "is not supported")

    def refusal(self, key: str, reason: str) -> CheckpointError:
        return CheckpointError(f"{key}={self.values[key]!r:.300} in {self.where} {reason}")


def _module_files(source: Source) -> tuple[str, list[str], str | None]:
    """The Pooling module's settings file, the Dense modules' folders, and Normalize's file if it has one."""
    try:
        modules = json.loads((source.find(MODULES) or source.folder / MODULES).read_bytes())
        types, paths = ([str(module[key]) for module in modules] for key in ("type", "path"))
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise CheckpointError(
            f"{MODULES} of {source.name} must list modules, each with a type and a path: {error!r}"
        ) from error
    # The classes have moved between the library's packages. Any other package is the checkpoint's own code.
    names = [name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name for name in types]
    if "LogitScore" in names:
        raise CheckpointError(f"{source.name} is a reranker: if it is Qwen3-Reranker, pass --task rerank")
    dense = names.count("Dense")
    required = ["Transformer", "Pooling", *["Dense"] * dense]
    if names not in (required, [*required, "Normalize"]):
        raise CheckpointError(
            f"{MODULES} of {source.name} lists {', '.join(names) or 'nothing'}; "
            "supported: Transformer, Pooling, any Dense modules, and optionally Normalize, in that order"
        )
    if paths[0] not in ("", "."):
        raise CheckpointError(f"{MODULES} of {source.name} puts the model in {paths[0]}, not beside it")
    for path in paths[1:]:
        if not path or path.startswith("/") or ".." in path.split("/"):
            raise CheckpointError(f"{MODULES} of {source.name} refers to {path!r}, not to a folder below it")
    normalize = f"{paths[-1]}/config.json" if names[-1] == "Normalize" else None
    return f"{paths[1]}/config.json", paths[2 : 2 + dense], normalize


def _projection(source: Source, folder: str) -> Projection:
    source.gather([f"{folder}/config.json"])
    settings, name = _Settings(source, f"{folder}/config.json"), f"{folder}/model.safetensors"
    settings.require_only(PLAIN_NORMALIZE | {"use_residual": False}, KNOWN_DENSE)
    inputs, outputs = settings.count("in_features"), settings.count("out_features")
    if not inputs or not outputs:
        raise CheckpointError(f"{settings.where} must give in_features and out_features")
    if (activation := settings.get("activation_function", str, TANH)) not in (TANH, IDENTITY):
        raise settings.refusal("activation_function", "must be Tanh or Identity")
    if (path := source.find(name)) is None:
        raise CheckpointError(
            f"{source.name} has no {name}. Pickled weights can run code, so they are not loaded"
        )
    file = SafetensorsFile(path, name)
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (outputs, inputs)}
    if settings.get("bias", bool, True):
        shapes["linear.bias"] = (outputs,)
    if (found := {key: tensor.shape for key, tensor in file.tensors.items()}) != shapes:
        raise CheckpointError(f"{name} of {source.name} must hold {shapes}, not {found!s:.300}")
    values = {key: tensor.read() for key, tensor in file.tensors.items()}
    if not all(np.isfinite(each).all() for each in values.values()):
        raise CheckpointError(f"{name} of {source.name} has NaN or Inf")
    return Projection(
        name=f"the Dense module {folder} of {source.name}",
        weight=np.ascontiguousarray(values["linear.weight"].T),
        bias=values.get("linear.bias", np.zeros(outputs, np.float32)),
        tanh=activation == TANH,
        sha256=file.sha256(),
    )


def _model_settings(source: Source) -> _Settings:
    model = _Settings(source, MODEL_SETTINGS)
    if model.get("model_type", str) not in (None, "SentenceTransformer"):
        raise model.refusal("model_type", "is not supported")
    return model


def _text_settings(source: Source, plain: Mapping[str, object]) -> _Settings:
    file = next((file for file in TEXT_SETTINGS if (source.folder / file).exists()), TEXT_SETTINGS[0])
    text = _Settings(source, file)
    text.require_only(plain, KNOWN_TEXT)
    return text


def _modes(pooling: _Settings) -> tuple[PoolingMode, ...]:
    if not pooling.values:
        raise CheckpointError(f"{pooling.where} is missing or empty")
    if (named := pooling.values.get("pooling_mode")) is None:
        return tuple(mode for key, mode in MODE_SWITCHES.items() if pooling.get(key, bool)) or ("mean",)
    modes = tuple(named) if isinstance(named, list) else (named,)
    if not modes or any(mode not in MODE_SWITCHES.values() for mode in modes):
        raise pooling.refusal("pooling_mode", f"must be among {', '.join(MODE_SWITCHES.values())}")
    return modes


def _prompts(model: _Settings) -> tuple[dict[str, str], str | None]:
    prompts = {name: "" if text is None else text for name, text in model.get("prompts", dict, {}).items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise model.refusal("prompts", "must map names to text")
    default = model.get("default_prompt_name", str)
    if default is not None and default not in prompts:
        raise model.refusal("default_prompt_name", "is not one of its prompts")
    return prompts, default


def _tokenizer_length(source: Source) -> int | None:
    """Newer versions keep the length only here. A tokenizer without one has a huge number, maybe a float."""
    length = source.read_json(TOKENIZER_SETTINGS).get("model_max_length")
    return length if type(length) is int and 0 < length < 2**31 else None
