"""The whole engine on the simulated device. A run serves many tests, as each step takes long."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from bulkhead import Engine, SamplingParams
from bulkhead.errors import Unsupported
from bulkhead.gpu_check.random_model import make_prompts
from bulkhead.supervisor.incidents.reports import list_reports, read_report
from tests.checkpoints import TOKENIZER_SIZE, reference_model, write_adapter

MIXED_GRAPH = 16
PROMPTS = make_prompts([20, 1, 37, 5])


def greedy(tokens, **rules):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0, **rules)


def serve(model, folder, rounds, adapter=None, **settings):
    """Each round is a list of prompts with their parameters."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        with Engine(
            model,
            device="cuda",
            dtype="float32",
            max_num_batched_tokens=32,
            hang_timeout_s=120,
            collective_timeout_s=120,
            enable_lora=bool(adapter),
            incident_dir=str(folder),
            worker_cls=f"{Path(__file__).with_name('audited.py')}:AuditedWorker",
            **settings,
        ) as engine:
            if adapter:
                engine.add_lora("tuned", adapter)
            served = []
            for requests in rounds:
                prompts, params = map(list, zip(*requests, strict=True))
                served += zip(prompts, params, engine.generate(prompts, params, progress=False), strict=True)
            stats = engine.stats()
    steps = [SimpleNamespace(**json.loads(line)) for line in (folder / "audit").read_text().splitlines()]
    return SimpleNamespace(
        info=engine.info, stats=stats, served=served, steps=steps, folder=folder, model=model, adapter=adapter
    )


@torch.no_grad()
def assert_matches_transformers(run):
    for prompt, params, output in run.served:
        (sample,) = output.outputs
        assert len(sample.token_ids) == params.max_tokens
        model = reference_model(run.model, run.adapter if params.lora_name else None)
        logits = model(torch.tensor([prompt + sample.token_ids])).logits[0, len(prompt) - 1 : -1]
        allowed = torch.tensor(params.allowed_token_ids or range(TOKENIZER_SIZE))
        tokens = allowed[logits[:, allowed].argmax(1)]
        assert sample.token_ids == tokens.tolist()
        logprobs = [
            found[token].logprob for found, token in zip(sample.logprobs, sample.token_ids, strict=True)
        ]
        assert logprobs == pytest.approx(logits.log_softmax(1)[range(len(tokens)), tokens].tolist(), abs=1e-3)


@pytest.fixture(scope="module")
def run(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("interpreted")
    (folder / "fault-kill").touch()
    together = [
        (PROMPTS[0], greedy(9)),  # The rank is killed at its fourth token.
        (PROMPTS[1], greedy(2)),
        (PROMPTS[2], greedy(6, lora_name="tuned")),
        # It waits for a row, and so starts beside the others' decoding. Each draft is a 7 and a wrong 8.
        ([7, 7, 7, 8, 9, 7], greedy(5, lora_name="tuned", allowed_token_ids=[7])),
    ]
    rounds = [together, [(PROMPTS[3], greedy(1))]]
    adapter = write_adapter(tmp_path_factory.mktemp("adapter"), tiny_llama, seed=0)
    speculation = {"method": "ngram", "adaptive": False, "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    return serve(tiny_llama, folder, rounds, adapter, max_num_seqs=3, speculative_config=speculation)


def test_cuda_engine_generates_what_transformers_and_peft_do(run):
    assert run.info.device == "cuda"
    assert_matches_transformers(run)
    assert 0 < run.stats.accepted_guesses < run.stats.guessed_tokens


def test_cuda_steps_of_every_mix_replay_a_graph_unless_they_are_too_large(run):
    for step in run.steps:
        decode_graph = 1 if len(step.counts) == 1 else 3
        mixed_graph = MIXED_GRAPH if sum(step.counts) <= MIXED_GRAPH else 0
        assert step.graph == (decode_graph if max(step.counts) == 1 else mixed_graph)
    assert {step.graph for step in run.steps} >= {0, 3, MIXED_GRAPH}
    mixed = [step for step in run.steps if step.graph == MIXED_GRAPH]
    assert any(1 in step.counts and step.adapted and not step.drafts for step in mixed)
    assert any(step.standby and step.adapted and step.drafts for step in mixed)
    assert any(step.standby and not step.adapted for step in mixed)


def test_cuda_standby_takes_over_the_cache_of_a_killed_rank(run):
    (incident,) = map(read_report, list_reports(run.folder))
    assert (incident.cause, incident.action, incident.outcome) == ("crash", "swap", "recovered")


def test_cuda_runner_passes_no_operand_that_would_compile_a_new_variant(run):
    assert set((run.folder / "launches").read_text().splitlines()) == {"known"}


def test_cuda_step_has_no_operation_that_waits_for_the_device(run):
    assert not (run.folder / "waits").exists()


def test_cuda_mixed_graphs_hold_the_collectives_of_two_stages_of_two_ranks(tiny_llama, tmp_path):
    # The second prompt waits for the only row.
    rounds = [[(PROMPTS[3], greedy(2)), (PROMPTS[0][:11], greedy(1))]]
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    run = serve(tiny_llama, tmp_path, rounds, max_num_seqs=1, standby=False, **sizes)
    assert_matches_transformers(run)
    for rank in range(4):
        assert [step.graph for step in run.steps if step.rank == rank] == [MIXED_GRAPH, 1, MIXED_GRAPH]


def test_cuda_refuses_int16(tiny_llama, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(Unsupported, match="only for the CPU"):
        Engine(tiny_llama, device="cuda", dtype="float32", quantization="int16")
