"""The engine's thread: it loads the model, runs the loop, and releases everything however that ends."""

import asyncio
import contextlib
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from bulkhead.engine.core.stats import State, Stats
from bulkhead.engine.core.stats_collector import log_statistics
from bulkhead.engine.engine_loop import EngineLoop
from bulkhead.engine.inputs.admission import AdmissionControl
from bulkhead.engine.loading import LoadedModel, load_model
from bulkhead.errors import Unavailable
from bulkhead.ipc.messages import Loaded
from bulkhead.settings import Settings
from bulkhead.supervisor.hosts.base import Hosts
from bulkhead.supervisor.hosts.local import LocalHost
from bulkhead.supervisor.recovery_policy import FaultContext
from bulkhead.supervisor.supervisor import Supervisor

log = logging.getLogger("bulkhead")
_CLOSE_TIMEOUT_S = 40.0
"""More than the supervisor takes to give up on a rank that will not die."""
STUCK = "the model has failed: its engine's loop is stuck; see the log"


def _ignore(item: object) -> None:
    pass


def _hosts(settings: Settings) -> Hosts:
    if settings.distributed_executor_backend == "ray":
        from bulkhead.supervisor.hosts.ray import RayHosts

        return RayHosts(settings)
    return LocalHost(settings)


class EngineThread:
    model: LoadedModel
    engine_loop: EngineLoop

    def __init__(
        self,
        settings: Settings,
        name: str,
        progress: bool,
        on_failure: Callable[[Unavailable], None] | None,
        limit_memory: bool,
    ) -> None:
        self._limit_memory = limit_memory
        self._settings, self._name, self._progress, self._on_failure = settings, name, progress, on_failure
        self.state: State = "loading"
        self.pid = os.getpid()
        self.admission = AdmissionControl(settings)
        self.ready: Future[None] = Future()
        self._event_loop = asyncio.new_event_loop()
        self._event_loop.set_exception_handler(self._on_internal_error)
        self._ending = asyncio.Event()
        self._failure: Unavailable | None = None
        # The ranks are this thread's children, and the kernel kills them if it ends.
        self._thread = threading.Thread(target=self._run, name="bulkhead-engine", daemon=True)
        self._thread.start()

    @property
    def on_loop(self) -> bool:
        return threading.current_thread() is self._thread

    def call(self, action: Callable[..., object], *arguments: object) -> None:
        """From any thread. Once the loop has closed there is nothing left to act on."""
        with contextlib.suppress(RuntimeError):
            self._event_loop.call_soon_threadsafe(action, *arguments)

    def close(self) -> None:
        if self.pid != os.getpid():
            return
        self.call(self._ending.set)
        if not self.on_loop and not self._is_stuck:
            self._thread.join(_CLOSE_TIMEOUT_S)
        if not self.on_loop and self._is_stuck:
            self._abort()

    @property
    def _is_stuck(self) -> bool:
        return self.state in ("ready", "recovering") and self._supervisor.loop_is_stuck

    def _abort(self) -> None:
        """End the requests and the ranks without the loop. If it ever runs again, nobody listens."""
        error = Unavailable(STUCK)
        for request in self.admission.close(error):
            listener, request.listener = request.listener, _ignore
            try:
                listener(error)
            except Exception:
                log.exception("A listener raised")
        self._supervisor.abort()

    def _run(self) -> None:
        try:
            self._event_loop.run_until_complete(self._serve())
        except Exception as error:
            if self.ready.done():
                raise
            self.ready.set_exception(error)
        finally:
            self._event_loop.close()
        if self._failure and self._on_failure:
            self._on_failure(self._failure)

    async def _serve(self) -> None:
        self._supervisor = Supervisor(self._settings, self._name, _hosts(self._settings), self)
        loading = asyncio.create_task(self._load())
        ending = asyncio.create_task(self._ending.wait())
        tasks: list[asyncio.Task[Any]] = [loading, ending]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        error = loading.exception() if loading.done() else Unavailable("the load was stopped")
        if error is None:
            self.ready.set_result(None)
            if not self._settings.disable_log_stats:
                tasks.append(asyncio.create_task(log_statistics(self._name, self.stats)))
            await ending
            self.end_all(self._failure or Unavailable("the engine is closed"))
            self.engine_loop.close()
            self.model.close()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=5)
        await self._supervisor.close()
        self.state = "failed" if self._failure else "closed"
        if error:
            self.ready.set_exception(error)

    async def _load(self) -> None:
        self.model = await load_model(self._settings, self._name, self._supervisor, self._progress)
        self.engine_loop = EngineLoop(
            self._settings, self.model, self._supervisor, self.admission, self._limit_memory
        )
        self.state = "ready"

    def end_all(self, error: Unavailable) -> None:
        for request in self.admission.close(error):
            self.engine_loop.end_request(request, error)

    def _on_internal_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """An error of our own leaves the state unknown. A clean failure is better than streams that hang."""
        error = context.get("exception")
        log.error("%s: %s", self._name, context["message"], exc_info=error)
        if error and self.state in ("ready", "recovering") and not self._ending.is_set():
            self.on_fatal_error(
                Unavailable(f"the model has failed: {type(error).__name__} in the engine; see the log")
            )

    def on_fault(self, stall_s: float) -> FaultContext:
        self.state = "recovering"
        return self.engine_loop.on_fault(stall_s)

    def on_resized(self, loaded: Loaded, gpu_failed: bool) -> None:
        self.engine_loop.on_resized(loaded, gpu_failed)

    def on_recovered(self, kept_cache: bool) -> None:
        self.state = "ready"
        self.engine_loop.on_recovered(kept_cache)

    def on_fatal_error(self, error: Unavailable) -> None:
        self.state, self._failure = "failed", error
        self._ending.set()

    def stats(self) -> Stats:
        loop, supervisor = self.engine_loop, self._supervisor
        scheduler, stats_collector = loop.scheduler, loop.stats
        running = len(
            {sequence.request_number for sequence in scheduler.running.copy() if not sequence.diagnostic}
        )
        return Stats(
            state="stuck" if self._is_stuck else self.state,
            running=running,
            waiting=max(0, len(self.admission) - running),
            kv_blocks=scheduler.kv_cache.num_blocks,
            block_size=self._settings.block_size,
            free_kv_blocks=scheduler.kv_cache.num_free_blocks,
            state_slots=scheduler.states.num_slots if scheduler.states else 0,
            free_state_slots=scheduler.states.num_free_slots if scheduler.states else 0,
            active_pids=supervisor.active_pids,
            standby_pids=supervisor.standby_pids,
            steps=loop.core.num_steps,
            encoded_tiles=loop.core.num_encoded_tiles,
            prompt_tokens=stats_collector.prompt_tokens,
            generated_tokens=stats_collector.generated_tokens,
            prefix_queried_tokens=scheduler.queried_tokens,
            prefix_hit_tokens=scheduler.hit_tokens,
            preemptions=scheduler.preemptions,
            guessed_tokens=loop.drafts.num_drafted if loop.drafts else 0,
            accepted_guesses=loop.drafts.num_accepted if loop.drafts else 0,
            finishes=stats_collector.finishes | {"refused": self.admission.refused},
            restarts=dict(supervisor.restarts),
            recovery_s=supervisor.recovery_s,
            last_recovery_s=supervisor.last_recovery_s,
            tensor_parallel_size=supervisor.tensor_parallel_size,
            missing_ranks=self._settings.ranks
            - supervisor.tensor_parallel_size * self._settings.pipeline_parallel_size,
            retired_devices=supervisor.num_retired_devices,
        )
