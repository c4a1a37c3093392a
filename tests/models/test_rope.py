import hashlib

import pytest
from numpy.testing import assert_array_max_ulp
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from truestep.errors import CheckpointError
from truestep.models.rope import make_rope

YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 32768}
CASES = [
    {"rope_type": "default", "rope_theta": 100_000},
    {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0},
    {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0},
    {
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    YARN,
    YARN | {"factor": None},
    YARN | {"truncate": False, "beta_fast": 16.0, "beta_slow": 2.0},
    YARN | {"attention_factor": 1.5},
    YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
]


@pytest.mark.parametrize("width", [24, 128])
@pytest.mark.parametrize("parameters", CASES)
def test_frequencies_follow_transformers(parameters, width):
    config = LlamaConfig(head_dim=width, max_position_embeddings=131072, rope_parameters=dict(parameters))
    expected = LlamaRotaryEmbedding(config)
    rope = make_rope(config.rope_parameters, width, 131072)
    # PyTorch's pow is not always correctly rounded.
    assert_array_max_ulp(rope.frequencies, expected.inv_freq.numpy(), maxulp=2)
    assert rope.magnitude == pytest.approx(expected.attention_scaling, rel=1e-12)


def test_frequencies_are_the_same_bits_on_every_machine():
    content = b"".join(make_rope(case, 128, 131072).frequencies.tobytes() for case in CASES)
    assert hashlib.sha256(content).hexdigest()[:16] == "acc45999304e4ad1"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_type": "longrope"}, "'longrope' is not supported"),
        ({"mrope_section": [4, 4, 4]}, "mrope_section"),
        ({"factor": -1}, "factor must be a number above 0"),
        ({"rope_theta": "big"}, "rope_theta"),
    ],
)
def test_other_parameters_are_refused_by_name(change, message):
    with pytest.raises(CheckpointError, match=message):
        make_rope(YARN | change, 24, 512)
