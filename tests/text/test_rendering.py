import enum
from dataclasses import dataclass

import numpy as np
import pytest

from tests.support.templates import byte_tokenizer
from truestep.text.chat import normalize_messages

SHOWS_ALL = """{{ bos_token }}{{ tools | tojson(indent=2) }}{{ documents }}{{ extra }}
{% set ns = namespace(count=0) %}
  {% for m in messages %}
    {% if m.role == 'tool' %}{% continue %}{% endif %}
    {% set ns.count = ns.count + 1 %}
    {% generation %}{{ m | tojson }}{% endgeneration %}
  {% endfor %}
{{ dict(a=ns.count) }}{{ dict.fromkeys('ab') }}{{ strftime_now('%%') }}
{{ add_generation_prompt }}{{ eos_token }}
"""
TEMPLATES = [
    SHOWS_ALL,
    "{% for m in messages %}<{{ m.content }}>{% endfor %}",
    "{% for m in messages %}<{{ m.content | trim }}>{% endfor %}",
    "{{ messages[0].content }}",
    "{{ raise_exception('no') }}",
    "{{ messages.append(1) }}",
    "{{ dict.update(messages[0], a=1) }}{{ messages }}",
    "{{ namespace(_a=1) }}",
    "{% set ns = namespace() %}{% set ns._a = 1 %}",
    {"default": "{{ messages[-1].content }}", "tool_use": "{{ tools }}{{ messages[-1].content }}"},
]
MESSAGES = [
    {"role": "user", "content": "<é> & 'x'"},
    {"role": "assistant", "reasoning": "hm", "content": "a", "tool_calls": None},
    {"role": "tool", "content": "b"},
    {"role": "assistant", "thinking": "t", "reasoning_content": "r", "content": "It is "},
]


class Level(enum.StrEnum):
    LOW = "low"


@dataclass
class Point:
    x: int


def add(a: int) -> int:
    """Adds.

    Args:
        a: A number.
    """


VARIABLES = [
    {},
    {"tools": [{"z": "<", "a": None}], "documents": [{"title": "t"}], "bos_token": "B"},
    {"tools": (add,), "extra": [Level.LOW, Point(1), np.float32(2), object(), (1, True)]},
    {"tools": ["text"]},
    {"documents": ["text"]},
]


def outcome(function, *args, **options):
    try:
        return function(*args, **options)
    except Exception:
        return None


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_template_renders_or_fails_as_in_transformers(template):
    tokenizer = byte_tokenizer(template)
    for as_parts in (False, True):
        chat = normalize_messages(MESSAGES, "", as_parts)
        for variables in VARIABLES:
            for opens, continues in ((True, False), (False, False), (False, True)):
                options = {"add_generation_prompt": opens, "continue_final_message": continues, **variables}
                theirs = outcome(tokenizer.transformers.apply_chat_template, chat, tokenize=False, **options)
                assert outcome(tokenizer.render, chat, None, variables, opens, continues) == theirs


def test_the_comparison_is_not_between_two_failures():
    text = byte_tokenizer(SHOWS_ALL).render(normalize_messages(MESSAGES, ""), None, VARIABLES[2], True)
    assert "'low', {'x': 1}, 2.0, '<object>'" in text
