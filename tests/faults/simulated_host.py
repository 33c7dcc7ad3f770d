"""The real engine and supervisor on a virtual clock, with ranks that are a few lines on the same loop.

An hour of faults then takes a moment, and a seed repeats a run exactly.
"""

import asyncio
import selectors
import socket
from collections import deque
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from itertools import count
from unittest import mock

from bulkhead import Engine
from bulkhead.engine import engine_thread, executors
from bulkhead.ipc import framing, messages
from bulkhead.ipc.progress_board import Progress
from bulkhead.supervisor import group_manager
from bulkhead.supervisor.hosts.base import DeviceId, Hosts, RankDump, RankProcess, SpawnFailed
from tests.cache_layouts import NO_WINDOWS, RECURRENT
from tests.simulated_runner import SimulatedRunner, digests
from tests.simulated_speculation import SimulatedSpeculation

VOCABULARY, LENGTH, BLOCK = 50_000, 256, 16
ORDINARY = range(1000, VOCABULARY)
"""The tokens that ranks sample. Tests give the others their meanings."""
STEP_S = 0.02


class _Selector(selectors.DefaultSelector):
    now, flowing = 0.0, False

    def select(self, timeout=None):
        if not self.flowing or timeout is None:
            return super().select(0 if timeout == 0 else None)
        if not (events := super().select(0)):
            self.now += timeout
        return events


class VirtualLoop(asyncio.SelectorEventLoop):
    """While its time flows, it jumps to the next timer in place of a wait."""

    def __init__(self):
        self.clock = _Selector()
        super().__init__(self.clock)

    def time(self):
        return self.clock.now


class _Ticker:
    """In place of the watchdog's thread. Its verdicts are the real ones."""

    loop_is_stuck = False

    def __init__(self, on_tick, stuck_s, on_stuck):
        self._loop, self._on_tick = asyncio.get_running_loop(), on_tick
        self.clock = self._loop.time
        self._timer = self._loop.call_later(0.2, self._tick)

    def _tick(self):
        self._timer = self._loop.call_later(0.2, self._tick)
        self._on_tick()

    def stop(self):
        self._timer.cancel()


class _AtOnce(Executor):
    def __init__(self, *arguments):
        pass

    def submit(self, work):
        future = Future()
        future.set_result(work())
        return future


class Rank(RankProcess):
    host = "simulated"
    device = DeviceId(host, "0")

    def __init__(self, host, pid):
        self.pid, self._host, self._loop = pid, host, asyncio.get_running_loop()
        self.channel, self._line = socket.socketpair()
        self._buffer, self._frames, self._timer = bytearray(), deque(), None
        self._board, self._alive = Progress(), True
        sizes = (host.rows, BLOCK, host.step_tokens, LENGTH)
        self._runner = SimulatedRunner(
            host.layers, *sizes, lambda token, digest, *rules: host.next_token(token, digest), host.cache
        )
        self._run = self._runner.run
        self._loop.add_reader(self._line, self._read)

    def _read(self):
        try:
            data = self._line.recv(1 << 16)
        except ConnectionError:
            data = b""
        if not data:
            return self._die()
        self._buffer += data
        idle = not self._frames
        self._frames += map(framing.decode_command, framing.take_frames(self._buffer))
        if idle and self._frames:
            self._begin()

    def _begin(self):
        frame = self._frames[0]
        self._board = self._board._replace(begun=frame.number)
        if isinstance(frame.command, messages.Inspect) and (
            drafts := frame.command.settings.speculative_config
        ):
            self._run = SimulatedSpeculation(drafts).start(self._runner, self._host.cache)
        if not isinstance(frame.command, messages.Step):
            return self._answer(self._host.answer(frame.command))
        outcome, output = STEP_S, messages.StepOutput(0, [0])
        if frame.command.rows != [self._host.rows]:
            parts, output = self._run(frame.command)
            outcome = self._host.outcome(parts)
        if outcome == "crash":
            self._timer = self._loop.call_later(STEP_S, self._die)
        elif outcome in ("raise", "device"):
            kind = "exception" if outcome == "raise" else "device"
            self._answer(messages.Failed(kind, "INTERNAL", "ArithmeticError", ""), go_on=False)
        elif outcome != "hang":
            self._timer = self._loop.call_later(outcome, self._answer, output)

    def _answer(self, answer, go_on=True):
        frame = self._frames[0]
        try:
            self._line.sendall(framing.encode(framing.ReplyFrame(frame.epoch, frame.number, answer)))
        except ConnectionError:
            return self._die()
        if go_on:
            self._board = self._board._replace(answered=self._frames.popleft().number)
            if self._frames:
                self._begin()

    def _die(self):
        if self._alive:
            self._alive = False
            self._loop.remove_reader(self._line)
            self._line.close()
            if self._timer:
                self._timer.cancel()

    def progress(self):
        return self._board

    def condition(self):
        return "running" if self._alive else "exited"

    def exit_reason(self):
        return None if self._alive else "exited with status 1"

    async def retain_memory(self):
        pass

    async def share_memory(self):
        pass

    async def dump(self, timeout_s):
        return RankDump(None, [])

    async def kill(self, timeout_s):
        self._die()
        return True


