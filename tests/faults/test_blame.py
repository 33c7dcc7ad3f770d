"""The recovery policy, simulated: who is blamed for a fault, and when the model unloads."""

import asyncio
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from bulkhead import BulkheadError, SamplingParams
from bulkhead.engine.core.denylist import DENIED_S, Denylist
from bulkhead.errors import Cancelled, Unavailable
from tests.faults.simulated_host import ORDINARY, STEP_S, Host, simulate

CRASH, HANG, RAISE, BEFORE_LATE, LATE, SLOW, SLOWER, SLOW_TOGETHER = range(1, 9)
POISON_RULE, POISON_TOGETHER, LEFT, RIGHT = 0.123, 0.456, 0.789, 0.987
POISONS = ("crash", "hang", "raise", "late", "late stop", "rule", "samples")
PAIR = ("left", "right")
"""Harmless alone."""
SLOW_KINDS = ("slow", "slower", "slow samples")
DRAFTS = {"method": "ngram", "adaptive": False}
RESTARTS_WHEN_DEAD = 4
RESTARTS_WHEN_FLAKY = 3 + 4
"""Both as docs/recovery.md states them, for the default `max_restarts`."""


class TryingHost(Host):
    """Some tokens and rules bring it down, and others are slow. It may have faults of its own too."""

    def __init__(self, chance=None):
        super().__init__()
        self.chance = chance or random.Random(0)
        self.sickness, self.odds, self.mishaps, self.own_faults = None, 1.0, [], 0

    def next_token(self, token, digest):
        return LATE if token == BEFORE_LATE else super().next_token(token, digest)

    def outcome(self, parts):
        if self.mishaps or (self.sickness and self.chance.random() < self.odds):
            self.own_faults += 1
            return self.mishaps.pop() if self.mishaps else self.sickness
        seen = {token for part in parts for token in part.tokens}
        rules = Counter(round(part.sampling.temperature, 3) for part in parts)
        # LATE does harm only in a step of one token, so computing it as a prompt would hide it.
        if CRASH in seen or any(part.tokens == [LATE] for part in parts):
            return "crash"
        if HANG in seen or rules[POISON_TOGETHER] > 2:
            return "hang"
        if RAISE in seen or rules[POISON_RULE] or (rules[LEFT] and rules[RIGHT]):
            return "raise"
        return STEP_S + 3 * (SLOW in seen) + 11 * (SLOWER in seen) + 1.5 * rules[SLOW_TOGETHER]


class Client:
    """One request, which can be sent again."""

    def __init__(self, kind, chance):
        self.kind, self.outcomes = kind, []
        self.prompt = chance.choices(ORDINARY, k=chance.choice([1, 5, 20, 70]))
        rules = {"max_tokens": chance.randint(3, 12), "n": chance.choice([1, 1, 1, 3]), "temperature": 0}
        marks = {"crash": CRASH, "hang": HANG, "raise": RAISE, "slow": SLOW, "slower": SLOWER}
        if kind in marks:
            self.prompt.insert(chance.randint(0, len(self.prompt)), marks[kind])
        elif kind in ("late", "late stop"):
            self.prompt.append(BEFORE_LATE)
            rules["stop_token_ids"] = [LATE] * (kind == "late stop")
        elif kind in ("rule", *PAIR):
            rules["temperature"] = {"rule": POISON_RULE, "left": LEFT, "right": RIGHT}[kind]
        elif kind == "samples":
            rules |= {"temperature": POISON_TOGETHER, "n": 6, "max_tokens": 60}
        elif kind == "slow samples":
            rules |= {"temperature": SLOW_TOGETHER, "n": 3, "max_tokens": 3}
        self.params = SamplingParams(priority=chance.randint(0, 2), **rules)

    async def send(self, engine, patience_s=None):
        loop = asyncio.get_running_loop()
        ended, whole = asyncio.Event(), []

        def listen(item):
            if not isinstance(item, BulkheadError):
                whole[0].extend(item) if whole else whole.append(item)
            if isinstance(item, BulkheadError) or item.finished:
                self.outcomes.append(item if isinstance(item, BulkheadError) else whole[0])
                ended.set()

        request_id = engine.submit(self.prompt, self.params, listen)
        if patience_s is not None:
            loop.call_later(patience_s, engine.abort, request_id)
        async with asyncio.timeout(3000):
            await ended.wait()
        return self.outcomes[-1]

    def check(self, host):
        for outcome in self.outcomes:
            if is_conviction(outcome):
                assert self.kind in POISONS, f"an innocent request ({self.kind}) was convicted"
            elif isinstance(outcome, BulkheadError):
                assert isinstance(outcome, Cancelled) or (host.sickness and isinstance(outcome, Unavailable))
            elif self.kind != "late stop":
                expected = host.continuation(self.prompt, self.params.max_tokens)
                assert [sample.token_ids for sample in outcome.outputs] == [expected] * self.params.n


