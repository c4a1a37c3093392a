"""Text that the model writes itself, and what each of its matrices reads as that text passes through."""

import copy
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from truestep.backends.batch import NO_ADAPTER, SEGMENT, Batch
from truestep.backends.cache import CacheSpec, Full
from truestep.backends.protocol import Backend, Forward, Ops, Rows
from truestep.config import PAGE_TOKENS, EngineConfig
from truestep.engine.api import Engine
from truestep.images import ROPE_AXES
from truestep.models.blocks import GatedMlp, SelfAttention
from truestep.models.decoder import Decoder, Layer
from truestep.scores import Floats
from truestep.text.tokenizer import Tokenizer

PROMPTS = (
    "Tell me about the moons of Saturn.",
    "Write a JavaScript class for a shopping cart.",
    "Continue this novel: The letter arrived on a Tuesday, and",
    "Solve 3x + 7 = 2x - 11, and check the answer.",
    "Quels sont les plus beaux endroits à visiter au Canada ?",
    "My landlord has not returned my deposit. What can I do?",
    "Summarise the rise and fall of the Ottoman Empire.",
    "Write a poem about the first snow.",
    "List five countries as JSON, with their capitals and populations.",
    "How do central banks control inflation?",
    "请介绍一下中国的传统节日。",
    "Write an SQL query for the ten best-selling products of each month.",
    "I feel nervous about starting a new job. Any advice?",
    "What happens in a cell during mitosis?",
    "Write a dialogue between a detective and a witness.",
    "Prove that there are infinitely many primes.",
    "Plan three days in Tokyo for a family.",
    "Explica la diferencia entre el clima y el tiempo.",
    "Is free will compatible with determinism?",
    "Implement binary search in C, with comments.",
    "Write a news article about a local election.",
    "How do I bake bread without a machine?",
    "What are the symptoms and treatments of asthma?",
    "Draft a product description for wireless headphones.",
    "Wie funktioniert ein Elektromotor?",
    "A shop sells pens at $1.20 and pads at $3.45. What do 7 pens and 4 pads cost?",
    "Describe the rules of basketball.",
    "My Linux server is out of disk space. Which commands will help?",
    "Make a table of the main periods of Western art.",
    "Write a fairy tale with a talking animal.",
    "What are neural networks, and how are they trained?",
    "Hi! What can you help me with?",
)
REPLY_TOKENS = 192
TEXTS_AT_ONCE = 8  # bounds the memory of a layer's activations
# Some chat templates show today's date, which must not reach the weights.
FIXED_DATE = "{% macro strftime_now(format) %}01 Jan 2025{% endmacro %}"

Texts = Sequence[list[int]]


