"""Which GPUs a model gives up and which it goes on with: the real supervisor and host, on simulated GPUs."""

import asyncio
import secrets
from collections import defaultdict
from itertools import count

import pytest
from msgspec import UNSET

from bulkhead import BulkheadError, SamplingParams
from bulkhead.errors import Unavailable
from bulkhead.ipc import messages
from bulkhead.settings import parse_settings
from bulkhead.supervisor.hosts import local
from bulkhead.supervisor.hosts.base import RankDump
from bulkhead.supervisor.hosts.gpu_claims import GpuClaims
from bulkhead.supervisor.incidents.reports import list_reports, read_report
from tests.faults.simulated_host import BLOCK, ORDINARY, STEP_S, Host, Rank, simulate

POISON = 1


class Gpu(Host):
    """One rank's view of the machine."""

    def __init__(self, machine):
        super().__init__()
        self.machine, self.state_slots = machine, machine.state_slots
        self.mishaps, self.sickness, self.wedged, self.full = [], None, False, False

    def outcome(self, parts):
        if self is self.machine.gpus[self.machine.in_use[-1]] and any(POISON in p.tokens for p in parts):
            self.wedged = self.machine.poison_wedges
            return "device"
        return self.mishaps.pop() if self.mishaps else self.sickness or STEP_S

    def answer(self, command):
        answer, machine = super().answer(command), self.machine
        if isinstance(command, messages.Inspect):
            answer.device, machine.size = "cuda", command.settings.tensor_parallel_size
            if machine.size in machine.unsplittable:
                return messages.Failed("refusal", "INVALID_ARG", "the model cannot be split so", "")
        elif isinstance(command, messages.Load):
            if self.full or machine.size < machine.least_that_fits:
                return messages.Failed("refusal", Unavailable.code, "too little GPU memory", "")
            answer.kv_blocks = machine.blocks.get(machine.size, self.blocks)
            answer.state_slots = self.state_slots and 3 * machine.size
            if command.earlier and not command.resize:
                assert answer.kv_blocks == command.earlier.kv_blocks
        return answer


class GpuRank(Rank):
    def __init__(self, machine, spawn_request):
        self._machine, self._info = machine, spawn_request.rank_info

    async def start(self, fork_server):
        machine, info = self._machine, self._info
        number = machine.names.index(self.device.name)
        self._gpu = machine.gpus[number]
        assert not self._gpu.wedged
        # Either it takes the GPU that the settings give it, or it is told which.
        assert info.gpus[info.rank] == self.device.name if info.gpus else number == info.rank
        machine.in_use[info.rank :] = [number]
        super().__init__(self._gpu, next(machine.pids))

    async def dump(self, timeout_s):
        return RankDump(None, [], device_failed=False)

    async def kill(self, timeout_s):
        return await super().kill(timeout_s) and not self._gpu.wedged


class Machine:
    """Eight GPUs."""

    state_slots, least_that_fits, unsplittable, poison_wedges = 0, 1, (), False

    def __init__(self, folder, monkeypatch):
        self.folder, self.pids, self.in_use, self.blocks = folder, count(1), [], {}
        self.gpus = defaultdict(lambda: Gpu(self))
        self.names = [f"GPU-{secrets.token_hex(4)}" for _ in range(8)]
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(self.names))

        def make_rank(spawn_request, memory_fds):
            return GpuRank(self, spawn_request)

        make_rank.host = Rank.host
        monkeypatch.setattr(local, "LocalRank", make_rank)

    def run(self, story, size=4, least=1, **settings):
        """Gives the last statistics, and the failure if there was one."""
        settings |= {"tensor_parallel_size": size, "min_tensor_parallel_size": least}
        host = local.LocalHost(parse_settings({"model": "m", **settings}))
        host.rows = Host.rows
        return simulate(self.folder, host, story, **settings)

    def incidents(self):
        return [read_report(path) for path in list_reports(self.folder / "incidents")]

    async def ask(self, engine, prompt, max_tokens=12, **rules):
        """Gives the number of tokens, which are checked, and the error that ended them."""
        tokens, ended = [], asyncio.get_running_loop().create_future()

        def listen(item):
            if isinstance(item, BulkheadError):
                return ended.set_result(item)
            tokens.extend(item.outputs[0].token_ids)
            if item.finished:
                ended.set_result(None)

        engine.submit(prompt, SamplingParams(max_tokens=max_tokens, temperature=0, **rules), listen)
        error = await asyncio.wait_for(ended, 3000)
        assert tokens == self.gpus[0].continuation(prompt, len(tokens))
        return len(tokens), error

    async def serve(self, engine, meanwhile=lambda: None):
        """Four streams, which must all be whole. `meanwhile` runs in the middle of them."""
        asyncio.get_running_loop().call_later(5 * STEP_S, meanwhile)
        prompts = [list(ORDINARY[start : start + 5]) for start in range(4)]
        assert await asyncio.gather(*(self.ask(engine, prompt) for prompt in prompts)) == [(12, None)] * 4

    def wedge(self, *numbers):
        for number in numbers:
            self.gpus[number].wedged, self.gpus[number].sickness = True, "hang"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