def is_conviction(outcome):
    return isinstance(outcome, BulkheadError) and "brought the model's ranks down" in outcome.reason


def restarts(engine):
    return sum(engine.stats().restarts.values())


async def settle(engine):
    """Until the suspects whose clients have left are dealt with too."""
    for _ in range(100):
        before = engine.stats()
        await asyncio.sleep(20)
        if engine.stats() == before:
            return
    raise AssertionError("the engine never comes to rest")


async def traffic(engine, chance, clients, kinds, count):
    async def visit(client, delay_s):
        await asyncio.sleep(delay_s)
        # Some clients give up and retry, and some of those do not wait for their first try to end.
        for _ in range(chance.choice([1, 1, 3])):
            patience_s = chance.choice([None, None, 0.01, 0.05, 1, 5])
            await asyncio.gather(*(client.send(engine, patience_s) for _ in range(chance.choice([1, 1, 2]))))

    new = [Client(chance.choice(kinds), chance) for _ in range(count)]
    clients += new
    await asyncio.gather(
        *(visit(client, chance.expovariate(1) * chance.choice([0, 1, 20])) for client in new)
    )


MIXED = ("innocent",) * 20 + POISONS + PAIR + SLOW_KINDS


def test_healthy_host_never_unloads_and_convicts_only_poison(tmp_path):
    convicted, total = Counter(), 0
    for seed in range(30):
        chance = random.Random(seed)
        host, clients = TryingHost(chance), []
        host.state_slots = [0, 0, 0, 19, 60][seed % 5]

        async def story(engine, chance=chance, host=host, clients=clients):
            # Any host has a fault of its own now and then. These leave one restart unspent.
            for delay_s in (chance.uniform(0, 3), chance.uniform(40, 90)):
                fault = chance.choice(["crash", "hang"])
                asyncio.get_running_loop().call_later(delay_s, host.mishaps.append, fault)
            await traffic(engine, chance, clients, MIXED, 25)
            await settle(engine)

        settings = {"standby": seed % 2 == 0, "enable_prefix_caching": seed % 3 > 0}
        stats, failure = simulate(tmp_path, host, story, **settings)
        assert failure is None, seed
        assert (stats.running, stats.waiting, stats.free_kv_blocks) == (0, 0, stats.kv_blocks), seed
        assert stats.free_state_slots == host.state_slots, seed
        for client in clients:
            client.check(host)
            convicted[client.kind] += any(map(is_conviction, client.outcomes))
        total += sum(stats.restarts.values())
    assert total > 400
    assert {kind for kind, count in convicted.items() if count} >= set(POISONS) - {"late stop"}


