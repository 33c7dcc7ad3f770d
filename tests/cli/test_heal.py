"""`serve` heals. Streams that go on through a heal are in the client's and the gateway's tests."""

import json
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from bulkhead.cli import serve as serve_command
from bulkhead.client import Request, fetch_metrics
from bulkhead.errors import InvalidArgument
from bulkhead.launch import write_model
from bulkhead.launch.heal_policy import HealPolicy
from bulkhead.launch.layout import MODEL_PY
from bulkhead.launch.model_control import ModelControl
from bulkhead.launch.process_scope import is_alive
from bulkhead.supervisor.incidents.reports import list_reports, read_report
from tests.checkpoints import write_checkpoint
from tests.servers import (
    BULKHEAD,
    Serve,
    http_call,
    run_bulkhead,
    wait_until,
    wait_until_gone,
    write_foreign_model,
)

KEY = {"admin-key": "sesame"}
STUCK, STUCK_WITH_THE_GIL, HELD = 13, 14, 15
# Those values of max_tokens block the loop for ever, or hold a request. A file can spoil the next load.
FAULTY_MODEL = """
import ctypes, os, pathlib, threading, time

order = pathlib.Path({order!r})
if order.exists() and order.read_text() == "die early":
    order.unlink()
    os._exit(1)
initialize = TritonPythonModel.initialize

def add_faults(model, args):
    from bulkhead.engine.engine_loop import EngineLoop
    from bulkhead.supervisor import group_manager

    if order.exists():
        order.with_name("loading").touch()
        time.sleep(300 * (order.read_text() == "wait"))
        raise RuntimeError("this load was ordered to fail")
    group_manager._STUCK_LOOP_S = 1
    add = EngineLoop.add_request

    def wait_for_ever(loop, request, *rest):
        if request.params.max_tokens == 13:
            threading.Event().wait()
        if request.params.max_tokens == 14:
            ctypes.PyDLL(None).sleep(3600)
        if request.params.max_tokens == 15:
            return order.with_name("held").touch()
        add(loop, request, *rest)

    EngineLoop.add_request = wait_for_ever
    initialize(model, args)

TritonPythonModel.initialize = add_faults
"""
IMPATIENT = (
    BULKHEAD[0],
    "-c",
    "import runpy, bulkhead.launch.health_monitor as m; m._SILENT_STUB_S = 3; m._HUNG_LOAD_S = 3;"
    "runpy.run_module('bulkhead.cli', run_name='__main__')",
)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=65_536)


class Healing(Serve):
    """The repository has `llm`, which can be made to fail, and a model of another backend."""

    def __init__(self, folder, checkpoint, *arguments, instances=1):
        self.order, self.incident_dir, self.repository = folder / "order", folder / "incidents", folder / "r"
        settings = {"model": checkpoint, "incident_dir": self.incident_dir, "standby": False, "threads": 1}
        self.settings = settings
        self.version = write_model(self.repository, "llm", settings, backend="python")
        (self.version / "model.py").write_text(MODEL_PY + FAULTY_MODEL.format(order=str(self.order)))
        config = self.version.parent / "config.pbtxt"
        config.write_text(config.read_text().replace("count: 1", f"count: {instances}"))
        write_foreign_model(self.repository)
        self._seen = 0
        env = os.environ | {"BULKHEAD_ADMIN_KEY": "sesame"}
        super().__init__(self.repository, "--restrict", *arguments, command=IMPATIENT, env=env)

    def __exit__(self, *exception):
        super().__exit__(*exception)
        print(self.output)

    @property
    def control(self):
        return ModelControl(self.grpc_address, KEY)

    def tritonserver(self):
        return next(
            each for each in psutil.Process(self.process.pid).children() if each.name() == "tritonserver"
        )

    def regions(self):
        flag = next(word for word in self.tritonserver().cmdline() if "shm-region-prefix-name" in word)
        return set(Path("/dev/shm").glob(flag.rpartition("=")[2] + "*"))

    def served(self):
        return {model.name for model in self.control.index() if model.state == "READY"}

    def answer(self, model="llm"):
        body = {"text_input": "Hello", "max_tokens": 5, "temperature": 0}
        status, text = http_call(self.http_address, "POST", f"/v2/models/{model}/generate", body)
        assert status == 200, text
        return json.loads(text)["text_output"]

    def open_stream(self, model="llm"):
        call = self.client.submit(
            Request("a secret", {"max_tokens": 60_000, "ignore_eos": True}, model=model)
        )
        call.wait_for_tokens()
        return call

    def hold_stream(self):
        """It gets no response, since a stub that is killed as it sends one can crash Triton too."""
        call = self.client.submit(Request("a secret", {"max_tokens": HELD}))
        wait_until(self.order.with_name("held").exists, what="the request's arrival")
        self.order.with_name("held").unlink()
        return call

    def incidents(self):
        """Those of `serve` itself, in the order of their faults."""
        found = map(read_report, list_reports(self.incident_dir))
        return [incident for incident in found if incident.role in ("stub", "server")]

    def next_incidents(self, count=1):
        wait_until(lambda: len(self.incidents()) >= self._seen + count, 120, "an incident")
        new, self._seen = self.incidents()[self._seen :], self._seen + count
        return sorted((each.model, each.role, each.cause, each.action, each.outcome) for each in new)


