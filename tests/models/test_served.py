"""The least ordinary models through a real engine: two rank processes, shared memory and a swap."""

import os
import queue
import signal

import pytest

from bulkhead import Engine, SamplingParams
from tests.checkpoints import reference_greedy
from tests.models.quantized import FORMATS
from tests.models.ranks import prompts


@pytest.mark.parametrize("name", ["opt-350m-layout", "awq-mixture"])
def test_a_stream_keeps_to_transformers_tokens_across_a_killed_rank(variant, quantized, name):
    folder, plain = quantized(name) if name in FORMATS else (variant(name), variant(name))
    (prompt,), outputs, tokens, killed = prompts(20), queue.SimpleQueue(), [], []
    with Engine(folder, dtype="float32", tensor_parallel_size=2, standby=False, num_kv_blocks=64) as engine:
        victim = engine.stats().active_pids[1]

        def listen(output):
            if not killed:
                killed.append(os.kill(victim, signal.SIGKILL))
            outputs.put(output)

        engine.submit(prompt, SamplingParams(max_tokens=24, temperature=0, ignore_eos=True), listen)
        while len(tokens) < 24:
            tokens += outputs.get(timeout=120).outputs[0].token_ids
        assert sum(engine.stats().restarts.values()) == 1
    assert [tokens] == reference_greedy(plain, [prompt], 24)
