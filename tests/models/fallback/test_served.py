"""The fallback through a real server, and through the engine on the simulated GPU."""

import shutil
from pathlib import Path

import pytest

from tests.checkpoints import reference_greedy, write_checkpoint
from tests.faults.fault_server import FaultServer
from tests.models.ranks import prompts
from tests.worker.devices.test_cuda_engine import assert_matches_transformers, greedy, serve

DRAFTS = {"method": "ngram", "adaptive": False, "num_speculative_tokens": 2, "prompt_lookup_min": 1}


@pytest.fixture
def olmo3(tmp_path):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 11}
    return write_checkpoint(tmp_path / "model", "olmo3", **layers)


def test_streams_keep_to_transformers_tokens_across_a_killed_rank_and_a_prefix_hit(olmo3, tmp_path):
    asked = prompts(40, 5, 21)
    expected = reference_greedy(olmo3, asked, 24)
    settings = {"dtype": "float32", "num_kv_blocks": 32, "max_num_batched_tokens": 32}
    with FaultServer(tmp_path, olmo3, speculative_config=DRAFTS, **settings) as server:

        def generate():
            calls = [server.submit(each, max_tokens=24, temperature=0, ignore_eos=True) for each in asked]
            return [call.result().token_ids for call in calls]

        server.wait_for_standbys()
        # The standby has only the shared memory to go by.
        shutil.rmtree(olmo3)
        server.injector.inject("kill", "after drafts", 0)
        assert generate() == expected
        (incident,) = server.new_incidents()
        assert (incident.cause, incident.action) == ("crash", "swap")
        assert generate() == expected
        assert server.metric("bulkhead_prefix_cache_hit_tokens_total") > 0
        assert "libtorch" not in Path(f"/proc/{server.stub().pid}/maps").read_text()


def test_the_cuda_device_runs_it_without_graphs(olmo3, tmp_path):
    rounds = [[(prompt, greedy(2)) for prompt in prompts(14, 2)]]
    run = serve(olmo3, tmp_path, rounds, max_num_seqs=2, standby=False)
    assert_matches_transformers(run)
    assert not any(step.graph for step in run.steps)
    assert set((tmp_path / "launches").read_text().splitlines()) == {"known"}
    assert not (tmp_path / "waits").exists()