def test_stubs_are_reloaded_and_the_server_restarted_with_the_models_that_it_had(tmp_path, checkpoint):
    flags = ("--max-reloads=20", "--heal-backoff-s=0", "--", "--load-model", "llm")
    with Healing(tmp_path, checkpoint, *flags) as serve:
        expected, server = serve.answer(), serve.tritonserver()
        write_model(serve.repository, "other", serve.settings | {"hang_timeout_s": 300})
        serve.control.load("other")
        other, bystander = serve.stub("other"), serve.open_stream("other")
        (other_rank,) = other.children(recursive=True)[1:2]
        other_rank.suspend()

        # This one cannot recover, and unloads itself for good.
        write_model(serve.repository, "frail", serve.settings | {"max_restarts": 0})
        serve.control.load("frail")
        frail = serve.stub("frail")
        os.kill(fetch_metrics(serve.metrics_address).rank_pids("frail")[0], signal.SIGKILL)
        wait_until(lambda: not frail.is_running(), what="the unload")

        # A dead stub, under a stream. The new copy has a gauge with other labels.
        serve.hold_stream()
        stub = serve.stub()
        (region,) = (path for path in serve.regions() if path.name in stub.cmdline())
        ranks = stub.children(recursive=True)
        settings = serve.version / "model.json"
        settings.write_text(json.dumps(serve.settings | {"num_kv_blocks": 5000}, default=str))
        files = {path: path.stat().st_mtime_ns for path in serve.repository.rglob("*.*")}
        stub.kill()
        assert serve.next_incidents() == [("llm", "stub", "crash", "reload", "recovered")]
        assert serve.answer() == expected
        wait_until_gone(ranks, 0)
        assert not region.exists()
        page = fetch_metrics(serve.metrics_address)
        assert page.total("vllm:cache_config_info", model="llm") == 1
        assert page.total("vllm:cache_config_info", model="llm", num_gpu_blocks="5000") == 1

        stuck = serve.client.submit(Request("a secret", {"max_tokens": STUCK}))
        assert "loop is stuck" in stuck.wait().reason
        assert serve.next_incidents() == [("llm", "stub", "stuck", "reload", "recovered")]

        serve.client.submit(Request("a secret", {"max_tokens": STUCK_WITH_THE_GIL}))
        assert serve.next_incidents() == [("llm", "stub", "hang", "reload", "recovered")]
        shown = run_bulkhead("incidents", "last", f"--incident-dir={serve.incident_dir}").stdout
        assert shown.startswith("llm: the stub ran no thread for") and "in wait_for_ever" in shown
        assert "secret" not in serve.output + "".join(map(Path.read_text, list_reports(serve.incident_dir)))
        assert serve.answer() == expected

        assert fetch_metrics(serve.metrics_address).total("bulkhead_heals", model="llm") == 3

        tokens = bystander.answer.num_tokens
        other_rank.resume()
        bystander.wait_for_tokens(tokens + 20)
        assert (serve.tritonserver(), serve.stub("other")) == (server, other)
        assert files == {path: path.stat().st_mtime_ns for path in files}

        # The stream keeps the unloaded copy, whose stub's death calls for nothing.
        serve.hold_stream()
        stub = serve.stub()
        serve.control.unload("llm")
        stub.kill()
        assert serve.next_incidents()[0][:4] == ("llm", "stub", "crash", "report")
        assert serve.served() == {"other"}

        processes, regions = [server, *server.children(recursive=True)], serve.regions()
        server.kill()
        assert serve.next_incidents() == [("other", "server", "crash", "restart", "recovered")]
        assert bystander.wait().code == "UNAVAILABLE"
        assert serve.served() == {"other"} and serve.answer("other") == expected
        wait_until_gone(processes, 0)
        assert not any(map(Path.exists, regions))

        serve.tritonserver().terminate()
        assert serve.wait() == 1 and "stopped by SIGTERM" in serve.output.splitlines()[-1]


