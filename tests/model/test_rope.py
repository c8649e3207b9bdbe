"""Each scaling at the sizes of real models, against transformers."""

import pytest
import torch
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from warmkv.engine.models.rope import read_scaling

LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 8.0},
        LLAMA3,
        LLAMA3 | {"high_freq_factor": 1.0},
        YARN,
        YARN | {"factor": None},
        YARN | {"truncate": False, "beta_fast": 16, "beta_slow": 2},
        YARN | {"truncate": False, "beta_fast": 4, "beta_slow": 4},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.2},
        YARN | {"attention_factor": 1.3},
        YARN | {"original_max_position_embeddings": 64},
        YARN | {"attn_factor": 0.8782488562869419},
    ],
)
def test_frequencies_and_amplitude_equal_those_of_transformers(scaling, head_size):
    rope = {"rope_theta": 5e5, "original_max_position_embeddings": 8192} | scaling
    config = LlamaConfig(head_dim=head_size, max_position_embeddings=131072, rope_parameters=rope)
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)

    ours = read_scaling(config.rope_parameters, head_size, config.max_position_embeddings).rope

    unscaled = 1 / 5e5 ** (torch.arange(0, head_size, 2) / head_size)
    torch.testing.assert_close(unscaled * torch.tensor(ours.speeds), frequencies, rtol=2e-6, atol=0)
    assert ours.amplitude == pytest.approx(amplitude)