@pytest.mark.parametrize("sickness", ["crash", "hang", "raise"])
def test_host_that_turns_sick_amid_poison_unloads_and_convicts_no_innocent(tmp_path, sickness):
    for seed in range(15):
        chance = random.Random(seed)
        host, clients = TryingHost(chance), []

        async def story(engine, chance=chance, host=host, clients=clients):
            onset_s = chance.expovariate(1) * chance.choice([0.2, 10])
            asyncio.get_running_loop().call_later(onset_s, setattr, host, "sickness", sickness)
            await traffic(engine, chance, clients, MIXED, 15)
            await asyncio.sleep(onset_s)
            await traffic(engine, chance, clients, ["innocent"], 5)
            await settle(engine)

        _, failure = simulate(tmp_path, host, story, max_restarts=chance.choice([3, 1000]))
        assert isinstance(failure, Unavailable), seed
        # The last fault brings the unload, and no restart.
        assert host.own_faults - 1 <= RESTARTS_WHEN_DEAD, seed
        for client in clients:
            client.check(host)


@pytest.mark.parametrize("odds", [0.03, 0.1, 0.3, 0.7])
def test_host_that_fails_at_random_unloads_though_clients_cancel(tmp_path, caplog, odds):
    for seed in range(15):
        caplog.clear()
        chance = random.Random(seed)
        host, clients = TryingHost(chance), []
        host.sickness, host.odds = chance.choice(["crash", "hang"]), odds

        async def story(engine, chance=chance, clients=clients):
            for _ in range(10):
                await traffic(engine, chance, clients, ["innocent"], 20)

        stats, failure = simulate(tmp_path, host, story)
        assert isinstance(failure, Unavailable), seed
        excused = caplog.text.count("several requests together")
        assert sum(stats.restarts.values()) - excused <= RESTARTS_WHEN_FLAKY, seed
        for client in clients:
            client.check(host)


@pytest.mark.parametrize("kind", POISONS)
def test_new_poison_that_is_always_cancelled_spends_no_restart(tmp_path, kind):
    async def story(engine):
        for seed in range(5):
            await Client(kind, random.Random(seed)).send(engine, patience_s=1)
            await settle(engine)
        assert restarts(engine) >= 5

    assert simulate(tmp_path, TryingHost(), story, max_restarts=1)[1] is None


@pytest.mark.parametrize("kind", SLOW_KINDS)
def test_slow_work_completes_and_spends_no_restart(tmp_path, kind):
    host = TryingHost()

    async def story(engine):
        for seed in range(5):
            client, before = Client(kind, random.Random(seed)), restarts(engine)
            assert (await client.send(engine)).finished
            client.check(host)
            assert 1 <= restarts(engine) - before <= 2
            await asyncio.sleep(100)

    assert simulate(tmp_path, host, story, max_restarts=1)[1] is None


def test_requests_that_fail_only_together_are_kept_apart_and_all_complete(tmp_path):
    host = TryingHost()
    clients = [Client(kind, random.Random(0)) for kind in ("innocent", "innocent", *PAIR)]
    for client in clients:
        client.prompt, client.params = (
            client.prompt[:5],
            replace(client.params, max_tokens=150, n=1, priority=0),
        )

    async def story(engine):
        assert all(output.finished for output in await asyncio.gather(*(c.send(engine) for c in clients)))
        assert 4 <= restarts(engine) <= 8

    assert simulate(tmp_path, host, story, max_restarts=1)[1] is None
    for client in clients:
        client.check(host)


@pytest.mark.parametrize("caching", [True, False], ids=["prefix caching", "no prefix caching"])
@pytest.mark.parametrize("cancelled", [["left"], ["right"], PAIR], ids=["left", "right", "both"])
def test_cancelling_requests_that_fail_only_together_spends_no_restart(tmp_path, cancelled, caching):
    host = TryingHost()
    host.outcome = lambda parts: "hang" if decode_together(parts) else STEP_S

    async def story(engine):
        for seed in range(3):
            pair = long_pair(seed)
            await asyncio.gather(*(c.send(engine, 1 if c.kind in cancelled else None) for c in pair))
            await settle(engine)
            for client in pair:
                client.check(host)
        assert restarts(engine) >= 3

    assert simulate(tmp_path, host, story, max_restarts=1, enable_prefix_caching=caching)[1] is None


