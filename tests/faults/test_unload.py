"""When recovery is spent, that one model goes and the server lives."""

import json
import os
import signal
import threading
from contextlib import nullcontext, suppress

import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton_grpc

from bulkhead.errors import Unavailable
from tests.faults.rig import Rig, unkillable
from tests.servers import wait_until, wait_until_gone


def assert_all_unavailable(calls, cause):
    for call in calls:
        with pytest.raises(Unavailable, match=cause):
            call.result()


@pytest.mark.parametrize("stuck", [False, True], ids=["no restarts", "unkillable"])
def test_model_unloads_another_goes_on_and_a_reload_works(tmp_path, tiny_llama, tiny_gpt2, stuck):
    other = {"other": {"model": tiny_gpt2, "standby": False}}
    with Rig(tmp_path, tiny_llama, other, max_restarts=3 if stuck else 0) as rig:
        undisturbed = rig.run_streams()
        others_text = rig.generate("Hello", model="other", temperature=0).token_ids
        stub, (rank,) = rig.stub(), rig.rank_pids()
        children = [child for child in stub.children(recursive=True) if child.pid != rank or not stuck]
        calls = rig.open_streams()
        with unkillable(rank) if stuck else nullcontext(os.kill(rank, signal.SIGSTOP)):
            assert_all_unavailable(calls, "rank 0 .*" + ("cannot be killed" if stuck else "max_restarts"))
            wait_until(lambda: rig.model_state() == "UNAVAILABLE", what="the unload")
            wait_until_gone([stub, *children])
            assert not stuck or psutil.pid_exists(rank)
            assert rig.generate("Hello", model="other", temperature=0).token_ids == others_text
            assert rig.http("GET", "/v2/health/ready")[0] == 200
        assert rig.new_incidents()[0].action == "unload"
        assert rig.load()[0] == 200
        assert rig.run_streams() == undisturbed


def test_default_control_mode_refuses_at_once_and_starts_over_by_itself(tmp_path, tiny_llama):
    with Rig(tmp_path, tiny_llama, explicit=False, max_restarts=1) as rig:
        undisturbed = rig.run_streams()
        rig.orders.give("kill", "decode", rank=0)
        assert rig.run_streams() == undisturbed
        ranks = [pid for pids in rig.settle() for pid in pids]
        calls = rig.open_streams()
        os.kill(ranks[0], signal.SIGKILL)
        assert_all_unavailable([*calls, rig.submit("Hello")], "max_restarts")
        wait_until_gone(ranks)
        wait_until(lambda: not rig.memory_files(), what="the memory's release")
        wait_until(lambda: "--model-control-mode=explicit" in rig.log, what="the advice")
        rig.orders.clear()
        wait_until(lambda: rig.submit("Hello").wait() is None, 120, "a cold start")
        assert rig.run_streams() == undisturbed


@pytest.fixture(scope="module")
def rig(tmp_path_factory, tiny_llama):
    with Rig(tmp_path_factory.mktemp("life"), tiny_llama, standby=False) as rig:
        yield rig


def load_with(rig, unload=True, **changes):
    if unload:
        rig.unload()
        wait_until(lambda: rig.model_state() == "UNAVAILABLE", what="the unload")
    path = next(rig.repository.glob("llm/1/model.json"))
    original = path.read_text()
    path.write_text(json.dumps(json.loads(original) | changes))
    try:
        return rig.load()
    finally:
        path.write_text(original)


def test_unload_lets_open_streams_drain(rig):
    assert load_with(rig)[0] == 200
    undisturbed, processes = rig.run_streams(), rig.processes()[1:]
    calls = rig.open_streams()
    assert rig.unload()[0] == 200
    assert rig.model_state() == "UNLOADING"
    rig.orders.release()
    assert [call.result().token_ids for call in calls] == undisturbed
    wait_until(lambda: rig.model_state() == "UNAVAILABLE", what="the unload")
    wait_until_gone(processes)


