"""A real model against transformers in float32."""

import numpy as np
import pytest

from tests.support.models import SMOL, reference_logprobs

PROSE = """\
The harbour town woke slowly in winter. Long before the sun cleared the headland, the baker had lit her \
ovens, and the smell of bread drifted down the narrow streets towards the water, where a handful of boats \
knocked against the quay. Most of the fleet had been sold years ago. The men who remained went out for crab \
and lobster, came back by noon, and spent the afternoon mending pots and arguing about the price of fuel.

At the top of the hill stood a library, built in 1887 by a merchant who had made his fortune in salt and \
had never learned to read. Its keeper was a retired teacher named Margaret Ellis, who opened the doors at \
nine whether or not anyone was waiting. One morning in February, while moving a cabinet away from a damp \
wall, she found a bundle of notebooks wrapped in oilcloth. They held the height of every tide for forty \
years, measured twice a day against the same stone step, together with the wind, the pressure of the air \
and an occasional remark about the weather or the neighbours.

She wrote to the university, expecting nothing. Three weeks later a young scientist arrived on the bus with \
a camera and a box of cotton gloves. He explained that long records of the sea are rare, and that a careful \
amateur can be worth more than an expensive instrument, provided that the point of reference has not moved. \
So they walked down to the quay and looked for the step. It was still there, green with weed, and a mason's \
mark on its edge matched a drawing on the first page of the earliest book.

The work of copying took all summer. Children from the school typed the figures in pairs, so that each could \
catch the other's mistakes, and the fishermen were asked to explain the words that nobody else understood. \
When the numbers were finally plotted, they showed the pull of the moon, the slower rhythm of the seasons, \
and the sharp spike of a storm that had once carried away the chapel roof. Beneath all of these ran a gentle \
slope. The water had been rising, by about the thickness of a coin each year, since before anyone now living \
was born.

The council read the report in October and, after a long evening, voted to raise the sea wall by half a \
metre. Margaret put the notebooks in a glass case near the door. Then she bought a new one, ruled its pages \
into columns, and went down the hill to see how high the tide had come that night.
"""


@pytest.fixture(scope="module")
def reference():
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(SMOL).encode(PROSE)[:512]
    assert len(tokens) == 512
    return tokens, reference_logprobs(SMOL, tokens)[np.arange(511), tokens[1:]]


@pytest.mark.parametrize(("cache", "most", "mean"), [("float16", 0.02, 0.002), ("float32", 0.001, 0.001)])
def test_prose_scores_equal_transformers(start, reference, cache, most, mean):
    tokens, expected = reference
    engine = start(SMOL, kv_cache_dtype=cache, threads=2)
    errors = np.abs(engine.score(tokens[:1], [tokens[1:]])[0].token_logprobs - expected)
    print(f"{cache} cache: largest error {errors.max():.6f}, mean {errors.mean():.6f}")
    assert errors.max() < most and errors.mean() < mean


def test_a_real_chat_answers_stops_and_rescores_exactly(start):
    engine, messages = start(SMOL), [{"role": "user", "content": "What is the capital of France?"}]
    (choice,) = engine.chat(messages, temperature=0, max_tokens=60, logprobs=3).choices
    assert "Paris" in choice.text and "<|im_end|>" not in choice.text
    assert (choice.finish_reason, choice.stop_reason) == ("stop", None)
    assert engine.score(messages=messages, responses=[choice.token_ids], top_k=3) == [choice.scores]