def test_requests_that_fail_only_together_spend_no_restart_if_the_cache_is_lost(tmp_path):
    host = TryingHost()
    host.outcome = lambda parts: "device" if decode_together(parts) else STEP_S

    async def story(engine):
        for seed in range(3):
            pair = long_pair(seed)
            await asyncio.gather(*(client.send(engine) for client in pair))
            for client in pair:
                client.check(host)
        assert restarts(engine) >= 3

    assert simulate(tmp_path, host, story, max_restarts=1)[1] is None


def decode_together(parts):
    return {round(part.sampling.temperature, 3) for part in parts if len(part.tokens) == 1} >= {LEFT, RIGHT}


def long_pair(seed):
    """Their prompts take several steps, and not equally many."""
    chance = random.Random(seed)
    pair = [Client(kind, chance) for kind in PAIR]
    for client, length in zip(pair, (50, 90), strict=True):
        client.prompt = chance.choices(ORDINARY, k=length)
        client.params = replace(client.params, max_tokens=40, n=1, priority=0)
    return pair


def test_host_that_fails_on_any_batch_unloads(tmp_path):
    host = TryingHost()
    host.outcome = lambda parts: "crash" if len(parts) > 2 else STEP_S
    clients = [Client("innocent", random.Random(seed)) for seed in range(4)]
    for client in clients:
        client.prompt, client.params = client.prompt[:5], replace(client.params, n=1)

    async def story(engine):
        await asyncio.gather(*(client.send(engine) for client in clients))

    stats, failure = simulate(tmp_path, host, story, max_restarts=1000)
    assert "the host is at fault" in failure.reason
    assert sum(stats.restarts.values()) == 3
    assert all(isinstance(client.outcomes[0], Unavailable) for client in clients)


def test_convicted_work_is_refused_for_a_while_whatever_its_priority(tmp_path):
    async def story(engine):
        client = Client("crash", random.Random(0))
        assert (is_conviction(await client.send(engine)), restarts(engine)) == (True, 4)
        client.params = SamplingParams(max_tokens=client.params.max_tokens, n=client.params.n, temperature=0)
        assert (is_conviction(await client.send(engine)), restarts(engine)) == (True, 4)
        await asyncio.sleep(DENIED_S)
        assert (is_conviction(await client.send(engine)), restarts(engine)) == (True, 8)

    assert simulate(tmp_path, TryingHost(), story, standby=False)[1] is None


@pytest.mark.parametrize("state_slots", [0, 19], ids=["attention", "hybrid"])
@pytest.mark.parametrize("sick", [False, True], ids=["one request's", "any"])
def test_fault_in_verifying_drafts_is_repeated_with_them(tmp_path, sick, state_slots):
    host = TryingHost()
    host.state_slots = state_slots
    host.next_token = lambda token, digest: token
    host.outcome = lambda parts: (
        "crash" if any(p.samples > 1 and (sick or p.tokens[0] == ORDINARY[0]) for p in parts) else STEP_S
    )

    async def story(engine):
        for length in range(5, 10):
            client = Client("innocent", random.Random(0))
            client.prompt = [ORDINARY[0]] * length
            assert isinstance(await client.send(engine, patience_s=2.5 * STEP_S), Cancelled)
            await settle(engine)
            assert is_conviction(await client.send(engine))

    _, failure = simulate(tmp_path, host, story, speculative_config=DRAFTS)
    assert "the host is at fault" in failure.reason if sick else failure is None