def test_rank_that_never_joins_fails_the_load_by_name(rig):
    rig.orders.give("sleep", "load")
    status, text = load_with(rig, tensor_parallel_size=2, startup_timeout_s=4)
    assert status == 400
    assert "rank 1 made no progress" in text
    assert "startup_timeout_s" in text
    wait_until_gone(rig.processes()[1:])


def test_error_after_the_ranks_have_started_leaves_no_child(rig):
    rig.orders.give("raise", "load")
    status, text = load_with(rig, tensor_parallel_size=2, standby=True)
    assert status == 400
    assert "rank 1 raised ArithmeticError" in text
    wait_until_gone(rig.processes()[1:])


def test_model_path_may_be_relative_to_model_json(rig, tiny_llama):
    relative = os.path.relpath(tiny_llama, rig.repository / "llm" / "1")
    assert load_with(rig, model=relative)[0] == 200
    assert len(rig.generate("Hello", ignore_eos=True).token_ids) == 16


def test_reload_with_too_little_memory_for_two_copies_leaves_the_old_one_serving(rig):
    assert load_with(rig)[0] == 200
    undisturbed, processes = rig.run_streams(), rig.processes()
    calls = rig.open_streams()
    # The second copy asks for a cache as large as the machine's whole memory.
    block_bytes = 2 * 2 * 3 * 12 * 16 * 2
    status, text = load_with(rig, unload=False, num_kv_blocks=psutil.virtual_memory().total // block_bytes)
    assert status == 400
    assert "too little memory" in text
    rig.orders.release()
    assert [call.result().token_ids for call in calls] == undisturbed
    wait_until(lambda: rig.processes() == processes, what="the second copy's end")


def test_death_of_the_process_that_forks_ranks_is_a_swap(rig):
    assert load_with(rig, standby=True)[0] == 200
    undisturbed, calls = rig.run_streams(), rig.open_streams()
    psutil.Process(rig.rank_pids()[0]).parent().kill()
    rig.orders.release()
    assert [call.result().token_ids for call in calls] == undisturbed
    wait_until(lambda: rig.metric("bulkhead_restarts_total", cause="crash"))
    rig.settle()


def test_death_of_its_replacement_too_gets_another_try(rig):
    assert load_with(rig)[0] == 200
    undisturbed, calls, stub = rig.run_streams(), rig.open_streams(), rig.stub()
    first = psutil.Process(rig.rank_pids()[0]).parent()
    first.kill()

    def replacement():
        with suppress(psutil.Error):
            return [c for c in stub.children() if c != first and "bulkhead.worker.main" in c.cmdline()]

    (second,) = wait_until(replacement, what="a new process to fork ranks")
    second.suspend()
    assert not second.children(), "it has finished its start"
    second.kill()
    rig.orders.release()
    assert [call.result().token_ids for call in calls] == undisturbed
    wait_until(lambda: "rank 0 cannot be started" in rig.log, what="the log line")


def test_copy_that_an_open_stream_keeps_neither_holds_the_gauges_nor_unloads_its_successor(rig):
    assert load_with(rig, max_restarts=0)[0] == 200
    (old,) = rig.rank_pids()
    with triton_grpc.InferenceServerClient(rig.grpc_address) as client:
        answered, prompt = threading.Event(), triton_grpc.InferInput("text_input", [1], "BYTES")
        client.start_stream(lambda result, error: answered.set())
        client.async_stream_infer("llm", [prompt.set_data_from_numpy(np.array([b"Hello"], object))])
        assert answered.wait(60)
        assert load_with(rig, unload=False)[0] == 200
        wait_until(lambda: rig.rank_pids() != [old], what="the new copy's gauges")
        os.kill(old, signal.SIGKILL)
        wait_until(lambda: "had been replaced already" in rig.log, what="the old copy's failure")
        assert (rig.model_state(), rig.metrics().state("llm")) == ("READY", "ready")
        assert rig.submit("Hello").wait() is None
