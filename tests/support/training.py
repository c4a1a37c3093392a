"""A trainer's side of a training loop."""

import socket
from datetime import timedelta

import numpy as np
import pytest
import torch
from torch import distributed

IDS = list(range(200, 230))


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def trained(folder, seed=1, dtype="auto"):
    """The checkpoint in transformers, after every parameter has moved."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    return model


def trainer_scores(model):
    with torch.no_grad():
        logprobs = model(torch.tensor([IDS])).logits[0].float().log_softmax(-1).numpy()
    return logprobs[np.arange(len(IDS) - 1), IDS[1:]]


def served_scores(api, **fields):
    return api.post("/v1/logprobs", prompt=IDS[:1], responses=[IDS[1:]], **fields)["data"][0][
        "token_logprobs"
    ]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def trainer_group(info):
    """Rank 0 of the group that `init_info` describes."""
    size, timeout = info["world_size"], timedelta(seconds=60)
    listener = socket.create_server((info["master_address"], info["master_port"]))  # else on every interface
    store = distributed.TCPStore(
        *listener.getsockname(), size, is_master=True, timeout=timeout, master_listen_fd=listener.detach()
    )
    return distributed.ProcessGroupGloo(store, 0, size, timeout)


def broadcast_packed(tensors, group, buffer_bytes=1 << 30):
    """As vLLM's producer packs them: a broadcast goes out once it is over the buffer's size."""
    waiting = []
    for tensor in tensors:
        waiting.append(tensor.detach().contiguous().view(torch.uint8).view(-1))
        if sum(map(len, waiting)) > buffer_bytes:
            group.broadcast(torch.cat(waiting), 0).wait()
            waiting = []
    if waiting:
        group.broadcast(torch.cat(waiting), 0).wait()
