"""A hybrid model on the simulated device: graphs, draft tokens, a swap and a prefix hit in one run."""

from dataclasses import replace

from bulkhead.gpu_check.random_model import make_prompts
from bulkhead.supervisor.incidents.reports import list_reports, read_report
from tests.models.families import MODELS
from tests.worker.devices.test_cuda_engine import MIXED_GRAPH, assert_matches_transformers, greedy, serve

_SMALL = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}


def test_cuda_states_follow_graphs_drafts_a_swap_and_a_prefix_hit(tmp_path):
    model = MODELS["qwen3_5_text"]
    replace(model, config=model.config | _SMALL).write(tmp_path / "model")
    (folder := tmp_path / "incidents").mkdir()
    (folder / "fault-kill").touch()
    (prompt,) = make_prompts([20])
    # The rank is killed at the first request's fourth token. The second's drafts are a 7 and a wrong 8.
    together = [(prompt, greedy(6)), ([7, 7, 7, 8, 9, 7], greedy(7, allowed_token_ids=[7]))]
    speculation = {"method": "ngram", "adaptive": False, "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    rounds = [together, [(prompt, greedy(2))]]
    run = serve(tmp_path / "model", folder, rounds, max_num_seqs=3, speculative_config=speculation)

    assert_matches_transformers(run)
    assert 0 < run.stats.accepted_guesses < run.stats.guessed_tokens
    assert run.stats.prefix_hit_tokens == 16
    (incident,) = map(read_report, list_reports(folder))
    assert (incident.action, incident.outcome) == ("swap", "recovered")
    assert {step.graph for step in run.steps} >= {1, MIXED_GRAPH}
    assert any(step.drafts and step.graph for step in run.steps)
    assert set((folder / "launches").read_text().splitlines()) == {"known"}
    assert not (folder / "waits").exists() and not (folder / "disabled").exists()
