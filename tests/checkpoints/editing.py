"""Ways to spoil saved files, and to load them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from truestep.backends.eager.backend import EagerBackend
from truestep.checkpoints.weights import Weights
from truestep.models import load_model
from truestep.models.opening import open_checkpoint


def edit_json(path: Path, **fields: Any) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_tensors(path: Path, changes: dict[str, torch.Tensor | None]) -> None:
    """None removes a tensor."""
    tensors = load_file(path) | changes
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, path)


def load(folder: Path, progress: Callable[[int], None] | None = None) -> Weights:
    checkpoint = open_checkpoint(str(folder))
    weights = Weights(checkpoint, EagerBackend(threads=1), progress)
    load_model(checkpoint.config, weights)
    return weights


def assert_same_values(model: Path, plain: Path) -> None:
    ours, expected = open_checkpoint(str(model)).tensors, load_file(plain / "model.safetensors")
    assert ours.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(torch.tensor(ours[name].read()), tensor.float()), name
