"""What a soak runs on: two replicas behind a gateway, and a count of all that they hold."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from bulkhead.cli import drill_bystander
from bulkhead.cli.drill_replica import Replica
from bulkhead.launch import write_model
from bulkhead.launch.api_key import KEY_VARIABLE
from bulkhead.launch.ports import claim_ports
from bulkhead.launch.process_scope import ProcessScope
from harness.processes import role

_HEAL_WITHOUT_LIMIT = ("--max-reloads=1000", "--max-server-restarts=1000", "--heal-backoff-s=0")


class Fleet:
    def __init__(self, replicas: list[Replica], gateway: psutil.Popen, port: int, log: Path) -> None:
        self.replicas, self._gateway, self._log = replicas, gateway, log
        self.address = f"127.0.0.1:{port}"
        self._shm_prefixes: set[str] = set()

    def is_settled(self) -> bool:
        """Whether both replicas have their ranks and standbys, and the gateway knows it."""
        if self._gateway.poll() is not None:
            raise RuntimeError(f"the gateway has ended:\n{self._log.read_text()[-2000:]}")
        if self._states() != ["ready"] * len(self.replicas):
            return False
        for server in filter(None, map(Replica.tritonserver, self.replicas)):
            with contextlib.suppress(psutil.Error):
                self._shm_prefixes.update(re.findall(r"prefix-name=(\S+)", " ".join(server.cmdline())))
        return all(each.is_settled(has_standbys=True) for each in self.replicas)

    def resumed(self) -> int:
        """By the gateway's log."""
        return self._log.read_text().count("A request goes on at")

    def processes(self) -> list[psutil.Process]:
        return [self._gateway, *(process for replica in self.replicas for process in replica.processes())]

    def regions(self) -> int:
        """In /dev/shm, of every server that has run."""
        return sum(name.startswith(tuple(self._shm_prefixes)) for name in os.listdir("/dev/shm"))

    def resources(self) -> dict[str, float]:
        """Only comparable while it is idle."""
        # Triton's descriptors include the connections of this script.
        processes = self.processes()
        counted = [process for process in processes if process.name() != "tritonserver"]
        # A stub has a file open for a moment several times a second, which is no leak.
        samples = []
        for _ in range(10):
            samples.append([_count_descriptors(process) for process in counted])
            time.sleep(0.03)
        descriptors = Counter[str]()
        for process, counts in zip(counted, zip(*samples, strict=True), strict=True):
            descriptors[role(process)] += min(counts)
        pages = [replica.metrics() for replica in self.replicas]

        def total(gauge: str) -> float:
            return sum(page.total(f"bulkhead_{gauge}", model="llm") for page in pages)

        return {
            "processes": len(processes),
            **{f"descriptors of {name}": count for name, count in sorted(descriptors.items())},
            "regions in /dev/shm": self.regions(),
            "open requests": total("requests_running") + total("requests_waiting"),
            "use of KV blocks and state slots": total("kv_cache_usage") + total("recurrent_state_usage"),
        }

    def _states(self) -> list[str]:
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=30)) as connection:
            try:
                connection.request("GET", "/health")
                replicas = json.load(connection.getresponse()).get("replicas", {})
            except OSError:
                return []
        return [models["llm"] for models in replicas.values()]


def _count_descriptors(process: psutil.Process) -> int:
    """A stub that Triton starts while it serves inherits Triton's sockets. Only those lack close-on-exec."""
    if role(process) != "stub":
        return int(process.num_fds())
    count = 0
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            (flags,) = re.findall(
                r"^flags:\s+(\d+)", (link.parents[1] / "fdinfo" / link.name).read_text(), re.MULTILINE
            )
            count += bool(int(flags, 8) & os.O_CLOEXEC) or not os.readlink(link).startswith("socket:")
    return count


@contextlib.contextmanager
def start_fleet(folder: Path, settings: Mapping[str, object]) -> Iterator[Fleet]:
    """Only the first replica has a second model, since `serve` heals a lone model's stub another way."""
    repository, log = folder / "repository", folder / "gateway.log"
    write_model(repository, "llm", settings)
    drill_bystander.write_bystander(repository, folder / "bystander")
    with contextlib.ExitStack() as stack:
        replicas = [
            stack.enter_context(Replica(repository, models, _HEAL_WITHOUT_LIMIT))
            for models in (["llm", drill_bystander.NAME], ["llm"])
        ]
        for replica in replicas:
            replica.start()
        port, scope = claim_ports("127.0.0.1", {"openai": 0})["openai"], ProcessScope()
        stack.callback(scope.close, [])
        command = [sys.executable, "-P", "-m", "bulkhead.cli", "gateway", f"--port={port}", "--model=llm"]
        gateway = psutil.Popen(
            command + [f"--server={replica.grpc_address}" for replica in replicas],
            env=os.environ | {KEY_VARIABLE: ""},
            stdout=subprocess.DEVNULL,
            stderr=stack.enter_context(log.open("wb")),
            process_group=scope.process_group,
        )
        stack.callback(gateway.wait, 10)
        stack.callback(lambda: gateway.poll() is None and gateway.kill())
        yield Fleet(replicas, gateway, port, log)