class Host(Hosts):
    """Healthy, unless `outcome` is overridden."""

    rows, step_tokens, blocks = 8, 32, 128
    state_slots = 0
    spawns_to_fail = 0
    spawn_s = 0

    def __init__(self):
        self._pids, self.cache = count(1), {}

    @property
    def layers(self):
        return [[RECURRENT, 0]] if self.state_slots else [[0]]

    def outcome(self, parts):
        """For a step's `Part`s: its seconds, or `crash`, `hang`, `raise` or `device`."""
        return STEP_S

    def next_token(self, token, digest):
        return ORDINARY[digest % len(ORDINARY)]

    def continuation(self, prompt, length):
        tokens, cells = [], [[] for _ in self.layers[0]]
        for _ in range(length):
            new = tokens[-1:] or prompt
            *_, digest = digests(self.layers, new, cells=cells)
            tokens.append(self.next_token(new[-1], digest))
        return tokens

    def answer(self, command):
        if isinstance(command, messages.Inspect):
            facts = messages.ModelSizes(VOCABULARY, 1024, 32, LENGTH, {})
            return messages.Inspected(facts, "cpu", self.step_tokens, "", {"config.json": "{}"})
        if isinstance(command, messages.Load):
            timings = [(1, STEP_S), (32, STEP_S)]
            return messages.Loaded(
                self.blocks, LENGTH, 1, 1, True, timings, True, NO_WINDOWS, state_slots=self.state_slots
            )
        return messages.Done()

    async def start(self):
        await asyncio.sleep(self.spawn_s)
        if self.spawns_to_fail:
            self.spawns_to_fail -= 1
            raise SpawnFailed("rank 0 cannot be started: no memory")
        return [Rank(self, next(self._pids))]

    async def release_memory(self):
        self.cache.clear()

    async def place(self, sizes, retired):
        return 1

    async def close(self):
        pass


@contextmanager
def _simulated(host, loop):
    with (
        mock.patch.object(engine_thread, "_hosts", lambda settings: host),
        mock.patch.object(engine_thread.asyncio, "new_event_loop", lambda: loop),
        mock.patch.object(group_manager, "Watchdog", _Ticker),
        mock.patch.object(executors, "ThreadPoolExecutor", _AtOnce),
    ):
        yield


def simulate(folder, host, story, **settings):
    """Run `await story(engine)` on the engine's loop, until it ends or the model fails.

    Gives the last statistics, and the failure if there was one.
    """
    (folder / "config.json").write_text("{}")
    loop, ended = VirtualLoop(), Future()
    settings = {"max_num_seqs": host.rows, "incident_dir": str(folder / "incidents"), **settings}

    async def tell():
        loop.clock.flowing = True
        telling = asyncio.create_task(story(engine))
        failing = asyncio.create_task(engine._thread._ending.wait())
        await asyncio.wait([telling, failing], return_when=asyncio.FIRST_COMPLETED)
        loop.clock.flowing = False
        if not failing.done():
            ended.set_exception(error) if (error := telling.exception()) else ended.set_result(None)
        telling.cancel()
        failing.cancel()
        await asyncio.gather(telling, failing, return_exceptions=True)

    with (
        _simulated(host, loop),
        Engine(
            folder, load_format="dummy", disable_log_stats=True, on_failure=ended.set_result, **settings
        ) as engine,
    ):
        asyncio.run_coroutine_threadsafe(tell(), loop)
        failure = ended.result(120)
        return engine.stats(), failure
