"""One loaded model: it submits requests to its engine, and handles a failed engine and a stopping server.

Three threads use a `Service`. Triton's calls `submit` and `close`. The monitor exports metrics and makes the
other transitions of `service_state.py`, except that a cold-start thread leads from RESTARTING to SERVING.
"""

import logging
import math
import os
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil
import triton_python_backend_utils as pb_utils

from bulkhead.engine.engine import Engine
from bulkhead.engine.engine_thread import STUCK
from bulkhead.errors import BulkheadError, Unavailable, error_for
from bulkhead.files import path_text
from bulkhead.machine import return_free_memory
from bulkhead.server import control, responses
from bulkhead.server.connection import TritonConnection
from bulkhead.server.heartbeat import Heartbeat
from bulkhead.server.inputs import DescribeRequest, PoolingRequest, TokenizeRequest, read_request
from bulkhead.server.instance_lease import InstanceLease
from bulkhead.server.launcher_channel import LauncherChannel, LoadReport
from bulkhead.server.metrics import MetricsReporter
from bulkhead.server.multi_lora import MultiLoraFile
from bulkhead.server.response_sender import ResponseSender
from bulkhead.server.service_state import ServiceState, ServiceStateMachine
from bulkhead.server.stream import Stream
from bulkhead.settings import Settings
from bulkhead.supervisor.incidents.reports import incident_folder

log = logging.getLogger("bulkhead")

_TICK_S = 0.2
_TRIM_S = 5.0
_FLUSH_S = 5.0
_MIN_RETRY_S = 10.0
_MAX_RETRY_S = 600.0
_SENDS_PER_S = 1000
_SENDS_PER_CORE_S = 30
"""On the CPU every send, and the client's reading of it, stalls the kernels' threads."""


@dataclass
class _EngineRun:
    """What a cold start replaces. A late failure of the old engine thus cannot reach the new one."""

    engine: Engine
    failure: Future[Unavailable]
    started: float
    num_invalid: int = 0
    """Requests that were refused for their own content, which the engine does not count."""