@pytest.mark.parametrize("state_slots", [0, 1], ids=["attention", "hybrid"])
def test_spare_comes_first_and_then_the_model_shrinks_down_to_its_least_size(machine, state_slots):
    machine.state_slots = state_slots

    async def story(engine):
        for lost, left, missing in (
            (1, [0, 2, 3, 6], 0),
            (6, [0, 2, 3], 1),
            (0, [2, 3], 2),
        ):
            await machine.serve(engine, lambda lost=lost: machine.wedge(lost))
            stats = engine.stats()
            assert (machine.in_use, stats.missing_ranks) == (left, missing)
            assert stats.state_slots == 3 * len(left) * state_slots
        # Neither have the shrinks used up max_restarts, nor has a swap or a replay changed.
        for mishap in ("crash", "device"):
            machine.gpus[2].mishaps = [mishap]
            await machine.serve(engine)
        machine.wedge(3)
        await machine.serve(engine)

    stats, failure = machine.run(story, least=2, spare_gpus=[6])
    assert "rank 1 (pid" in failure.reason and "cannot be killed; there are devices for 1" in failure.reason
    assert "min_tensor_parallel_size (2)" in failure.reason
    assert (stats.tensor_parallel_size, stats.retired_devices) == (2, 4)
    assert [(incident.action, incident.tensor_parallel_size) for incident in machine.incidents()] == [
        ("replay", UNSET),
        ("shrink", 3),
        ("shrink", 2),
        ("swap", UNSET),
        ("replay", UNSET),
        ("unload", UNSET),
    ]


def test_stages_stay_equal_and_the_gpu_that_is_left_over_is_the_next_spare(machine):
    async def story(engine):
        await machine.serve(engine, lambda: machine.wedge(1))
        assert (machine.in_use, engine.stats().missing_ranks) == ([0, 2, 3, 4], 2)
        await machine.serve(engine, lambda: machine.wedge(0))
        assert (machine.in_use, engine.stats().missing_ranks) == ([2, 3, 4, 5], 2)

    assert not machine.run(story, size=3, pipeline_parallel_size=2)[1]


def test_spare_that_another_model_has_or_that_is_full_is_passed_over(machine):
    other = GpuClaims()
    other.claim(machine.names[4])
    machine.gpus[5].full = True

    async def story(engine):
        await machine.serve(engine, lambda: machine.wedge(2))
        assert machine.in_use == [0, 1, 3, 6]
        # Its own GPUs, the wedged one and the spare that it took are no other model's spares.
        assert [other.claim_spare(machine.names[number]) for number in (0, 2, 6, 7)] == [False] * 3 + [True]

    try:
        assert not machine.run(story, spare_gpus="4,5,6,7")[1]
        assert other.claim_spare(machine.names[0])
    finally:
        other.close()


@pytest.mark.parametrize("sickness", ["crash", "hang", "device"])
@pytest.mark.parametrize("max_restarts", [1, 3, 1000])
def test_gpu_that_fails_every_step_is_retired_and_no_request_is_blamed(machine, sickness, max_restarts):
    async def story(engine):
        await machine.serve(engine, lambda: setattr(machine.gpus[2], "sickness", sickness))
        await machine.serve(engine)

    assert not machine.run(story, max_restarts=max_restarts)[1]
    assert machine.in_use == [0, 1, 3]
    assert f"GPU {machine.names[2]} of simulated keeps failing" in machine.incidents()[-1].outcome


@pytest.mark.parametrize("max_restarts", [3, 1000])
def test_gpu_that_fails_now_and_then_goes_after_three_faults_in_ten_minutes(machine, max_restarts):
    async def story(engine):
        for pause_s, size in [(400, 4)] * 4 + [(700, 4), (1, 4), (1, 4), (1, 3)]:
            await asyncio.sleep(pause_s)
            machine.gpus[1].mishaps = ["device"]
            await machine.serve(engine)
            assert engine.stats().tensor_parallel_size == size

    assert not machine.run(story, max_restarts=max_restarts, standby=False)[1]
    assert machine.in_use == [0, 2, 3]


