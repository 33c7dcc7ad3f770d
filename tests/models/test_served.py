"""The least ordinary models through a real engine: two rank processes, shared memory and a swap."""

import os
import queue
import shutil
import signal

import pytest

from bulkhead import Engine, SamplingParams
from bulkhead.polling import wait_until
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


@pytest.mark.parametrize("name", ["opt-350m-layout", "gptq-act-order"])
def test_new_standbys_attach_after_the_folder_is_deleted(variant, quantized, tmp_path, name):
    folder = shutil.copytree(quantized(name)[0] if name in FORMATS else variant(name), tmp_path / "model")
    greedy = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=1)
    with Engine(folder, tensor_parallel_size=2, num_kv_blocks=64, enable_prefix_caching=False) as engine:
        before = engine.generate(prompts(20), greedy)[0].outputs
        shutil.rmtree(folder)
        # The second swap goes to ranks that never saw the folder.
        for _ in range(2):
            standbys = wait_until(lambda: engine.stats().standby_pids, what="standbys")
            os.kill(engine.stats().active_pids[1], signal.SIGKILL)
            wait_until(lambda standbys=standbys: engine.stats().active_pids == standbys)
            assert engine.generate(prompts(20), greedy)[0].outputs == before
