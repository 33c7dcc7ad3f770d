"""`serve` heals. Streams that go on through a heal are in the client's and the gateway's tests."""

import json
import os
from pathlib import Path

import psutil
import pytest

from bulkhead.client import Request, fetch_metrics
from bulkhead.launch import write_model
from bulkhead.launch.layout import MODEL_PY
from bulkhead.launch.model_control import ModelControl
from bulkhead.supervisor.incidents.reports import list_reports, read_report
from tests.checkpoints import write_checkpoint
from tests.servers import BULKHEAD, Serve, http_call, run_bulkhead, wait_until, wait_until_gone

KEY = {"admin-key": "sesame"}
STUCK, STUCK_WITH_THE_GIL = 13, 14
# Two values of max_tokens block the loop for ever. Files beside the repository spoil the next load.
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
        time.sleep(300 * (order.read_text() == "wait"))
        raise RuntimeError("this load was ordered to fail")
    group_manager._STUCK_LOOP_S = 1
    add = EngineLoop.add_request

    def wait_for_ever(loop, request, *rest):
        if request.params.max_tokens == 13:
            threading.Event().wait()
        if request.params.max_tokens == 14:
            ctypes.PyDLL(None).sleep(3600)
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
    """The repository has `llm`, which can be made to fail, and `other`."""

    def __init__(self, folder, checkpoint, *arguments, instances=1):
        self.order, self.incident_dir, self.repository = folder / "order", folder / "incidents", folder / "r"
        settings = {"model": checkpoint, "incident_dir": self.incident_dir, "standby": False, "threads": 1}
        self.version = write_model(self.repository, "llm", settings, backend="python")
        (self.version / "model.py").write_text(MODEL_PY + FAULTY_MODEL.format(order=str(self.order)))
        config = self.version.parent / "config.pbtxt"
        config.write_text(config.read_text().replace("count: 1", f"count: {instances}"))
        write_model(self.repository, "other", settings | {"hang_timeout_s": 300})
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
        serve.control.load("other")
        other, bystander = serve.stub("other"), serve.open_stream("other")
        (other_rank,) = other.children(recursive=True)[1:2]
        other_rank.suspend()

        # A dead stub, under a stream. The new copy has a gauge with other labels.
        serve.open_stream()
        stub, regions = serve.stub(), serve.regions()
        ranks = stub.children(recursive=True)
        settings = serve.version / "model.json"
        settings.write_text(json.dumps(json.loads(settings.read_text()) | {"num_kv_blocks": 5000}))
        files = {path: path.stat().st_mtime_ns for path in serve.repository.rglob("*.*")}
        stub.kill()
        assert serve.next_incidents() == [("llm", "stub", "crash", "reload", "recovered")]
        assert serve.answer() == expected
        wait_until_gone(ranks, 0)
        assert len(serve.regions()) == len(regions) and len(serve.regions() - regions) == 1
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

        tokens = bystander.answer.num_tokens
        other_rank.resume()
        bystander.wait_for_tokens(tokens + 20)
        assert (serve.tritonserver(), serve.stub("other")) == (server, other)
        assert files == {path: path.stat().st_mtime_ns for path in files}

        # The stream keeps the unloaded copy, whose stub's death calls for nothing.
        serve.open_stream()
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
