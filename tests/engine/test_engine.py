"""The Python API."""

import asyncio
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import safetensors.torch

from bulkhead import BulkheadError, Engine, SamplingParams
from bulkhead.errors import Cancelled, DeadlineExceeded, InvalidArgument, NotFound, Overloaded, Unavailable
from tests.checkpoints import reference_greedy, write_checkpoint
from tests.engine.workloads import Listener, random_prompt, submit
from tests.servers import wait_until, wait_until_gone

GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)


def tokens(engine, prompt="Hello", **rules):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 20, "ignore_eos": True, **rules})
    return engine.generate(prompt, params)[0].outputs[0].token_ids


def wait_until_idle(engine):
    wait_until(lambda: (s := engine.stats()).free_kv_blocks == s.kv_blocks and not s.running + s.waiting)


def test_generate_takes_text_and_ids_keeps_order_and_shows_progress(engine, capsys):
    first, second = engine.generate(["Hello", "Goodbye"], GREEDY)
    assert "2/2" in capsys.readouterr().err
    assert engine.generate(second.prompt_token_ids, GREEDY, progress=False)[0].outputs == second.outputs
    assert first.outputs[0].text == engine.detokenize(first.outputs[0].token_ids)
    assert (len(first.prompt_token_ids), engine.generate([], progress=False)) == (5, [])
    assert capsys.readouterr().err == ""


def test_bad_prompt_is_named_or_stands_in_its_place(engine):
    with pytest.raises(InvalidArgument, match="prompt 1: the prompt is empty"):
        engine.generate(["Hello", ""])
    with pytest.raises(InvalidArgument, match="a string, a list of token ids or a Chat"):
        engine.generate(1.5)
    good, empty, wrong = engine.generate(["Hello", "", None], GREEDY, return_errors=True)
    assert (good.outputs[0].token_ids, type(empty), type(wrong)) == (tokens(engine), *[InvalidArgument] * 2)
    wait_until_idle(engine)


def test_stream_joins_to_the_whole_and_closing_it_aborts(engine):
    async def read():
        pieces = [output.outputs[0].text async for output in engine.stream("Hello", GREEDY)]
        abandoned = engine.stream("Hello", SamplingParams(n=64, max_tokens=500, ignore_eos=True))
        await anext(abandoned)
        await abandoned.aclose()
        return "".join(pieces)

    before = engine.stats().finishes["cancelled"]
    assert asyncio.run(read()) == engine.generate("Hello", GREEDY)[0].outputs[0].text
    wait_until_idle(engine)
    assert engine.stats().finishes["cancelled"] == before + 1


def test_listener_that_raises_or_blocks_on_the_engine_ends_only_its_own_request(engine):
    heard = Listener()

    def careless(item):
        heard(item)
        if not isinstance(item, BulkheadError):
            with pytest.raises(InvalidArgument, match="blocks"):
                engine.generate("Hello")
            raise asyncio.CancelledError

    engine.submit("Hello", GREEDY, careless)
    assert isinstance(heard.wait(), Cancelled)
    assert len(tokens(engine)) == 20


@pytest.mark.parametrize("which", ["engine", "cramped"])
def test_sequence_runs_to_exactly_the_maximum_length(request, which):
    engine = request.getfixturevalue(which)
    most = engine.info.max_model_len
    assert most == {"engine": 512, "cramped": 128}[which]
    for length in (most - 1, most - 17):
        assert len(tokens(engine, random_prompt(length), max_tokens=50)) == most - length
    with pytest.raises(InvalidArgument, match=f"takes {most}"):
        engine.generate(random_prompt(most))
    assert len(engine.embed(random_prompt(most))[0]) == 72
    assert not any(engine.stats().restarts.values())


