"""The harness for tests against a real tritonserver.

with Triton({"llm": {"model": tiny_llama, "standby": False}}) as triton:
    call = triton.submit("Hello", max_tokens=50, temperature=0)
    call.wait_for_tokens(5)
    os.kill(triton.rank_pids()[0], signal.SIGKILL)
    assert call.result().token_ids == ...
"""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress

import psutil

from bulkhead.client import Client, Request, fetch_metrics
from bulkhead.launch import Server
from bulkhead.launch.process_scope import is_alive
from bulkhead.polling import wait_until


def wait_until_gone(processes, timeout_s=20):
    """Takes psutil processes or pids."""

    def alive(process):
        try:
            return is_alive(psutil.Process(process) if isinstance(process, int) else process)
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(alive, processes)), timeout_s, f"the end of {processes}")


def http_call(address, method, path, body=None, headers=None):
    """The status and the text of the answer."""
    with closing(http.client.HTTPConnection(address, timeout=120)) as connection:
        connection.request(method, path, None if body is None else json.dumps(body), headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode()


_FOREIGN = """backend: "python"
input [{name: "x", data_type: TYPE_FP32, dims: [1]}]
output [{name: "y", data_type: TYPE_FP32, dims: [1]}]
instance_group [{kind: KIND_CPU}]
"""


def write_foreign_model(repository, methods=""):
    """The model `foreign`, of a backend that is not Bulkhead."""
    folder = repository / "foreign"
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(_FOREIGN)
    source = "class TritonPythonModel:\n    def execute(self, requests): ...\n"
    (folder / "1" / "model.py").write_text(source + methods)


class Triton(Server):
    """A `Server` with a client. Methods speak of the model `llm` unless told otherwise."""

    def __init__(self, models, **options):
        super().__init__(models, **options)
        self.client = Client(self.grpc_address, timeout_s=120, resume=False)

    def __exit__(self, kind, *rest):
        super().__exit__(kind, *rest)
        self.client.close()
        if kind:
            print(self.log[-8000:])

    def submit(self, prompt, *, model="llm", stream=True, returns=("token_ids",), **sampling):
        return self.client.submit(Request(prompt, sampling, stream, returns, model))

    def generate(self, prompt, **options):
        return self.submit(prompt, **options).result()

    def http(self, method, path, body=None, headers=None):
        return http_call(self.http_address, method, path, body, headers)

    def is_ready(self, model="llm"):
        return self.http("GET", f"/v2/models/{model}/ready")[0] == 200

    def model_state(self, model="llm"):
        """Triton's word for it: READY, LOADING, UNLOADING or UNAVAILABLE."""
        index = json.loads(self.http("POST", "/v2/repository/index")[1])
        return next(entry.get("state", "UNAVAILABLE") for entry in index if entry["name"] == model)

    def load(self, model="llm"):
        return self.http("POST", f"/v2/repository/models/{model}/load")

    def unload(self, model="llm"):
        return self.http("POST", f"/v2/repository/models/{model}/unload")

    def metrics(self):
        return fetch_metrics(self.metrics_address)

    def metric(self, name, model="llm", **labels):
        """The page follows the engine within a quarter of a second, so wait for a value."""
        return self.metrics().total(name, model=model, **labels)

    def rank_pids(self, role="active", model="llm"):
        """Waits until there are some."""
        return wait_until(lambda: self.metrics().rank_pids(model, role), what=f"{role} ranks")

    def stub(self, model="llm"):
        return psutil.Process(next(report.stub_pid for report in self.loaded() if report.name == model))

    def wait_until_idle(self, model="llm"):
        gauges = ("requests_running", "requests_waiting", "kv_cache_usage", "recurrent_state_usage")

        def idle():
            page = self.metrics()
            return not any(page.total(f"bulkhead_{name}", model=model) for name in gauges)

        wait_until(idle, what="an idle engine")

    @contextmanager
    def paused(self, model="llm"):
        """Nothing advances inside. For a model whose `hang_timeout_s` is long, this is no fault."""
        pids = self.rank_pids(model=model)
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)


BULKHEAD = (sys.executable, "-m", "bulkhead.cli")
FREE_PORTS = ("--http-port=0", "--grpc-port=0", "--metrics-port=0")


def run_bulkhead(*arguments, command=BULKHEAD, **options):
    return subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, timeout=180, **options
    )


class Serve:
    """`bulkhead serve` as a user runs it, on free ports. Entering waits for its summary."""

    def __init__(self, target, *arguments, command=BULKHEAD, **options):
        self.process = subprocess.Popen(
            [*command, "serve", str(target), *FREE_PORTS, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )
        self.output = ""
        self.client = None
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        try:
            wait_until(lambda: "  curl " in self.output or not self._reader.is_alive(), 180, "the summary")
            assert "  curl " in self.output, self.output
        except BaseException:
            self.__exit__()
            raise
        found = dict(re.findall(r"^  (HTTP|gRPC|metrics) +(?:http://)?([^/\s]+)", self.output, re.MULTILINE))
        self.http_address, self.grpc_address = found["HTTP"], found["gRPC"]
        self.metrics_address = found["metrics"]
        self.client = Client(self.grpc_address, timeout_s=120, resume=False)
        return self

    def __exit__(self, *exception):
        self.process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.process.kill()
        self.wait()
        if self.client:
            self.client.close()

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stub(self, model="llm"):
        rank = psutil.Process(fetch_metrics(self.metrics_address).rank_pids(model)[0])
        return next(each for each in rank.parents() if each.parent().name() == "tritonserver")

    def wait(self, timeout_s=60):
        """The exit status, once all output is in."""
        status = self.process.wait(timeout_s)
        self._reader.join(timeout_s)
        return status

    def _read(self):
        with self.process.stdout as pipe:
            for line in pipe:
                self.output += line
