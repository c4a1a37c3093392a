"""A request to copy for every route, grouped by job. `/docs` shows them, and a test runs them in order."""

from dataclasses import dataclass
from typing import Any

from truestep.config import Task


@dataclass(frozen=True)
class Example:
    body: dict[str, Any] | None = None
    task: Task | None = "generate"  # of the model to name, where there are several; None names none
    images: bool = False  # whether that model must take them
    query: str = ""
    file: str = ""  # sent as the body
    note: str = ""  # what must hold for it to work


_MESSAGES = [{"role": "user", "content": "Why is the sky blue?"}]
_TEXTS = ["Air scatters blue light most.", "Whales are mammals."]
_RERANK = Example({"query": "Why is the sky blue?", "documents": _TEXTS}, "rerank")
_HEARTBEAT = {"url": "http://replica.example:8000", "role": "replica", "instance": "1", "model": "my-model"}

_OF_A_MODEL = Example()
_OF_THE_SERVER = Example(task=None)
_STORED = Example(task=None, note="`RESPONSE_ID` is the `id` in a reply of `/v1/responses`.")
_CONTROL = "Needs `--weight-transfer` or `--update-root`."
_GLOO = "Needs `--weight-transfer gloo`, and a trainer"

JOBS: dict[str, dict[str, Example]] = {
    "Generate text": {
        "POST /v1/chat/completions": Example({"messages": _MESSAGES, "max_tokens": 32}),
        "POST /v1/completions": Example({"prompt": "The sky is blue because", "max_tokens": 32}),
        "POST /v1/responses": Example({"input": "Why is the sky blue?", "max_output_tokens": 32}),
        "GET /v1/responses/{response_id}": _STORED,
        "DELETE /v1/responses/{response_id}": _STORED,
        "POST /v1/messages": Example({"messages": _MESSAGES, "max_tokens": 32}),
    },
    "Score responses": {
        "POST /v1/logprobs": Example(
            {
                "messages": _MESSAGES,
                "responses": ["Air scatters blue light.", "It is not."],
                "top_logprobs": 2,
            }
        ),
        "POST /score": Example(
            {"question": "What is this?", "image_paths": {"front": "front.png"}, "response_ids": [64, 65]},
            images=True,
            note="Needs a model that takes images, and `front.png` below `--media-root`.",
        ),
        "POST /inference/v1/generate": Example(
            {"token_ids": [64, 65, 66], "sampling_params": {"max_tokens": 8, "prompt_logprobs": 1}}
        ),
        "POST /generate": Example(
            {"text": "The sky is", "sampling_params": {"max_new_tokens": 8}, "return_logprob": True}
        ),
    },
    "Embed and rerank": {
        "POST /v1/embeddings": Example({"input": _TEXTS}, "embed"),
        "POST /v1/rerank": _RERANK,
        "POST /v2/rerank": _RERANK,
        "POST /rerank": _RERANK,
    },
    "Work with tokens": {
        "POST /tokenize": Example({"prompt": "The sky is blue", "return_token_strs": True}),
        "POST /detokenize": Example({"tokens": [64, 65, 66]}),
        "POST /v1/messages/count_tokens": Example({"messages": _MESSAGES}),
        "GET /tokenizer_info": _OF_A_MODEL,
    },
    "Stand in for Ollama": {
        "POST /api/chat": Example({"messages": _MESSAGES, "stream": False, "options": {"num_predict": 32}}),
        "POST /api/generate": Example({"prompt": "Why is the sky blue?", "options": {"num_predict": 32}}),
        "POST /api/embed": Example({"input": _TEXTS}, "embed"),
        "POST /api/embeddings": Example({"prompt": _TEXTS[0]}, "embed"),
        "POST /api/show": Example({}),
        "GET /api/tags": _OF_THE_SERVER,
        "GET /api/ps": _OF_THE_SERVER,
        "GET /api/version": _OF_THE_SERVER,
    },
    "Watch the server": {
        "GET /health": _OF_THE_SERVER,
        "GET /metrics": _OF_THE_SERVER,
        "GET /v1/models": _OF_THE_SERVER,
        "GET /v1/models/{model}": _OF_A_MODEL,
        "GET /version": _OF_A_MODEL,
        "GET /server_info": _OF_A_MODEL,
    },
    "Change weights and adapters": {
        "POST /v1/load_lora_adapter": Example(
            {"lora_name": "tuned", "lora_path": "adapter"},
            note="Needs the folder `adapter` below `--update-root`.",
        ),
        "POST /v1/unload_lora_adapter": Example({"lora_name": "tuned"}, None),
        "POST /update_weights_from_disk": Example(
            {"model_path": "step-100"}, note="Needs the folder `step-100` below `--update-root`."
        ),
        "POST /update_weights_from_stream": Example(
            query="weight_version=step-200", file="model.safetensors", note="Needs `--weight-transfer`."
        ),
        "POST /reset_prefix_cache": _OF_THE_SERVER,
        "POST /reset_encoder_cache": _OF_THE_SERVER,
    },
    "Pause and sleep": {
        "POST /pause": Example(query="mode=wait", note=_CONTROL),
        "GET /is_paused": _OF_A_MODEL,
        "POST /resume": Example(note=_CONTROL),
        "POST /sleep": Example(query="level=1", note=_CONTROL),
        "GET /is_sleeping": _OF_A_MODEL,
        "POST /wake_up": Example(note=_CONTROL),
    },
    "Receive a trainer's broadcast": {
        "GET /get_world_size": _OF_THE_SERVER,
        "POST /init_weight_transfer_engine": Example(
            {
                "init_info": {
                    "master_address": "trainer.example",
                    "master_port": 29500,
                    "rank_offset": 1,
                    "world_size": 2,
                }
            },
            note=f"{_GLOO} that opens the group at that address.",
        ),
        "POST /start_weight_update": Example(note=f"{_GLOO} whose group was joined."),
        "POST /update_weights": Example(
            {"update_info": {"names": ["model.norm.weight"], "dtype_names": ["float32"], "shapes": [[4096]]}},
            note=f"{_GLOO} that broadcasts these tensors meanwhile. Repeat it until all are sent.",
        ),
        "POST /finish_weight_update": Example(
            query="weight_version=step-300", note=f"{_GLOO} that has sent every tensor."
        ),
    },
    "Join a fleet": {
        "POST /fleet/join": Example(_HEARTBEAT, None, note="`url` is where the gateway reaches the replica."),
        "POST /fleet/leave": Example(_HEARTBEAT, None),
    },
}
