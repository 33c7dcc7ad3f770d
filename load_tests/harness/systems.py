"""The systems under test. Each is started once, and is frozen while another is measured."""

import asyncio
import http.client
import json
import select
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import psutil

from bulkhead.bench.grpc_target import GrpcTarget
from bulkhead.bench.http_targets import LlamaTarget, OpenAiTarget
from bulkhead.bench.load_generator import LoadGenerator
from bulkhead.bench.result import LoadResult, summarize
from bulkhead.bench.target import BenchRequest, Reply, Target
from bulkhead.client import Metrics, fetch_metrics
from bulkhead.errors import Unavailable
from bulkhead.launch import write_model
from bulkhead.launch.ports import claim_ports

from .processes import ProcessTree, resident_mb, role

_HERE = Path(__file__).resolve().parent
_HOST = "127.0.0.1"


class System:
    """One side of a comparison. This base class is a server that is already running."""

    tree: ProcessTree | None = None
    version = ""
    """A peer's name and version, once it has started."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def start(self) -> None:
        """Return when it answers."""

    def wait_until_warm(self) -> None:
        """Return when it has nothing left to do in the background."""

    def stop(self) -> None:
        tree, self.tree = self.tree, None
        if tree:
            tree.stop()

    @contextmanager
    def running(self) -> Iterator[None]:
        if self.tree:
            self.tree.thaw()
        else:
            self.start()
            self.wait_until_warm()
        try:
            yield
        finally:
            if self.tree:
                self.tree.freeze()

    def measure(self, requests: Sequence[BenchRequest], streams: int) -> LoadResult:
        async def run() -> LoadResult:
            async with self.target.connect():
                driver = LoadGenerator(self.target)
                await driver.warm_up(_shortened(requests[0]))
                return await driver.run_concurrent(requests, streams)

        return asyncio.run(run())

    def cpu_seconds(self) -> dict[str, float]:
        return self.tree.cpu_seconds() if self.tree else {}

    def figures(self) -> dict[str, float]:
        """Other measurements, taken after a run."""
        return {}


class BulkheadServer(System):
    """`bulkhead serve`. With `gateway`, it is called through the OpenAI-style API."""

    def __init__(self, settings: Mapping[str, Any], *, gateway: bool = False, watched: bool = True) -> None:
        self._settings, self._gateway, self._watched = settings, gateway, watched

    def start(self) -> None:
        names = ["http", "grpc", "metrics", "openai"] if self._gateway else ["http", "grpc", "metrics"]
        ports = claim_ports(_HOST, dict.fromkeys(names, 0))
        self._metrics_address = f"{_HOST}:{ports['metrics']}"
        self.address = f"{_HOST}:{ports['grpc']}"
        self._repository = tempfile.TemporaryDirectory()
        folder = Path(self._repository.name)
        version = write_model(folder, "llm", self._settings, "bulkhead" if self._watched else "python")
        if not self._watched:
            shutil.copyfile(_HERE / "unwatched_model.py", version / "model.py")
        flags = [f"--{name}-port={port}" for name, port in ports.items()]
        self.tree = ProcessTree([sys.executable, "-m", "bulkhead.cli", "serve", str(folder), *flags])
        self.tree.wait_until(lambda: _is_up(ports["http"], "/v2/models/llm/ready"))
        self.tree.wait_until(lambda: _is_up(ports["metrics"], "/metrics"))
        if self._gateway:
            self.tree.wait_until(lambda: _is_up(ports["openai"], "/health"))
            self.target = OpenAiTarget(f"http://{_HOST}:{ports['openai']}")
        else:
            self.target = GrpcTarget(self.address)

    def wait_until_warm(self) -> None:
        assert self.tree
        last = "standby" if self._settings.get("standby", True) else "active"
        self.tree.wait_until(lambda: self.metrics().rank_pids("llm", last))

    def stop(self) -> None:
        if self.tree:
            super().stop()
            self._repository.cleanup()

    def metrics(self) -> Metrics:
        return fetch_metrics(self._metrics_address)

    def stub(self) -> psutil.Process:
        assert self.tree
        return next(member for member in self.tree.members() if role(member) == "stub")

    def figures(self) -> dict[str, float]:
        page = self.metrics()
        if page.total("bulkhead_restarts_total"):
            raise Unavailable("ranks were replaced during the run, so its figures are void")
        ranks, standbys = (
            [psutil.Process(pid) for pid in page.rank_pids("llm", kind)] for kind in ("active", "standby")
        )
        fork_server = [psutil.Process(ranks[0].ppid())]
        parts = {"stub_mb": [self.stub()], "fork_server_mb": fork_server, "ranks_mb": ranks}
        figures = {name: sum(map(resident_mb, processes)) for name, processes in parts.items()}
        return figures | {
            "resident_mb": sum(figures.values()),
            "standbys_mb": sum(map(resident_mb, standbys)),
        }


class LlamaServer(System):
    def __init__(self, command: Sequence[str]) -> None:
        self._command = command

    def start(self) -> None:
        (port,) = claim_ports(_HOST, {"peer": 0}).values()
        self.tree = ProcessTree([*self._command, "--port", str(port)])
        self.tree.wait_until(lambda: _is_up(port, "/health"))
        self.target = LlamaTarget(f"http://{_HOST}:{port}")
        self.version = (
            f"llama-server {json.loads(_get(port, '/props') or '{}').get('build_info', '')}".strip()
        )


class PipedSystem(System):
    """A process with no server, which answers each line of JSON with one."""

    def ask(self, requests: Sequence[BenchRequest], streams: int) -> bytes:
        assert self.tree and self.tree.process.stdin
        for question in (([_shortened(requests[0])], 1), (requests, streams)):
            self.tree.process.stdin.write(msgspec.json.encode(question) + b"\n")
            self.tree.process.stdin.flush()
            answer = self.read()
        return answer

    def read(self) -> bytes:
        assert self.tree and self.tree.process.stdout
        stdout = self.tree.process.stdout
        # The pipe also turns readable when the process ends, and then holds nothing.
        self.tree.wait_until(lambda: select.select([stdout], [], [], 5)[0] and stdout.peek())  # type: ignore[attr-defined]
        return bytes(stdout.readline())


class BareEngine(PipedSystem):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings

    def start(self) -> None:
        script = str(_HERE / "bare_engine.py")
        self.tree = ProcessTree([sys.executable, "-P", script, json.dumps(dict(self._settings))], piped=True)
        self.measure([BenchRequest([1, 2], 2)], 1)

    def measure(self, requests: Sequence[BenchRequest], streams: int) -> LoadResult:
        return msgspec.json.decode(self.ask(requests, streams), type=LoadResult)


class OpenVino(PipedSystem):
    """It does not stream, so it has no latencies."""

    def __init__(self, python: str, folder: str, options: Mapping[str, Any]) -> None:
        self._command = [python, str(_HERE / "openvino_driver.py"), folder, json.dumps(dict(options))]

    def start(self) -> None:
        self.tree = ProcessTree(self._command, piped=True)
        self.version = f"OpenVINO GenAI {json.loads(self.read()).partition('-')[0]}"

    def measure(self, requests: Sequence[BenchRequest], streams: int) -> LoadResult:
        seconds, lengths = json.loads(self.ask(requests, streams))
        if lengths != (wanted := [request.answer_tokens for request in requests]):
            raise Unavailable(f"OpenVINO GenAI answered with {lengths} tokens, not {wanted}")
        answered = [(0.0, Reply([seconds], answer_tokens=length)) for length in lengths]
        point = summarize(f"{streams} streams", answered, [], seconds, 0.0)
        return msgspec.structs.replace(point, first_token_ms=None, answer_ms=None)


def paced(worker: str) -> dict[str, Any]:
    """The settings that put a worker of `paced_worker.py` in the rank's place, with a GPU's token budget."""
    return {
        "worker_cls": f"{_HERE / 'paced_worker.py'}:{worker}",
        "max_num_batched_tokens": 8192,
        "device": "cpu",
    }


def _shortened(request: BenchRequest) -> BenchRequest:
    """Warms a system up before each run. It is too short to leave anything in a prefix cache."""
    return replace(request, prompt=request.prompt[-8:], answer_tokens=2)


def _is_up(port: int, path: str) -> bool:
    return _get(port, path) is not None


def _get(port: int, path: str) -> bytes | None:
    with closing(http.client.HTTPConnection(_HOST, port, timeout=2)) as connection:
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.read() if response.status == 200 else None
        except (OSError, http.client.HTTPException):
            return None