def test_lost_drafts_are_repeated_although_others_arrive_for_the_spare_state_slots(tmp_path):
    host = TryingHost()
    host.state_slots, host.next_token = 19, lambda token, digest: token
    faulted = asyncio.Event()

    def outcome(parts):
        if any(part.samples > 1 and part.tokens[0] == ORDINARY[0] for part in parts):
            faulted.set()
            return "crash"
        return STEP_S

    host.outcome = outcome

    async def story(engine):
        poison, other = (Client("innocent", random.Random(0)) for _ in range(2))
        poison.prompt = [ORDINARY[0]] * 9
        sending = asyncio.create_task(poison.send(engine))
        await faulted.wait()
        await asyncio.gather(*(other.send(engine) for _ in range(20)))
        assert (is_conviction(await sending), restarts(engine)) == (True, 4)

    assert simulate(tmp_path, host, story, speculative_config=DRAFTS, max_restarts=1)[1] is None


def test_lost_step_is_repeated_at_its_size_although_others_arrive(tmp_path):
    host = TryingHost()
    host.outcome = lambda parts: (
        "crash" if any(len(p.tokens) > 20 and p.sampling.logprobs for p in parts) else STEP_S
    )

    async def story(engine):
        for seed in range(5):
            large, small = (Client("innocent", random.Random(seed)) for _ in range(2))
            large.prompt, large.params = list(ORDINARY[seed : seed + 150]), SamplingParams(logprobs=1)
            sending = asyncio.create_task(large.send(engine))
            await asyncio.sleep(STEP_S / 2)
            await asyncio.gather(*(small.send(engine) for _ in range(10)))
            assert is_conviction(await sending)
            small.check(host)

    assert simulate(tmp_path, host, story, max_restarts=1)[1] is None


def test_unlucky_draw_convicts_one_request_and_its_twins_only_if_it_recurs_with_no_success(tmp_path):
    host, unlucky, keys = TryingHost(), set(), []

    def outcome(parts):
        keys.extend(key for key in dict.fromkeys(part.sampling.key for part in parts) if key not in keys)
        decoding = (part.sampling.key for part in parts if len(part.tokens) == 1)
        return "crash" if any(key and keys.index(key) in unlucky for key in decoding) else STEP_S

    host.outcome = outcome
    client = Client("innocent", random.Random(0))
    client.prompt, client.params = list(ORDINARY[:5]), SamplingParams()

    async def story(engine):
        unlucky.add(1)
        await asyncio.gather(*(client.send(engine) for _ in range(4)))
        assert sorted(map(is_conviction, client.outcomes)) == [False, False, False, True]
        assert (await client.send(engine)).finished
        unlucky.update(range(100))
        for expected in (8, 12, 12):
            assert (is_conviction(await client.send(engine)), restarts(engine)) == (True, expected)

    assert simulate(tmp_path, host, story)[1] is None


def test_table_of_convictions_is_bounded():
    denylist = Denylist()
    for number in range(5000):
        denylist.add(b"%d" % number, now=0)
    assert (denylist.denies(b"0", 1), denylist.denies(b"4999", 1)) == (False, True)


def test_host_whose_restarts_outlast_the_window_still_unloads(tmp_path):
    host = TryingHost()

    async def story(engine):
        host.spawn_s = 400
        for seed in range(10):
            host.mishaps.append("crash")
            await Client("innocent", random.Random(seed)).send(engine)

    stats, failure = simulate(tmp_path, host, story, standby=False)
    assert "max_restarts" in failure.reason
    assert sum(stats.restarts.values()) == 3


@pytest.mark.parametrize(("failures", "unloads"), [(2, False), (99, True)])
def test_rank_that_cannot_be_started_is_tried_again_within_the_limit(tmp_path, failures, unloads):
    host = TryingHost()

    async def story(engine):
        host.mishaps, host.spawns_to_fail = ["crash"], failures
        assert (await Client("innocent", random.Random(0)).send(engine)).finished

    _, failure = simulate(tmp_path, host, story, standby=False)
    assert (failure is not None) == unloads
    assert not unloads or ("no memory" in failure.reason and host.spawns_to_fail == failures - 4)
