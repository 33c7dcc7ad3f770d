"""Heals a server: reloads a model whose stub has failed, and restarts a tritonserver that has."""

import asyncio
import logging
import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field

from bulkhead.errors import BulkheadError, Unavailable
from bulkhead.launch.exit_cause import describe_status
from bulkhead.launch.heal_policy import WINDOW_S, HealPolicy
from bulkhead.launch.heal_reports import HealReports
from bulkhead.launch.health_monitor import Fault, HealthMonitor
from bulkhead.launch.model_reload import NOT_NEEDED, find_control, is_replaced, start_reload
from bulkhead.launch.server import Server
from bulkhead.server.launcher_channel import HealNotice, LoadReport

log = logging.getLogger("bulkhead")

_MAX_DEAD_COPIES = 16
"""Each copy that Triton cannot free keeps a zombie and some 35 threads, until the server restarts."""


@dataclass
class _Reload:
    fault: Fault
    stub: LoadReport
    start_at: float
    first_try: bool = True
    result: Future[str] | None = None
    children_before: set[int] = field(default_factory=set)


@dataclass
class _Restart:
    faults: list[Fault]
    models: set[str]
    start_at: float
    started: bool = False


class Healer:
    """Create it once the server is ready, and call `poll` often. No call waits for a load."""

    def __init__(self, server: Server, max_reloads: int, max_restarts: int, backoff_s: float) -> None:
        """A budget of 0 turns that way of healing off."""
        self._server = server
        self._reload_policy = HealPolicy(max_reloads, backoff_s)
        self._restart_policy = HealPolicy(max_restarts, backoff_s)
        self._control = find_control(server) if max_reloads else None
        self._reports = HealReports(server.overrides.get("incident_dir"))
        self._faults: list[Fault] = []
        """Of stubs, and not yet acted on."""
        self._reloads: dict[str, _Reload] = {}
        self._restart: _Restart | None = None
        self._dead_copies = 0
        self._heals: Counter[str] = Counter()
        self._count_heal()
        self._monitor = HealthMonitor(server)
        self._monitor.begin_serving()

    @property
    def is_healing(self) -> bool:
        return bool(self._faults or self._reloads or self._restart)

    @property
    def server_is_down(self) -> bool:
        return self._restart is not None

    def poll(self) -> None:
        """Raises when the server has ended for good, or a budget is spent."""
        self._monitor.tick()
        if self._restart:
            self._advance_restart(self._restart)
        elif fault := self._server_fault():
            self._begin_restart([fault], self._schedule_restart(fault))
        elif not self._server.was_told_to_stop:
            self._faults += self._monitor.stub_faults(kill_hung=self._heals_stubs())
            for fault in list(self._faults):
                if not self._restart:
                    self._triage(fault)
            for reload in list(self._reloads.values()):
                if not self._restart:
                    self._advance_reload(reload)

    def close(self, outcome: str = "serve stopped first") -> None:
        """Report what is not healed yet."""
        self._monitor.close()
        restart, self._restart = self._restart, None
        for fault in restart.faults if restart else []:
            self._reports.record(fault, "restart", outcome)
        for fault in self._take_stub_faults():
            self._reports.record(fault, "reload", outcome)
        asyncio.run(self._reports.flush())

    # The server

    def _server_fault(self) -> Fault | None:
        server = self._server
        may_restart = self._restart_policy.max_tries > 0
        if (status := server.process.poll()) is None:
            return self._monitor.server_hang() if may_restart and not server.was_told_to_stop else None
        self._monitor.read_reports()
        # Only when its stubs have gone too does its log end.
        server.kill()
        if server.was_told_to_stop or not may_restart:
            raise server.exit_error()
        return self._monitor.server_fault("crash", describe_status(status))

    def _schedule_restart(self, fault: Fault) -> float:
        self._reports.set_models(self._monitor.reports, self._served_models())
        if (start_at := self._restart_policy.schedule(time.monotonic(), "", fault.uptime_s)) is None:
            self._restart = _Restart([fault], set(), 0.0)
            ended = self._server.process.poll() is not None
            cause = self._server.exit_error().reason if ended else f"tritonserver {fault.detail}"
            raise self._give_up(cause, "--max-server-restarts", self._restart_policy)
        return start_at

    def _served_models(self) -> set[str]:
        """With those that are missing only because we have unloaded them."""
        return self._monitor.served_models() | self._reloads.keys()

    def _begin_restart(self, faults: list[Fault], start_at: float) -> None:
        models = self._served_models()
        self._restart = _Restart([*faults, *self._take_stub_faults()], models, start_at)
        log.warning("%s. The server restarts%s.", _describe(self._restart.faults[0]), _after(start_at))
        self._monitor.close()
        self._server.kill()
        self._dead_copies = 0
        self._count_heal(*models)
        self._advance_restart(self._restart)

    def _advance_restart(self, restart: _Restart) -> None:
        if not restart.started:
            if time.monotonic() >= restart.start_at:
                self._server.start(restart.models)
                self._monitor, restart.started = HealthMonitor(self._server), True
            return
        try:
            if hang := self._monitor.server_hang():
                raise Unavailable(f"tritonserver {hang.detail}")
            self._monitor.check_start()
            if not self._server.check_ready():
                return
        except BulkheadError as error:
            return self._retry_restart(restart, error)
        self._restart = None
        self._monitor.begin_serving()
        for fault in restart.faults:
            self._reports.record(fault, "restart", "recovered")

    def _retry_restart(self, restart: _Restart, error: BulkheadError) -> None:
        self._server.kill()
        if self._server.was_told_to_stop:
            raise self._server.exit_error()
        if (start_at := self._restart_policy.schedule(time.monotonic(), "", 0.0)) is None:
            raise self._give_up(error.reason, "--max-server-restarts", self._restart_policy)
        log.error("The restart failed: %s. It is tried again%s.", error.reason, _after(start_at))
        restart.start_at, restart.started = start_at, False

    # A model

    def _heals_stubs(self) -> bool:
        by_restart = self._restart_policy.max_tries and len(self._monitor.served_models()) == 1
        return bool(self._reload_policy.max_tries and (self._control or by_restart))

    def _triage(self, fault: Fault) -> None:
        """Choose what to do about a stub's fault. It stays in the list while that cannot be told."""
        stub = fault.stub
        assert stub
        if not self._reload_policy.max_tries:
            return self._leave(fault, "--max-reloads is 0")
        if stub.name in self._reloads or (states := self._monitor.model_states()) is None:
            return None
        if (state := states.get((stub.name, stub.version))) == "LOADING":
            return None
        self._dead_copies += fault.holds_streams
        if state != "READY" or is_replaced(self._server, stub):
            self._faults.remove(fault)
            return self._reports.record(fault, "report", NOT_NEEDED)

        others = [each for each in self._server.loaded() if each.stub_pid != stub.stub_pid]
        alone = len(states) == 1 and not others
        holds_streams = any(each.holds_streams for each in self._faults)
        # Nothing but the server's end gives an error to the streams of a dead stub.
        restart = self._restart_policy.max_tries > 0 and (
            (alone and (holds_streams or not self._control)) or self._dead_copies > _MAX_DEAD_COPIES
        )
        if not (restart or self._control):
            return self._leave(fault, "a reload needs gRPC, the client extra and explicit control mode")
        start_at = self._schedule_reload(stub.name, _describe(fault), fault.uptime_s)
        self._faults.remove(fault)
        self._reloads[stub.name] = _Reload(fault, stub, start_at)
        if restart:
            return self._begin_restart([], start_at)
        log.warning("%s. The model reloads%s.", _describe(fault), _after(start_at))
        return self._count_heal(stub.name)

    def _leave(self, fault: Fault, why: str) -> None:
        assert fault.stub
        log.error("%s: its Python stub has died, and Triton does not restart it.", fault.stub.name)
        self._faults.remove(fault)
        self._reports.record(fault, "report", f"not healed ({why})")

    def _schedule_reload(self, name: str, cause: str, uptime_s: float) -> float:
        if (start_at := self._reload_policy.schedule(time.monotonic(), name, uptime_s)) is None:
            raise self._give_up(cause, "--max-reloads", self._reload_policy)
        return start_at

    def _advance_reload(self, reload: _Reload) -> None:
        name = reload.stub.name
        if reload.result is None:
            if time.monotonic() >= reload.start_at:
                assert self._control
                reload.children_before = self._monitor.children()
                reload.result = start_reload(self._server, self._control, reload.stub, reload.first_try)
        elif not reload.result.done():
            if self._monitor.load_is_hung(reload.children_before):
                fault = self._monitor.server_fault("hang", f"waited for a dead stub in the load of {name}")
                self._begin_restart([fault], self._schedule_restart(fault))
        elif error := reload.result.exception():
            reason = error.reason if isinstance(error, BulkheadError) else repr(error)
            reload.start_at = self._schedule_reload(name, f"{name} did not load again: {reason}", 0.0)
            reload.result, reload.first_try = None, False
            log.error("%s did not load: %s. It is tried again%s.", name, reason, _after(reload.start_at))
        else:
            del self._reloads[name]
            self._reports.record(reload.fault, "reload", reload.result.result())

    # Both

    def _take_stub_faults(self) -> list[Fault]:
        faults = [reload.fault for reload in self._reloads.values()] + self._faults
        self._reloads, self._faults = {}, []
        return faults

    def _count_heal(self, *models: str) -> None:
        self._heals.update(models)
        self._server.post_heals(HealNotice(self._control is not None, dict(self._heals)))

    def _give_up(self, cause: str, flag: str, policy: HealPolicy) -> BulkheadError:
        spent = f"{flag} ({policy.max_tries} in {WINDOW_S // 60} minutes) is spent"
        self.close(f"gave up ({spent})")
        return Unavailable(f"{cause}; {spent}")


def _describe(fault: Fault) -> str:
    return f"{fault.stub.name}: its stub {fault.detail}" if fault.stub else f"tritonserver {fault.detail}"


def _after(start_at: float) -> str:
    wait_s = start_at - time.monotonic()
    return f" in {wait_s:.1f} s" if wait_s > 0.05 else ""