def write_texts(
    config: EngineConfig, tokenizer: Tokenizer, context: int, tokens: int, advance: Callable[[int], None]
) -> Texts:
    """Prompts with their replies, of which there are `tokens` tokens in all. Seeds make them repeatable."""
    length = min(REPLY_TOKENS, context // 2)
    prompts = [prompt[: context - length] for prompt in _encode_prompts(tokenizer)]
    room = sum(len(prompt) + length + config.block_size for prompt in prompts)
    texts: list[list[int]] = []
    with Engine(
        config.model,
        revision=config.revision,
        threads=config.threads,
        isa=config.isa,
        backend="native",
        task="generate",
        kv_cache_tokens=room,
        weight_cache="off",  # the unquantised model is not the one that will be served
    ) as engine:
        while tokens:
            length = min(length, tokens)
            batch = [list(prompt) for prompt in prompts[: tokens // length]]
            for delta in engine.stream(batch, max_tokens=length, ignore_eos=True, seed=len(texts)):
                batch[delta.prompt_index] += delta.token_ids
                advance(len(delta.token_ids))
            texts += batch
            tokens -= length * len(batch)
    return texts


def _encode_prompts(tokenizer: Tokenizer) -> Texts:
    if tokenizer.chat_template is None:
        return [tokenizer.encode(f"{prompt}\n") for prompt in PROMPTS]
    undated = copy.copy(tokenizer.transformers)
    undated.chat_template = FIXED_DATE + tokenizer.chat_template
    encode = Tokenizer(undated).encode_chat
    return [encode([{"role": "user", "content": prompt}]) for prompt in PROMPTS]


class Activations:
    """Carries the texts through a decoder, one layer at a time."""

    def __init__(self, decoder: Decoder, backend: Backend, texts: Texts) -> None:
        self._backend = backend
        self._batches = [texts[at : at + TEXTS_AT_ONCE] for at in range(0, len(texts), TEXTS_AT_ONCE)]
        embed = backend.compile(lambda ops: ops.embed(decoder.table), None, None)
        self._residuals = [_hidden(embed.run(_batch(batch)).hidden) for batch in self._batches]

    def pass_through(self, layer: Layer) -> Iterator[tuple[Floats, Floats, Floats, Floats]]:
        """For each batch of texts, the inputs of the layer's four matrices, in order."""
        for index, texts in enumerate(self._batches):
            *inputs, self._residuals[index] = self._run_layer(layer, texts, self._residuals[index])
            yield inputs[0], inputs[1], inputs[2], inputs[3]

    def _run_layer(self, layer: Layer, texts: Texts, x: Floats) -> list[Floats]:
        attention, mlp = layer.attention, layer.mlp
        assert isinstance(attention, SelfAttention) and isinstance(mlp, GatedMlp)
        spec = CacheSpec([Full([attention.spec])], PAGE_TOKENS, np.dtype(np.float32))
        cache = self._backend.cache(spec, [sum(map(_pages, texts))])

        def run(step: Callable[..., Rows], *inputs: Floats) -> Floats:
            widths = [each.shape[1] for each in inputs]
            forward: Forward = lambda ops: step(ops, *ops.split(ops.inputs(sum(widths)), widths))  # noqa: E731
            program = self._backend.compile(forward, None, cache)
            return _hidden(program.run(_batch(texts, np.hstack(inputs))).hidden)

        def attend(ops: Ops, rows: Rows) -> Rows:
            return attention(ops, rows, ops.rope_angles(layer.rope) if layer.rope else None)

        normed = run(layer.attention_norm, x)
        attended = run(attend, normed)
        x = run(attention.output, attended, x)
        mlp_normed = run(layer.mlp_norm, x)
        inner = run(mlp.hidden, mlp_normed)
        return [normed, attended, mlp_normed, inner, run(mlp.down, inner, x)]


def _pages(text: list[int]) -> int:
    return -(-len(text) // PAGE_TOKENS)


def _batch(texts: Texts, inputs: Floats | None = None) -> Batch:
    segments, pages = np.zeros(len(texts), SEGMENT), [_pages(text) for text in texts]
    segments["rows"] = [len(text) for text in texts]
    segments["row"] = np.cumsum(segments["rows"]) - segments["rows"]
    segments["table"] = np.cumsum(pages) - pages
    positions = np.concatenate([np.arange(len(text), dtype=np.int32) for text in texts])
    inputs = np.zeros((0, 0), np.float32) if inputs is None else inputs
    return Batch(
        token_ids=np.concatenate(texts, dtype=np.int32),
        rope_positions=positions[:, None].repeat(ROPE_AXES, axis=1),
        adapter_slots=np.full(len(positions), NO_ADAPTER, np.int32),
        segments=segments,
        blocks=np.arange(sum(pages), dtype=np.int32)[None],
        readout_rows=np.zeros(0, np.int32),
        embedded_rows=np.arange(len(inputs), dtype=np.int32),
        embeddings=inputs,
    )


def _hidden(rows: Floats | None) -> Floats:
    assert rows is not None, "a program without a head returns its rows"
    return rows
