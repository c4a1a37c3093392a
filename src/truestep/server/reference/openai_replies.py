"""The replies of OpenAI's routes. A field with a default is present only where it applies."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class Reply(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, protected_namespaces=())


class FromWeights(Reply):
    model: str
    weights_version: str
    """The weights that computed the whole reply."""


class PromptDetails(Reply):
    cached_tokens: int
    """Prompt tokens that came from the prefix cache."""


class Usage(Reply):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class RankedToken(Reply):
    logprob: float
    rank: int
    decoded_token: str


PromptLogprobs = list[dict[str, RankedToken] | None]


class Progress(Reply):
    token_ids: list[int]
    characters: int
    cached_tokens: int


class Choice(Reply):
    index: int
    """Choice `i` of prompt `p` has the index `p × n + i`."""
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    stop_reason: str | int | None
    """The stop string or token id that matched."""
    token_ids: list[int] = []
    """With `return_token_ids`."""
    prompt_token_ids: list[int] = []
    """With `return_token_ids`."""
    progress: Progress | None = None
    """With `resume`: what another replica needs to go on from this chunk."""


class Generated(FromWeights):
    id: str
    created: int
    system_fingerprint: str | None
    """Servers with the same one give a seeded request the same bits."""
    usage: Usage | None = None
    """In a stream, only as `stream_options` asks."""


class TextLogprobs(Reply):
    tokens: list[str]
    token_logprobs: list[float | None]
    text_offset: list[int]
    top_logprobs: list[dict[str, float] | None]


class TextChoice(Choice):
    text: str
    logprobs: TextLogprobs | None
    prompt_logprobs: PromptLogprobs = []
    """Null for the first token; then a map from ids, with the actual token first."""


class TextCompletion(Generated):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class Alternative(Reply):
    token: str
    logprob: float
    bytes: list[int] = []
    """In a chat reply."""
    token_id: int | None = None
    """On vLLM's token route."""


class ScoredToken(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(Reply):
    content: list[ScoredToken]


class FunctionCall(Reply):
    name: str | None = None
    arguments: str
    """JSON text; in a stream, its next piece."""


class Call(Reply):
    index: int | None = None
    """In a stream, where `id`, `type` and `function.name` come once."""
    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionCall


class Answer(Reply):
    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning_content: str | None = None
    """What a thinking model wrote before its answer."""
    tool_calls: list[Call] = []


class ChatChoice(Choice):
    message: Answer
    logprobs: ChatLogprobs | None


class ChunkChoice(Choice):
    delta: Answer
    logprobs: ChatLogprobs | None


class Chatted(Generated):
    prompt_token_ids: list[int] = []
    """With `return_token_ids`."""
    prompt_logprobs: PromptLogprobs = []
    """Null for the first token; then a map from ids, with the actual token first."""


class ChatCompletion(Chatted):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ChatChunk(Chatted):
    object: Literal["chat.completion.chunk"]
    choices: list[ChunkChoice]


class Embedding(Reply):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str
    """As `base64`, little-endian float32."""


class EmbeddingUsage(Reply):
    prompt_tokens: int
    total_tokens: int


class Embeddings(FromWeights):
    object: Literal["list"]
    data: list[Embedding]
    usage: EmbeddingUsage


class Model(Reply):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: str | None
    """For an adapter, the model that it applies to."""
    max_model_len: int
    weights_version: str
    weights_id: str | None = None
    """The same on all replicas that took the same update, whatever their weight format."""
    adapter_version: str | None = None
    updated: float | None = None
    """When an update last replaced it."""
    system_fingerprint: str | None = None
    replicas: int | None = None
    """From a gateway: how many can serve it now."""
    alias_of: list[str] = []
    """From a gateway."""


class Models(Reply):
    object: Literal["list"]
    data: list[Model]
