"""A draft model and an MTP head in an engine on the simulated device."""

import pytest

from tests.checkpoints import write_checkpoint
from tests.models.mtp_heads import write_agreeing_head
from tests.sampled import sample
from tests.worker.devices.test_cuda_engine import PROMPTS, assert_matches_transformers, greedy, serve


@pytest.mark.parametrize("method", sample(["draft_model", "mtp"], ["draft_model"]))
def test_cuda_drafts_are_accepted_with_no_new_kernel_variant_and_no_hidden_wait(tmp_path, method):
    if method == "mtp":
        model = write_agreeing_head(tmp_path / "model", "glm4_moe")
    else:
        model = write_checkpoint(tmp_path / "model", num_hidden_layers=1)
    speculation = {"method": method, "model": model, "num_speculative_tokens": 2, "adaptive": False}
    rounds = [[(PROMPTS[3], greedy(7))]]
    run = serve(model, tmp_path, rounds, max_num_seqs=1, standby=False, speculative_config=speculation)
    assert_matches_transformers(run)
    assert run.stats.accepted_guesses >= 3
    assert set((tmp_path / "launches").read_text().splitlines()) == {"known"}
    assert not (tmp_path / "waits").exists()