class Service:
    def __init__(
        self,
        name: str,
        settings: Settings,
        multi_lora: MultiLoraFile | None,
        reporter: MetricsReporter | None,
        launcher: LauncherChannel | None,
        lease: InstanceLease,
    ) -> None:
        self._name, self._settings, self._lease = name, settings, lease
        self._multi_lora, self._reporter, self._launcher = multi_lora, reporter, launcher
        self._machine = ServiceStateMachine()
        self._submit_lock = threading.Lock()
        """Held for a submission and for a transition, so that no request enters after its state has ended."""
        self._retry_s = _MIN_RETRY_S
        self._run = self._reported_run = self._start_engine()
        info = self._run.engine.info
        rate = _SENDS_PER_CORE_S * len(os.sched_getaffinity(0)) if info.device == "cpu" else _SENDS_PER_S
        self._response_sender = ResponseSender(min(rate, _SENDS_PER_S), settings.max_num_seqs)
        self._monitor = threading.Thread(target=self._run_monitor, name="bulkhead-monitor", daemon=True)
        self._heartbeat: Heartbeat | None = None
        try:
            lease.begin()
            self._report_metrics()
            if launcher:
                self._heartbeat = Heartbeat(launcher)
                launcher.post_loaded(self._load_report())
            self._monitor.start()
        except BaseException:
            self.close()
            raise

    @property
    def is_ready(self) -> bool:
        return self._machine.state.is_ready

    def submit(self, request: Any) -> None:
        """Hand the request to the engine, or refuse it. Refusing here slows a flood to the rate of sends."""
        sender = request.get_response_sender()
        with self._submit_lock:
            try:
                if self._machine.state is ServiceState.SERVING:
                    self._dispatch(request, sender)
                    return
                error: BulkheadError = self._machine.error
            except BulkheadError as refused:
                if not isinstance(refused, Unavailable):
                    self._run.num_invalid += 1
                # Its traceback would keep the request, and so its shared memory, until the next collection.
                error = error_for(refused.code, refused.reason)
            except Exception as unexpected:
                log.exception("A request could not be taken in")
                error = BulkheadError(f"the request could not be taken in: {type(unexpected).__name__}")
        responses.send_error(sender, error)

    def close(self) -> None:
        self._move_to(ServiceState.CLOSED)
        if self._monitor.is_alive():
            self._monitor.join(_FLUSH_S)
        self._run.engine.close()
        self._response_sender.close(1.0)
        if self._launcher:
            self._launcher.withdraw_loaded(os.getpid())
        if self._heartbeat:
            self._heartbeat.close()

    def _load_report(self) -> LoadReport:
        engine, settings = self._run.engine, self._settings
        return LoadReport(
            name=self._name,
            stub_pid=os.getpid(),
            info=engine.info,
            standby=settings.standby,
            max_pooled_tokens=engine.max_pooled_tokens,
            version=self._lease.version,
            instance=self._lease.instance,
            started=time.monotonic(),
            hang_timeout_s=settings.hang_timeout_s,
            incident_dir=path_text(incident_folder(settings.incident_dir)),
            shm_region=path_text(psutil.Process().cmdline()[2]),
        )

    def _dispatch(self, request: Any, sender: Any) -> None:
        parsed, engine = read_request(request), self._run.engine
        if isinstance(parsed, DescribeRequest):
            description = {
                "state": engine.stats().state,
                "max_model_len": engine.info.max_model_len,
                "adapters": engine.list_loras(),
                "sampling_defaults": engine.info.sampling_defaults,
                "tasks": engine.info.tasks,
                "labels": engine.info.labels,
                "max_images": engine.info.max_images,
                "tool_format": engine.info.tool_format,
                "special_markers": engine.info.special_markers,
                "chat": engine.info.chat,
                "fingerprint": engine.fingerprint,
                "uptime_s": time.monotonic() - self._run.started,
            }
            responses.send_description(sender, description)
            return
        if self._heartbeat:
            self._heartbeat.set_busy(True)
        connection = TritonConnection(sender, engine, parsed.response_format)
        stream, request_id = Stream(connection), connection.request_id
        listener = partial(self._response_sender.post, stream)
        if isinstance(parsed, PoolingRequest):
            engine.submit_pooling(parsed.prompt, parsed.params, listener, request_id=request_id)
        elif isinstance(parsed, TokenizeRequest):
            engine.submit_tokenization(parsed.prompt, parsed.options, listener, request_id=request_id)
        else:
            engine.submit(
                parsed.prompt,
                parsed.params,
                listener,
                request_id=request_id,
                stream=parsed.stream,
                resume=parsed.resume,
                hand_over=parsed.hand_over,
            )
        self._response_sender.add(stream)

    def _move_to(self, state: ServiceState, error: Unavailable | None = None) -> bool:
        with self._submit_lock:
            return self._machine.move_to(state, error)

    def _start_engine(self) -> _EngineRun:
        failure: Future[Unavailable] = Future()
        engine = Engine(self._settings, name=self._name, on_failure=failure.set_result, limit_memory=True)
        try:
            if self._multi_lora:
                self._multi_lora.add_all(engine)
        except BaseException:
            engine.close()
            raise
        return _EngineRun(engine, failure, time.monotonic())

    def _run_monitor(self) -> None:
        last_error, trimmed = "", -math.inf
        closed = False
        while not closed:
            if time.monotonic() - trimmed > _TRIM_S:
                return_free_memory()
                trimmed = time.monotonic()
            closed = self._machine.wait_for(ServiceState.CLOSED, timeout_s=_TICK_S)
            try:
                self._report_metrics()
                if closed or self._drain_if_asked():
                    return
                self._note_if_idle()
                if self._machine.state is ServiceState.SERVING:
                    self._check_engine()
                if self._machine.state is ServiceState.FAILED:
                    self._unload_or_restart()
            except Exception as error:
                if repr(error) != last_error:
                    log.exception("Upkeep of the model failed, and goes on")
                last_error = repr(error)

    def _report_metrics(self) -> None:
        run = self._run
        records = run.engine.take_records()
        if self._reporter:
            if run is not self._reported_run:
                self._reporter.reset()
            self._reporter.report(run.engine.stats(), run.num_invalid)
            self._reporter.observe(records)
        self._reported_run = run

    def _note_if_idle(self) -> None:
        with self._submit_lock:
            if self._heartbeat and self._response_sender.flush(0):
                self._heartbeat.set_busy(False)

    def _check_engine(self) -> None:
        run = self._run
        if run.failure.done():
            self._move_to(ServiceState.FAILED, run.failure.result())
        elif run.engine.stats().state == "stuck":
            self._move_to(ServiceState.FAILED, Unavailable(STUCK))
            run.engine.close()
        elif self._multi_lora:
            self._multi_lora.refresh(run.engine)

    def _drain_if_asked(self) -> bool:
        """True once the launcher has asked for a drain and it is complete."""
        if self._launcher is None or (deadline := self._launcher.drain_deadline()) is None:
            return False
        self._move_to(ServiceState.DRAINING, Unavailable("the server is shutting down; try another replica"))
        self._run.engine.hand_over()
        if time.monotonic() < deadline and not self._response_sender.flush(0):
            return False
        self._run.engine.drain(0)
        self._response_sender.flush(_FLUSH_S)
        self._run.engine.close()
        self._launcher.withdraw_loaded(os.getpid())
        return True

    def _unload_or_restart(self) -> None:
        # Triton does not unload a model until each of its streams has had its last response.
        self._response_sender.flush(_FLUSH_S)
        self._report_metrics()
        # Triton unloads by name, which would also unload a healthy newer copy or version.
        if self._lease.is_superseded():
            log.error("The copy that failed had been replaced already, so the model stays loaded")
            self._move_to(ServiceState.UNLOADING)
        elif self._heartbeat and self._launcher_reloads():
            self._move_to(ServiceState.UNLOADING)
            self._heartbeat.ask_for_reload()
        elif control.may_unload() and not self._lease.has_later_version() and self._request_unload():
            self._move_to(ServiceState.UNLOADING)
        elif self._move_to(ServiceState.RESTARTING):
            if time.monotonic() - self._run.started > _MAX_RETRY_S:
                self._retry_s = _MIN_RETRY_S
            log.error(
                "The model refuses requests, and will try a cold start in %g s. "
                "A model's only version unloads itself under --model-control-mode=explicit. Cause: %s",
                self._retry_s,
                self._machine.error.reason,
            )
            threading.Thread(target=self._cold_start, name="bulkhead-cold-start", daemon=True).start()

    def _launcher_reloads(self) -> bool:
        """A new stub mends a stuck loop. It does not mend ranks that could not be recovered."""
        return self._machine.error.reason == STUCK and bool(self._launcher and self._launcher.heals().reloads)

    def _request_unload(self) -> bool:
        log.error("The model unloads itself; load it again once the cause is mended")
        # Asking just as `execute` returns can kill the stub. After a pause with the lock held, none is.
        with self._submit_lock:
            if self._machine.state is ServiceState.CLOSED:
                return False
            time.sleep(0.1)
            try:
                pb_utils.unload_model(self._name)
            except pb_utils.TritonModelException as error:
                log.error("Triton did not unload the model: %s", error)
                return False
        return True

    def _cold_start(self) -> None:
        while not self._machine.wait_for(ServiceState.DRAINING, ServiceState.CLOSED, timeout_s=self._retry_s):
            self._retry_s = min(2 * self._retry_s, _MAX_RETRY_S)
            try:
                run = self._start_engine()
            except Exception as error:
                log.error("The cold start failed, and the next is in %g s: %s", self._retry_s, error)
                continue
            with self._submit_lock:
                if self._machine.state is ServiceState.RESTARTING:
                    # The engine first: the monitor reads both without the lock.
                    self._run, run = run, self._run
                    self._machine.move_to(ServiceState.SERVING)
                    log.info("The model serves again after a cold start")
            # The failed engine, or the new one if the server began to stop while it loaded.
            run.engine.close()
            return
