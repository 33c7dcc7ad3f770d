"""Pooling through the whole engine: packing, chunks, and recovery."""

import json
import logging
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from bulkhead import BulkheadError, Engine
from bulkhead.engine.inputs.tokenization import Tokenization
from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.tasks import PoolingParams
from tests.checkpoints import reference_model
from tests.fault_injection import POISON, VARIABLE, FaultInjector
from tests.pooling.checkpoints import outputs_of, write_classifier, write_modules
from tests.servers import wait_until

_draw = random.Random(0)
TEXTS = [_draw.choices(range(256), k=length) for length in (64, 1, 30, *_draw.choices(range(1, 40), k=30))]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """Two ranks, whose token budget is less than its longest text."""
    root = tmp_path_factory.mktemp("classifier")
    model = write_classifier(root / "model", "modernbert", num_labels=3, classifier_pooling="mean")
    (root / "faults").mkdir()
    faults = FaultInjector(root / "faults")
    settings = {
        "tensor_parallel_size": 2,
        "max_num_batched_tokens": 48,
        "max_restarts": 10,
        "threads": 1,
        **faults.settings,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(VARIABLE, str(faults.folder))
        with Engine(root / "model", **settings) as engine:
            yield engine, model, faults


def test_whole_texts_are_packed_and_get_the_same_bits_in_any_batch(classifier):
    engine, model, faults = classifier
    computed, outputs = faults.count_tokens(), [[] for _ in TEXTS]
    faults.hold()
    for text, output in zip(TEXTS, outputs, strict=True):
        engine.submit_pooling(text, PoolingParams("classify", use_activation=False), output.append)
    engine.submit_tokenization([0], Tokenization(), (last := []).append)
    # Prompts are prepared in order, so all the texts are with the scheduler by then.
    wait_until(lambda: last)
    faults.release()
    wait_until(lambda: all(outputs))
    together, steps = [output.scores for [output] in outputs], (faults.folder / "tokens").read_text().split()
    assert computed() == sum(map(len, TEXTS)) and len(steps) < len(TEXTS)
    assert steps[0] == "64" and max(map(int, steps[1:])) <= 48
    assert engine.info.kv_bytes == engine.info.kv_tokens == engine.stats().kv_blocks == 0
    np.testing.assert_allclose(together, [each.logits[0] for each in outputs_of(model, TEXTS)], atol=2e-3)
    assert together == [engine.classify(text, use_activation=False)[0] for text in TEXTS]
    assert together == engine.classify(TEXTS[::-1], use_activation=False)[::-1]


def test_what_it_cannot_do_is_refused_with_what_it_can(classifier):
    engine, _, _ = classifier
    for ask in (lambda: engine.generate("a"), lambda: engine.embed("a"), lambda: engine.rerank("a", ["b"])):
        with pytest.raises(Unsupported, match=r": this model cannot .*; it can classify$"):
            ask()
    with pytest.raises(InvalidArgument, match="the prompt has 65 tokens and this model takes 64"):
        engine.classify([1] * 65)
    assert engine.classify("ab" * 500) == engine.classify("ab" * 32) and engine.max_pooled_tokens == 64
    assert engine.classify("abc", truncate_prompt_tokens=np.int64(2)) == engine.classify("ab")
    with pytest.raises(InvalidArgument, match=r"a list of texts, .* TextPair"):
        engine.classify([("a", "b")])


@pytest.mark.parametrize(("fault", "cause"), [("kill", "crash"), ("stop", "hang")])
def test_open_texts_survive_a_killed_and_a_frozen_rank(classifier, fault, cause):
    engine, _, faults = classifier
    expected, before = engine.classify(TEXTS), engine.stats()
    wait_until(lambda: engine.stats().standby_pids)
    faults.inject(fault, "prefill")
    assert engine.classify(TEXTS) == expected
    after = engine.stats()
    assert after.restarts[cause] == before.restarts[cause] + 1 and after.active_pids != before.active_pids


def test_a_text_that_brings_the_ranks_down_fails_alone(classifier):
    engine, _, faults = classifier
    expected, answers = engine.classify(TEXTS[:8]), {}
    faults.count_tokens()
    for index, text in enumerate([*TEXTS[:3], [7, POISON, 7], *TEXTS[3:8]]):
        engine.submit_pooling(
            text, PoolingParams("classify"), lambda item, at=index: answers.update({at: item})
        )
    wait_until(lambda: len(answers) == 9, 120)
    culprit = answers.pop(3)
    assert isinstance(culprit, BulkheadError) and "brought the model's ranks down" in culprit.reason
    assert [answers[index].scores for index in sorted(answers)] == expected
    # After each of its two strikes, four steps of its size passed with other tokens.
    assert (faults.folder / "tokens").read_text().split().count("3") >= 2 * 4


def test_a_decoders_mean_has_the_same_bits_in_any_chunks_and_through_a_swap(
    tmp_path, tiny_llama, monkeypatch
):
    write_modules(folder := shutil.copytree(tiny_llama, tmp_path / "model"), {"pooling_mode": "mean"})
    faults = FaultInjector(tmp_path / "faults")
    faults.folder.mkdir()
    monkeypatch.setenv(VARIABLE, str(faults.folder))
    with Engine(folder, max_num_batched_tokens=24, dtype="float32", **faults.settings) as engine:
        alone = [engine.embed(text)[0] for text in TEXTS[:6]]
        assert engine.embed(TEXTS[:6]) == alone
        wait_until(lambda: engine.stats().standby_pids)
        # The last chunk is the only one of a single token.
        text = TEXTS[0][:49]
        [expected] = engine.embed(text)
        faults.inject("kill", "decode", rank=0)
        assert engine.embed(text) == [expected] and engine.stats().restarts["crash"] == 1
    states = [each.last_hidden_state[0] for each in outputs_of(reference_model(folder).model, TEXTS[:6])]
    np.testing.assert_allclose(alone, [each.mean(0) for each in states], 2e-4, 2e-4)


def test_an_encoder_passes_the_cuda_self_check_and_replays_graphs(tmp_path, monkeypatch, caplog):
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 1, "hidden_size": 24, "intermediate_size": 24}
    model = write_classifier(tmp_path / "model", "modernbert", max_position_embeddings=20, **sizes)
    texts = [TEXTS[0][:20], TEXTS[2][:9], TEXTS[1], TEXTS[3][:4]]
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    caplog.set_level(logging.INFO, "bulkhead")
    audited = f"{Path(__file__).parents[1] / 'worker/devices/audited.py'}:AuditedWorker"
    settings = {
        "device": "cuda",
        "dtype": "float32",
        "standby": False,
        "hang_timeout_s": 120,
        "worker_cls": audited,
    }
    with Engine(
        tmp_path / "model", max_num_seqs=4, max_num_batched_tokens=16, incident_dir=str(tmp_path), **settings
    ) as engine:
        found = engine.classify(texts, use_activation=False)
    np.testing.assert_allclose(found, [each.logits[0] for each in outputs_of(model, texts)], 2e-4, 2e-4)
    steps = [json.loads(line) for line in (tmp_path / "audit").read_text().splitlines()]
    assert [step["counts"] for step in steps if not step["graph"]] == [[20]] and len(steps) > 1
    assert set((tmp_path / "launches").read_text().splitlines()) == {"known"}
    assert "turned off" not in caplog.text
