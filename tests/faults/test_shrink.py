"""Real ranks that cannot be killed, and the model that goes on without them."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from bulkhead import Engine, SamplingParams
from bulkhead.errors import Unavailable
from tests.checkpoints import write_adapter
from tests.fault_injection import FaultInjector
from tests.faults.fault_server import FaultServer, unkillable
from tests.models.families import MODELS
from tests.models.families.vision import IMAGE_TOKEN
from tests.pictures import noise
from tests.servers import wait_until, wait_until_gone

EXACT = {"dtype": "float32"}
"""In int16 each rank rounds its own part, so other ranks would tip a close choice far more often."""


def shared_memory(pids):
    """The inodes of the weights, caches, boards and collectives' buffers that these processes map."""
    maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in pids)
    return set(re.findall(r"(\d+) +/memfd:bulkhead-", maps))


def test_three_ranks_go_on_as_two_and_a_reload_gives_three(tmp_path, tiny_llama):
    settings = {"tensor_parallel_size": 3, "min_tensor_parallel_size": 2, "num_kv_blocks": 64}
    with FaultServer(tmp_path, tiny_llama, **settings, **EXACT) as server:
        undisturbed, stub = server.run_streams(), server.stub()
        # Rank 0 also has the rendezvous' port and the collectives' memory.
        wedged = server.rank_pids()[0]
        server.injector.inject("hold", "decode", rank=0)
        calls = server.open_streams()
        server.injector.release()
        wait_until(lambda: not server.injector.pending(), what="the middle of the streams")
        with unkillable(wedged):
            server.injector.release()
            assert [call.result().token_ids for call in calls] == undisturbed
            (incident,) = server.new_incidents()
            assert (incident.action, incident.tensor_parallel_size) == ("shrink", 2)
            assert f"rank 0 (pid {wedged}) cannot be killed" in incident.outcome
            wait_until(lambda: server.metric("bulkhead_missing_ranks") == 1, what="the gauge")
            wait_until(lambda: [*map(len, server.wait_for_standbys())] == [2, 2], what="new standbys")

            active, standbys = server.wait_for_standbys()
            held = {str(os.stat(path).st_ino) for path in server.memory_files()}
            assert len(its := shared_memory([wedged])) == 4
            assert its.isdisjoint(held | shared_memory(active + standbys))

            server.injector.inject("kill", "decode")
            assert server.run_streams() == undisturbed
            assert server.new_incidents()[0].action == "swap"

            assert server.unload()[0] == 200
            wait_until_gone([stub])
            wait_until(lambda: server.model_state() == "UNAVAILABLE", what="the unload")
            assert server.load()[0] == 200
            assert psutil.pid_exists(wedged)
        wait_until(lambda: server.metric("bulkhead_tensor_parallel_size") == 3, what="the full size")
        assert not server.metric("bulkhead_missing_ranks")
        assert server.run_streams() == undisturbed


def test_states_adapters_and_images_go_on_as_far_as_the_memory_allows(tmp_path, monkeypatch):
    folder, injector = tmp_path / "model", FaultInjector(tmp_path)
    MODELS["qwen3_5"].write(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"min_pixels": 16, "max_pixels": 1024}))
    monkeypatch.setenv(*next(iter(injector.env.items())))
    settings = {"tensor_parallel_size": 3, "min_tensor_parallel_size": 1, "standby": False, "threads": 1}
    settings |= {"max_model_len": 400, "num_state_slots": 40, "enable_lora": True, "max_num_seqs": 4}
    worker = injector.settings["worker_cls"].replace(":FaultyWorker", ":CrampedWorker")
    picture = {"prompt_token_ids": [5, IMAGE_TOKEN, 6], "multi_modal_data": {"image": noise((24, 16))}}
    prompts = ["Plain text", "With an adapter", picture, "Long " * 70]
    params = [
        SamplingParams(max_tokens=20, ignore_eos=True, seed=1, lora_name=name)
        for name in (None, "a", None, None)
    ]

    with (
        Engine(folder, worker_cls=worker, **settings, **EXACT) as engine,
        ThreadPoolExecutor(1) as background,
    ):
        engine.add_lora("a", write_adapter(tmp_path / "adapter", folder, 1, target_modules=["q_proj"]))

        def generate():
            outputs = engine.generate(prompts, params, progress=False, return_errors=True)
            return [each if isinstance(each, Exception) else each.outputs[0].token_ids for each in outputs]

        def generate_and_wedge():
            injector.inject("hold", "after prefill")
            generating = background.submit(generate)
            wait_until(lambda: not injector.pending(), what="the middle of the streams")
            other, wedged, *_ = engine.stats().active_pids
            with unkillable(wedged):
                os.kill(other, signal.SIGKILL)  # It saves waiting for the hang's timeout.
                injector.release()
                answers = generating.result(120)
            wait_until(lambda: not psutil.pid_exists(wedged), what="the wedged rank to be reaped")
            return answers

        undisturbed = generate()
        assert generate_and_wedge() == undisturbed
        assert (engine.stats().tensor_parallel_size, engine.stats().state_slots) == (2, 40)
        for plain, adapted, seeing, long in (generate_and_wedge(), generate()):
            assert [plain, adapted] == undisturbed[:2]
            assert isinstance(seeing, Unavailable) and "takes no images" in seeing.reason
            assert isinstance(long, Unavailable) and "tokens of one sequence" in long.reason
        assert engine.stats().tensor_parallel_size == 1 and engine.stats().state_slots < 40