def test_faults_that_are_spread_over_the_gpus_unload_the_model_as_ever(machine):
    async def story(engine):
        for number in range(4):
            machine.gpus[number].mishaps = ["device"]
            await machine.serve(engine)

    stats, failure = machine.run(story)
    assert "max_restarts" in failure.reason and not stats.retired_devices


def test_requests_that_bring_down_the_same_gpu_each_time_never_cost_it(machine):
    async def story(engine):
        # Two faults of its own leave the GPU one short of being retired.
        for _ in range(2):
            machine.gpus[3].mishaps = ["device"]
            await machine.serve(engine)
        for first in ORDINARY[:5]:
            (_, error), _ = await asyncio.gather(machine.ask(engine, [first, POISON]), machine.serve(engine))
            assert "brought the model's ranks down" in error.reason

    stats, failure = machine.run(story)
    assert (failure, stats.retired_devices, sum(stats.restarts.values())) == (None, 0, 22)


def test_request_that_wedges_a_gpu_each_time_is_convicted_across_the_shrinks(machine):
    machine.poison_wedges = True

    async def story(engine):
        (_, error), _ = await asyncio.gather(machine.ask(engine, [POISON]), machine.serve(engine))
        assert "brought the model's ranks down" in error.reason

    stats, failure = machine.run(story, size=6)
    assert (failure, stats.tensor_parallel_size) == (None, 2)


def test_sizes_that_the_model_refuses_are_skipped_until_none_is_left(machine):
    machine.unsplittable, machine.least_that_fits = (3,), 2

    async def story(engine):
        await machine.serve(engine, lambda: machine.wedge(0))
        assert machine.in_use == [1, 2]
        await machine.serve(engine, lambda: machine.wedge(1, 2))

    failure = machine.run(story)[1].reason
    assert failure.count("cannot be killed") == 2
    assert "does not load on the devices that remain: with a tensor_parallel_size of 1, too little" in failure


def test_wedged_standby_costs_its_gpu_at_the_next_fault(machine):
    async def story(engine):
        machine.gpus[1].wedged = True
        engine._thread._supervisor._standbys._group.processes[1]._die()
        await machine.serve(engine)
        assert not engine.stats().standby_pids
        machine.gpus[0].mishaps = ["crash"]
        await machine.serve(engine)
        await asyncio.sleep(1)
        assert (machine.in_use, len(engine.stats().standby_pids)) == ([0, 2, 3], 3)

    assert not machine.run(story)[1]
    assert [incident.action for incident in machine.incidents()] == ["replace standby", "shrink"]


@pytest.mark.parametrize("wedge_after_steps", [2, 9, 30])
def test_smaller_cache_fails_only_the_requests_that_outgrow_it(machine, wedge_after_steps):
    machine.blocks, room = {3: 5}, 4 * BLOCK

    async def story(engine):
        def ask(length, max_tokens, **rules):
            return machine.ask(engine, list(ORDINARY[length : 2 * length]), max_tokens, **rules)

        asyncio.get_running_loop().call_later(wedge_after_steps * STEP_S, machine.wedge, 3)
        fits, just_fits, outgrows, too_long = await asyncio.gather(
            ask(5, 40, n=3), ask(6, room - 6), ask(7, 100), ask(100, 100)
        )
        assert (fits, just_fits, outgrows[0]) == ((40, None), (room - 6, None), room - 7)
        later = [await ask(room - 1, 1), await ask(room - 1, 2, n=2), await ask(room, 1)]
        assert [tokens for tokens, _ in later] == [1, 1, 0] and not later[0][1]
        for _, error in (outgrows, too_long, *later[1:]):
            assert isinstance(error, Unavailable) and f"holds {room} tokens of one sequence" in error.reason
        await asyncio.sleep(1)
        assert engine.stats().free_kv_blocks == engine.stats().kv_blocks == 4

    assert not machine.run(story)[1]


def test_without_the_setting_a_failing_gpu_unloads_the_model(machine):
    async def story(engine):
        await machine.serve(engine, lambda: setattr(machine.gpus[2], "sickness", "device"))

    stats, failure = machine.run(story, least=None)
    assert "the host is at fault" in failure.reason and not stats.retired_devices