def test_a_server_with_one_model_restarts_to_end_its_streams_until_a_budget_is_spent(tmp_path, checkpoint):
    flags = ("--max-reloads=4", "--heal-backoff-s=0.1", "--", "--load-model=llm")
    with Healing(tmp_path, checkpoint, *flags) as serve:
        expected, stub = serve.answer(), serve.stub()
        everything = [psutil.Process(serve.process.pid), *serve.processes()]
        for process in everything:
            process.suspend()
        # As in a paused container, for longer than a stopped stub or server is given.
        time.sleep(2.5)
        everything[0].resume()
        time.sleep(0.2)
        for process in everything[1:]:
            process.resume()
        assert serve.answer() == expected

        call = serve.hold_stream()
        stub.kill()
        assert call.wait().code == "UNAVAILABLE"
        assert serve.next_incidents() == [("llm", "stub", "crash", "restart", "recovered")]
        assert serve.incidents()[0].summary() == "the stub was killed by SIGKILL"

        serve.tritonserver().suspend()
        assert serve.next_incidents() == [("llm", "server", "hang", "restart", "recovered")]

        # The new stub dies before `initialize`, where Triton would wait for ever.
        serve.order.write_text("die early")
        serve.stub().kill()
        assert serve.next_incidents(2) == [
            ("llm", "server", "hang", "restart", "recovered"),
            ("llm", "stub", "crash", "restart", "recovered"),
        ]

        serve.order.write_text("fail")
        processes = serve.processes()
        serve.stub().kill()
        assert serve.wait() == 1
        spent = "--max-reloads (4 in 10 minutes) is spent"
        assert "ordered to fail" in serve.output.splitlines()[-1] and serve.output.endswith(f"{spent}\n")
        assert serve.next_incidents() == [("llm", "stub", "crash", "reload", f"gave up ({spent})")]
        wait_until_gone(processes, 1)


def test_a_frozen_instance_reloads_beside_the_other_and_sigterm_does_not_wait_for_it(tmp_path, checkpoint):
    flags = ("--", "--load-model=llm", "--exit-timeout-secs=600")
    with Healing(tmp_path, checkpoint, *flags, instances=2) as serve:
        frozen, other = serve.tritonserver().children()
        serve.order.write_text("wait")
        frozen.suspend()
        wait_until(serve.order.with_name("loading").exists, what="the reload")
        assert (is_alive(frozen), is_alive(other), serve.served()) == (False, True, {"llm"})
        processes = serve.processes()
        serve.process.terminate()
        assert serve.wait() == 0
        assert serve.next_incidents() == [("llm", "stub", "hang", "reload", "serve stopped first")]
        wait_until_gone(processes, 1)


def test_without_model_control_others_are_left_alone_and_ctrl_c_ends_a_restart(tmp_path, checkpoint):
    with Healing(tmp_path, checkpoint, "--", "--model-control-mode=none") as serve:
        server = serve.tritonserver()
        serve.stub().kill()
        ((*_, action, outcome),) = serve.next_incidents()
        assert action == "report" and "explicit control mode" in outcome
        assert "foreign" in serve.served() and serve.tritonserver() == server

        serve.order.write_text("wait")
        server.kill()
        wait_until(serve.order.with_name("loading").exists, what="the restart")
        processes = serve.processes()
        serve.process.send_signal(signal.SIGINT)
        assert serve.wait() == 0
        assert serve.next_incidents() == [("llm", "server", "crash", "restart", "serve stopped first")]
        wait_until_gone(processes, 1)


def test_the_first_try_is_at_once_and_tries_in_a_row_wait_twice_as_long_each():
    policy = HealPolicy(100, 1.0)
    assert [policy.schedule(0, "a", 5) for _ in range(9)] == [0, 1, 2, 4, 8, 16, 32, 60, 60]
    assert policy.schedule(0, "b", 5) == 0
    assert [policy.schedule(200, "a", uptime_s) for uptime_s in (30, 0)] == [200, 201]


def test_the_budget_comes_back_with_time_unless_every_try_fails():
    policy = HealPolicy(2, 0.0)
    assert [policy.schedule(now, "a", 100) for now in (0, 100, 599, 600)] == [0, 100, None, 600]
    assert [policy.schedule(now, "b", 0) for now in (2000, 3000, 4000)] == [2000, 3000, None]


@pytest.mark.parametrize("flag", ["--max-reloads=-1", "--max-server-restarts=many", "--heal-backoff-s=nan"])
def test_a_bad_budget_is_refused_by_name(flag):
    with pytest.raises(InvalidArgument, match=flag.partition("=")[0]):
        serve_command.main(["nowhere", flag])