def test_samples_share_their_prompts_blocks(engine):
    used = []

    def listen(item):
        stats = engine.stats()
        used.append((len([s for s in item.outputs if s.token_ids]), stats.kv_blocks - stats.free_kv_blocks))
        done(item)

    done = Listener()
    engine.submit(random_prompt(161, seed=77), SamplingParams(n=8, max_tokens=10, ignore_eos=True), listen)
    assert len({tuple(sample.token_ids) for sample in done.wait().outputs}) > 4
    assert max(used) == (8, 10 + 8)


def test_two_hundred_prompts_with_logprobs_are_all_scored(engine):
    params = SamplingParams(temperature=0, logprobs=1, prompt_logprobs=1, ignore_eos=True)
    outputs = engine.generate([random_prompt(32, seed) for seed in range(200)], params)
    assert [(len(o.prompt_logprobs), len(o.outputs[0].logprobs)) for o in outputs] == [(32, 16)] * 200


def test_adapters_can_be_listed_added_and_removed_at_any_moment_on_two_ranks(start, adapters):
    with start(tensor_parallel_size=2) as engine, ThreadPoolExecutor(2) as pool:
        undisturbed, done = tokens(engine, max_tokens=150, lora_name="a"), threading.Event()

        def churn(name):
            engine.add_lora(name, adapters["b"])
            assert name in engine.list_loras()
            engine.remove_lora(name)

        def churn_and_generate(name):
            while not done.is_set():
                churn(name)
                tokens(engine, max_tokens=1, lora_name="c")

        def listen(item):
            churn("from a callback") if heard.items else engine.remove_lora("a")
            heard(item)

        heard, threads = Listener(), [pool.submit(churn_and_generate, name) for name in "xy"]
        engine.submit(
            "Hello", SamplingParams(temperature=0, max_tokens=150, ignore_eos=True, lora_name="a"), listen
        )
        try:
            assert heard.wait().outputs[0].token_ids == undisturbed
        finally:
            done.set()
        assert [thread.result(60) for thread in threads] == [None, None]
        assert engine.list_loras() == ["b", "c"]
        with pytest.raises(NotFound, match="names no adapter"):
            tokens(engine, lora_name="a")
        assert not any(engine.stats().restarts.values())


def test_same_name_with_new_weights_has_no_stale_prefix_hit(engine, cramped, adapters):
    prompt = random_prompt(64, seed=5)
    for name in "ab":
        engine.add_lora("moving", adapters[name])
        assert tokens(engine, prompt, lora_name="moving") == tokens(cramped, prompt, lora_name=name)
    engine.remove_lora("moving")


def test_adapter_that_cannot_be_loaded_fails_only_its_requests(engine, tmp_path):
    before = tokens(engine, lora_name="a")
    with pytest.raises(BulkheadError, match=r"adapter_config\.json"):
        engine.add_lora("a", tmp_path)
    engine.add_lora("broken", tmp_path, wait=False)
    assert "cannot be loaded" in str(submit(engine, "Hello", lora_name="broken").wait())
    assert (tokens(engine, lora_name="a"), engine.list_loras()) == (before, ["a", "b", "c"])
    engine.remove_lora("broken")


