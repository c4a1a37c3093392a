"""The replies of the routes that OpenAI lacks. A field with a default is present only where it applies."""

# ruff: noqa: RUF012  (these are pydantic models)

from typing import Literal

from truestep.server.reference.openai_replies import ChatLogprobs, FromWeights, PromptLogprobs, Reply, Usage


class ScoredResponse(Reply):
    index: int
    token_ids: list[int]
    token_logprobs: list[float] | str
    """As `base64`, this and the arrays below are little-endian float32 or int32, row after row."""
    top_ids: list[list[int]] | str = []
    """With `top_logprobs`; best first."""
    top_logprobs: list[list[float]] | str = []
    candidate_logprobs: list[list[float]] | str = []
    """With `candidate_ids`."""
    entropy: list[float] | str = []
    """With `return_entropy`; in nats."""


class ScoringUsage(Reply):
    prompt_tokens: int
    response_tokens: int
    total_tokens: int
    cached_tokens: int


class ScoredResponses(FromWeights):
    object: Literal["list"]
    temperature: float
    encoding_format: Literal["float", "base64"]
    data: list[ScoredResponse]
    usage: ScoringUsage


class ViewScores(Reply):
    token_logps: list[float]
    prompt_tokens: int
    response_tokens: int


class TokenChoice(Reply):
    index: int
    token_ids: list[int]
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length"]


class TokenGeneration(FromWeights):
    request_id: str
    choices: list[TokenChoice]
    prompt_logprobs: PromptLogprobs | None
    usage: Usage


class SglangFinish(Reply):
    type: Literal["stop", "length"]
    length: int | None = None
    matched: str | int | None = None


SglangRow = tuple[float | None, int, str | None]


class SglangMeta(Reply):
    id: str
    finish_reason: SglangFinish
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    weight_version: str
    input_token_logprobs: list[SglangRow] = []
    """With `return_logprob`: rows of score, id and text."""
    output_token_logprobs: list[SglangRow] = []
    input_top_logprobs: list[list[SglangRow] | None] = []
    """With `top_logprobs_num`."""
    output_top_logprobs: list[list[SglangRow]] = []


class SglangResult(Reply):
    text: str
    output_ids: list[int]
    meta_info: SglangMeta
    weights_version: str


class Tokens(Reply):
    tokens: list[int]
    count: int
    max_model_len: int
    token_strs: list[str] = []
    """With `return_token_strs`."""


class Text(Reply):
    prompt: str


class TokenizerInfo(Reply):
    eos_token: str | None
    bos_token: str | None
    pad_token: str | None
    chat_template: str | None


class EncoderState(Reply):
    url: str
    live: bool
    in_flight: int
    problem: str | None


class Health(Reply):
    ok: bool
    model: str
    weights_version: str
    tokenizer_size: int
    tokenizer_sha256: str
    num_views: int | None
    view_order: list[str] | None
    encoders: list[EncoderState] = []
    """With encoder workers."""
    pending_update: dict[str, float] = {}
    """While new weights wait for earlier calls, and new calls for them: `seconds_waited`, `calls_ahead`."""


class ReplicaOutcome(Reply):
    url: str
    success: bool
    problem: str | None


class Update(Reply):
    success: Literal[True]
    lora_name: str | None = None
    adapter_version: str | None = None
    message: str | None = None
    weights_version: str | None = None
    weights_id: str | None = None
    replicas: list[ReplicaOutcome] = []
    """From a gateway: which replicas took the update."""
