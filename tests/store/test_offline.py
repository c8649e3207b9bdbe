"""`LLM` with a store, on the real model and across processes."""

import subprocess
import sys

from tests.support.models import SMOL
from warmkv import LLM, SamplingParams

PROMPT = "The quick brown fox jumps over the lazy dog. " * 12
SETTINGS = {"device": "cpu", "kv_cache_tokens": 1024, "kv_store_gb_per_day": 0}
SCRIPT = f"""
import sys
from warmkv import LLM, SamplingParams
llm = LLM({SMOL!r}, kv_store_dir=sys.argv[1], **{SETTINGS!r})
[result] = llm.generate({PROMPT!r}, SamplingParams(seed=1, max_tokens=6, logprobs=2))
print(result.num_cached_tokens, result.outputs)
"""


def test_a_program_stores_its_pool_as_it_ends_and_the_next_gets_the_same_bits(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    llm = LLM(SMOL, kv_store_dir=tmp_path, **SETTINGS)
    [result] = llm.generate(PROMPT, SamplingParams(seed=1, max_tokens=6, logprobs=2))
    assert printed == f"0 {result.outputs}\n"
    assert result.num_cached_tokens == (len(result.prompt_token_ids) - 1) // 16 * 16
