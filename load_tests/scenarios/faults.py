"""Steady load while ranks are killed and frozen in turn. Every answer must still be whole.

The server has to be on this machine, unless --fault-command makes the faults. The run ends after the last.
"""

import argparse
import shlex
import signal
import subprocess
import time
from collections.abc import Callable
from typing import ClassVar

import gevent
import psutil
from latency_limits import Limits
from locust import events, task
from locust.exception import StopUser
from streaming import StreamingUser, finish

from bulkhead.client import Metrics, fetch_metrics
from bulkhead.errors import BulkheadError, DeadlineExceeded, InvalidArgument
from bulkhead.launch.access import is_loopback

_SIGNALS = (signal.SIGKILL, signal.SIGSTOP)
_TIMEOUT_S = 120.0


@events.init_command_line_parser.add_listener
def _add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--metrics", default="127.0.0.1:8002", help="the address of the server's metrics page")
    add("--faults", type=int, default=2, help="more than the model's max_restarts would unload it")
    add("--fault-every", type=float, default=15.0, help="seconds")
    line = "run this with the signal and the pid added, as in 'kubectl exec POD -- kill'"
    add("--fault-command", default="", include_in_web_ui=False, help=line)


class Steady(StreamingUser):
    limits: ClassVar = {"steady": Limits(6000, 200, 5000)}

    @task
    def steady(self) -> None:
        self.ask("steady", self.random_prompt())


class Breaking(StreamingUser):
    fixed_count = 1

    @task
    def break_ranks(self) -> None:
        try:
            for number in range(self.options.faults):
                gevent.sleep(self.options.fault_every)
                self._break(_SIGNALS[number % len(_SIGNALS)])
        except (BulkheadError, OSError, psutil.Error, subprocess.SubprocessError) as error:
            self.report("fault", "recovery", None, error)
        finish(self.environment)
        raise StopUser

    def _break(self, fault: signal.Signals) -> None:
        model = self.options.model

        def restarts(page: Metrics) -> float:
            return page.total("bulkhead_restarts_total", model=model)

        def answers(page: Metrics) -> float:
            return page.total("bulkhead_requests_finished_total", model=model, reason="length")

        before = self._await("ranks at work", lambda page: answers(page) and page.rank_pids(model))
        self._send(fault, before.rank_pids(model)[-1])
        started = time.monotonic()
        after = self._await(
            "a recovery", lambda p: restarts(p) > restarts(before) and p.state(model) == "ready"
        )
        self.report("fault", "recovery", 1000 * (time.monotonic() - started))
        # A stream's pause is reported only when it ends.
        ended = answers(after) + after.total("bulkhead_requests_running", model=model)
        self._await("the interrupted answers", lambda page: answers(page) > ended)

    def _await(self, what: str, condition: Callable[[Metrics], object]) -> Metrics:
        deadline = time.monotonic() + _TIMEOUT_S
        while not condition(page := fetch_metrics(self.options.metrics)):
            if time.monotonic() > deadline:
                raise DeadlineExceeded(f"waited {_TIMEOUT_S:g} s for {what}")
            gevent.sleep(0.1)
        return page

    def _send(self, fault: signal.Signals, pid: int) -> None:
        if command := shlex.split(self.options.fault_command):
            subprocess.run([*command, f"-{fault.name.removeprefix('SIG')}", str(pid)], check=True, timeout=60)
            return
        # Another machine's pid, or a container's, may be that of any process here.
        near = is_loopback(self.options.metrics.rpartition(":")[0].strip("[]")) and psutil.pid_exists(pid)
        if not (near and "bulkhead.worker.main" in psutil.Process(pid).cmdline()):
            raise InvalidArgument(f"rank {pid} is not a process of this machine; give --fault-command")
        psutil.Process(pid).send_signal(fault)