def test_logits_that_are_not_finite_fail_alone_and_poison_no_later_request(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    weights = safetensors.torch.load_file(tiny_llama / "model.safetensors")
    weights["model.embed_tokens.weight"][300] = float("nan")
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with Engine(folder, standby=False, num_kv_blocks=6, max_num_batched_tokens=16) as engine:
        healthy = tokens(engine)
        for _ in range(2):
            bad, good = engine.generate([[300] * 40, "Hello"], GREEDY, return_errors=True)
            assert "not finite" in str(bad)
            assert good.outputs[0].token_ids == healthy
        with pytest.raises(BulkheadError, match="not finite"):
            engine.embed([300])
        assert (engine.stats().prefix_hit_tokens, sum(engine.stats().restarts.values())) == (0, 0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_rows_that_the_tokenizer_lacks_are_never_chosen(tmp_path, ranks):
    """Most rows are such, and all of the second rank's."""
    folder, prompt = write_checkpoint(tmp_path, vocab_size=2048), random_prompt(9, 0)
    with Engine(folder, standby=False, dtype="float32", tensor_parallel_size=ranks) as engine:
        assert [tokens(engine, prompt), tokens(engine, prompt, logprobs=0)] == reference_greedy(
            folder, [prompt], 20
        ) * 2


def test_queue_bounds_priority_timeout_abort_and_drain(start, injector):
    limits = {"max_num_seqs": 1, "max_queued_requests": 4, "max_queued_tokens": 100}
    with start(**limits, **injector.settings) as engine:
        assert len(engine.generate([random_prompt(40)] * 12)) == 12
        engine.take_records()
        injector.hold()
        running = submit(engine, [1])
        wait_until(lambda: engine.stats().running)
        late, aborted = submit(engine, [2] * 60, priority=1), submit(engine, [3])
        with pytest.raises(Overloaded, match="max_queued_tokens"):
            submit(engine, [4] * 60)
        assert isinstance(submit(engine, [5], timeout_s=0.01).wait(), DeadlineExceeded)
        urgent, usual = submit(engine, [6] * 6, priority=-1), submit(engine, [7] * 7)
        with pytest.raises(Overloaded, match="max_queued_requests"):
            submit(engine, [8])
        engine.abort(aborted.id)
        assert isinstance(aborted.wait(), Cancelled)
        wait_until(lambda: engine._thread.engine_loop.scheduler.waiting == 3)
        injector.release()
        assert all(listener.wait().finished for listener in (running, urgent, usual, late))
        assert [record.prompt_tokens for record in engine.take_records()[2:]] == [1, 6, 7, 60]

        injector.hold()
        unfinished = submit(engine, [1])
        engine.drain(0.05)
        assert isinstance(unfinished.items[-1], Unavailable)
        with pytest.raises(Unavailable, match="shut"):
            submit(engine, [1])


def test_failed_load_names_the_weight_and_leaves_no_process(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    weights = safetensors.torch.load_file(tiny_llama / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    before = set(psutil.Process().children())
    with pytest.raises(InvalidArgument, match=r"layers\.1\.mlp\.up_proj"):
        Engine(folder)
    with pytest.raises(InvalidArgument, match=r"max_model_len is 513 .* allows 512"):
        Engine(tiny_llama, max_model_len=513, standby=False)
    assert set(psutil.Process().children()) <= before


def test_program_that_never_closes_its_engine_exits_cleanly_and_never_imports_torch(tiny_llama):
    program = (
        "import sys, bulkhead; engine = bulkhead.Engine(sys.argv[1], standby=False);"
        "engine.generate('Hi', progress=False); print('torch' in sys.modules, *engine.stats().active_pids)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, tiny_llama], capture_output=True, text=True, timeout=120
    )
    imported, pid = done.stdout.split()
    assert (done.returncode, done.stderr, imported) == (0, "", "False")
    wait_until_gone([int(pid)])


def test_forked_child_is_refused_and_leaves_the_engine_alone(engine):
    if (child := os.fork()) == 0:
        try:
            engine.close()
            engine.submit("Hello", GREEDY, print)
        except Unavailable:
            os._exit(7)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert len(tokens(engine)) == 20


def test_tiny_temperature_in_float16_is_near_greedy_and_small_blocks_load(start):
    with start(dtype="float16", block_size=8) as engine:
        assert tokens(engine, temperature=1e-4, seed=1) == tokens(engine)


def test_a_program_that_exits_while_requests_are_being_admitted_prints_no_error(tiny_llama):
    program = """
import sys
from bulkhead import Engine, SamplingParams

engine = Engine(sys.argv[1], standby=False)
for count in range(1, 200):
    engine.submit("hi", SamplingParams(structured_outputs={"regex": f"a{{{count}}}"}), lambda item: None)
"""
    ended = subprocess.run([sys.executable, "-c", program, tiny_llama], capture_output=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, b"")
