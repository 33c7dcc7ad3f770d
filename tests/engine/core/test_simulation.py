"""Seeded runs of the real engine loop, in which anything may happen at any time."""

import random
from collections import Counter
from itertools import pairwise

import pytest

from bulkhead.errors import Cancelled
from bulkhead.ipc.cache_groups import blocks_for_sequence
from bulkhead.ipc.messages import DRAFT, LAST_SAMPLED
from bulkhead.ipc.state_budget import max_sequences
from bulkhead.settings import Speculation
from tests.cache_layouts import RECURRENT
from tests.engine.core.simulator import ADAPTERS, BLOCK, GRAMMAR, MAX_LENGTH
from tests.simulated_speculation import SimulatedSpeculation

QUICK_MASKS, SLOW_MASKS = "bulkhead-mask-0", "bulkhead-mask-1"
FEATURES = [
    *("accepted drafts", "rejected drafts", "grammars", "steps past a late mask", "slow masks", "samples"),
    *("blocks behind a window", "adapters", "prompt logprobs", "embeddings", "penalties", "stops"),
    *(
        "steps by priority",
        "sequences longer than the cache",
        "cancellations",
        "not finite",
        "lost steps",
        "swaps",
        "replays",
        "steps with no client",
    ),
]


def max_gap(stages):
    """The most steps that are committed from when a stream is ready for a token until it has it.

    `stages` + 1 may be in flight by then. Each takes a share of the streams, so the next `stages` hold all.
    """
    return 2 * stages + 1


def random_windows(chance, stages):
    """Stages may differ in their mix of layers, which gives each a pool of its own."""
    narrow, wide = chance.randint(1, 6), chance.randint(7, 13)
    kinds = chance.choice([[0], [0], [narrow], [0, narrow], [wide, 0], [0, narrow, wide]])
    return [chance.choice([kinds, kinds + kinds[1:], [chance.choice(kinds)]]) for _ in range(stages)]


def with_recurrent_layers(chance, windows):
    """A stage may keep only its paged layers, or none of them. At least one has a state."""
    mixed = [
        chance.choice([[RECURRENT], layers, [RECURRENT, *layers], [*layers, RECURRENT]]) for layers in windows
    ]
    return mixed if any(RECURRENT in layers for layers in mixed) else with_recurrent_layers(chance, windows)


def random_speculation(chance, windows):
    """A draft model needs one stage, and here a layer with full attention whose blocks it can share."""
    if chance.random() < 0.4:
        return None
    has_room = len(windows) == 1 and 0 in windows[0]
    settings = Speculation(
        method="draft_model" if has_room and chance.random() < 0.8 else "ngram",
        num_speculative_tokens=chance.choice([1, 3, 6]),
        adaptive=chance.random() < 0.3,
        prompt_lookup_min=1,
    )
    return SimulatedSpeculation(settings, chance.random(), 0.2, random.Random(chance.random()))


class Run:
    """Chooses events, checks the invariants after each, and counts in `seen` what has occurred."""

    def __init__(self, simulation, seed, stages, hybrid=False):
        self.chance = chance = random.Random(seed)
        self.seen, self.gaps = Counter(), {}
        self.blocks, self.chunk = chance.choice([2, 3, 5, 8, 12, 30, 30]), chance.choice([2, 5, MAX_LENGTH])
        self.adapters = chance.choice([ADAPTERS, ADAPTERS, [None], ADAPTERS[1:2]])
        slow_from = chance.choice([1, 4, MAX_LENGTH, MAX_LENGTH])
        self.slots = chance.choice([2, 3, 5, 8, 12, 20, 60, 60]) if hybrid else 0
        add_layers = with_recurrent_layers if hybrid else lambda chance, windows: windows
        windows = add_layers(chance, random_windows(chance, stages))
        self.sim = simulation(
            rows=chance.choice([1, 2, 3, 4, 5, 9]),
            step_tokens=chance.choice([1, 3, 5, 8, 12, 20]),
            blocks=self.blocks,
            adapter_slots=chance.randint(1, 2),
            stages=stages,
            state_slots=self.slots,
            windows=windows,
            speculation=random_speculation(chance, windows),
            prefix_caching=chance.random() < 0.85,
            chunk=self.chunk,
            step_s=lambda step: float(len(step.tokens) >= slow_from),
        )
        groups, step_tokens = self.sim.config.cache_groups, self.sim.config.step_tokens
        fitting = (
            n for n in range(1, 61) if blocks_for_sequence(groups, n, step_tokens, BLOCK) <= self.blocks
        )
        self.longest = max(fitting)
        self.odds = {
            self.turn: 10,
            self.run_job: chance.choice([2, 10]),
            self.reply: 10,
            self.recover: 3,
            self.arrive: chance.choice([1, 3]),
            self.cancel: 0.3,
            self.fail: chance.choice([0, 0.2, 0.2, 1, 6]),
        }

    def play(self, num_events):
        for _ in range(num_events):
            self.step()
        self.odds = {event: self.odds[event] for event in (self.turn, self.run_job, self.reply, self.recover)}
        for _ in range(50_000):
            if not self.step():
                return self.check_at_rest()
        raise AssertionError("the requests do not finish")

    def step(self):
        sim = self.sim
        possible = {
            self.turn: sim.threads.has_callbacks,
            self.run_job: sim.busy_pools,
            self.reply: sim.supervisor.in_flight,
            self.recover: sim.supervisor.recovering,
            self.fail: not sim.supervisor.recovering,
        }
        if events := [event for event, odds in self.odds.items() if odds and possible.get(event, True)]:
            self.chance.choices(events, map(self.odds.get, events))[0]()
            self.check_blocks()
            self.check_states()
            self.check_not_idle()
        return events

    def arrive(self):
        chance, room = self.chance, self.longest
        if len(self.sim.admission) > 8:
            return
        # Two tokens and a common stem make prefix hits frequent.
        length = chance.randint(1, chance.choice([room - 1, room - 1, min(room - 1, 6)]))
        prompt = ([0] * chance.randint(0, 2 * length) + chance.choices([0, 1], k=length))[:length]
        if chance.random() < 0.08:
            return self.sim.arrive(prompt, 1, embeds=True, stream=False)
        rules = {"lora_name": chance.choice(self.adapters), "priority": chance.randint(0, 2)}
        for odds, more in [
            (0.25, {"n": chance.randint(2, 5)}),
            (0.5, {"temperature": 1, "seed": chance.randint(0, 2)}),
            (0.6, {"logprobs": 0}),
            (0.15, {"prompt_logprobs": 0}),
            (0.2, {"presence_penalty": 1}),
            (0.15, {"stop_token_ids": [2]}),
            (0.15, {"stream": False}),
            (0.25, {"structured_outputs": {"regex": GRAMMAR}}),
        ]:
            if chance.random() < odds:
                rules |= more
        if "structured_outputs" not in rules:
            rules["allowed_token_ids"] = chance.choice([None, None, [0], [0, 1]])
        self.sim.arrive(prompt, chance.randint(1, min(room - length, 24)), **rules)

    def cancel(self):
        if waiting := [client for client in self.sim.clients if not client.ended]:
            self.sim.cancel(self.chance.choice(waiting))

    def turn(self):
        self.sim.threads.turn()

    def run_job(self):
        pool = self.chance.choice(self.sim.busy_pools)
        self.sim.threads.mask_cost_s = self.chance.choice([0, 0, 0, 0.02])
        self.sim.run_job(pool)
        self.seen["slow masks"] += pool == SLOW_MASKS

    def reply(self):
        self.seen["steps past a late mask"] += QUICK_MASKS in self.sim.busy_pools
        running = self.sim.scheduler.running
        self.seen["steps with no client"] += any(s.diagnostic for s in running)
        self.seen["blocks behind a window"] += any(table.first for s in running for table in s.blocks.tables)
        self.seen["sequences longer than the cache"] += any(
            len(s.tokens) > self.blocks * BLOCK for s in running
        )
        self.seen["steps by priority"] += any(
            a.request_number > b.request_number and not a.diagnostic for a, b in pairwise(running)
        )
        self.check_gaps()
        not_finite = self.chance.random() < 0.005
        self.seen["injected not finite"] += not_finite
        self.sim.reply(not_finite)

    def fail(self):
        self.seen["lost steps"] += self.sim.supervisor.in_flight
        self.sim.fail(self.chance.randint(0, self.sim.supervisor.in_flight))

    def recover(self):
        keep_cache = self.chance.random() < 0.7
        self.seen["swaps" if keep_cache else "replays"] += 1
        self.sim.recover(keep_cache)

    def streams(self):
        """The sequences that are promised a token: those that run, have caught up and have their mask.

        There is no promise while lost steps are repeated, nor to later samples that share a small chunk.
        """
        running = self.sim.scheduler.running
        if any(sequence.lost_entries for sequence in running):
            return []
        return [
            s
            for s in running
            if len(s.tokens) == s.num_computed_tokens + 1 > s.sampling.prompt_length
            and (s.grammar_bitmask or not s.constrained)
            and (not s.index or self.chunk == MAX_LENGTH)
        ]

    def check_gaps(self):
        """Before each commit."""
        waits = [(stream, stream.version, len(stream.tokens)) for stream in self.streams()]
        self.gaps = {wait: self.gaps.get(wait, 0) + 1 for wait in waits}
        assert max(self.gaps.values(), default=0) <= max_gap(self.sim.config.stages), "a stream starves"

    def check_not_idle(self):
        """A count of steps would miss a stream that waits while none is sent."""
        sim = self.sim
        if not (sim.supervisor.in_flight or sim.supervisor.recovering or sim.threads.has_callbacks):
            assert QUICK_MASKS in sim.busy_pools or not self.streams(), "the ranks idle while a stream waits"

    def check_blocks(self):
        """Every block is either free or held by a running sequence."""
        scheduler, groups = self.sim.scheduler, self.sim.config.cache_groups
        held = {block for s in scheduler.running for block in s.blocks.kept}
        held.update(*(table.blocks for s in scheduler.running for table in s.blocks.tables))
        counts, used = Counter(block.group for block in held), 0
        for pages in zip(*(group.pages for group in groups), strict=True):
            used = max(used, -(-sum(counts[group] * each for group, each in enumerate(pages)) // sum(pages)))
        assert used + scheduler.kv_cache.num_free_blocks == self.blocks

    def check_states(self):
        """Every slot is free or held by a running sequence, and no step in flight writes a committed one."""
        if not self.slots:
            return
        scheduler = self.sim.scheduler
        committed = {s.states.committed for s in scheduler.running} - {None}
        written = [
            slot for s in scheduler.running for step in s.states.in_flight for slot in step.targets.values()
        ]
        assert len(committed | set(written)) == len(committed) + len(written)
        assert len(committed) + len(written) + scheduler.states.num_free_slots == self.slots

    def check_at_rest(self):
        sim, seen = self.sim, self.seen
        for client in sim.clients:
            client.check()
            self.count(client)
        assert seen["not finite"] <= seen["injected not finite"]
        assert not seen["convictions"] or sim.supervisor.attributions["request"]
        assert (sim.scheduler.running, sim.scheduler.waiting) == ([], 0)
        assert sim.scheduler.kv_cache.num_free_blocks == self.blocks
        assert (len(sim.admission), sim.admission.held_bytes) == (0, 0)
        assert not any(source.users for source in sim.adapters.values())

        seen.update(preemptions=sim.scheduler.preemptions, prefix_hit_tokens=sim.scheduler.hit_tokens)
        seen["tokens fed forward"] = sum(step.tokens.count(LAST_SAMPLED) for step in sim.sent)
        seen["drafts behind drafts"] = sum(
            bool(a.drafting and b.drafting and b.tokens[:2] == [LAST_SAMPLED, DRAFT])
            for a, b in pairwise(sim.sent)
        )
        if drafts := sim.engine.drafts:
            seen["accepted drafts"] = drafts.num_accepted
            seen["rejected drafts"] = drafts.num_drafted - drafts.num_accepted
        self.check_rows_and_slots()

    def count(self, client):
        params = client.params
        if isinstance(client.error, Cancelled):
            assert client.cancelled
            self.seen["cancellations"] += 1
        elif client.error and "not finite" in client.error.reason:
            self.seen["not finite"] += 1
        elif client.error:
            assert "brought the model's ranks down" in client.error.reason
            self.seen["convictions"] += 1
        else:
            features = {
                "embeddings": bool(client.request.pooling),
                "samples": params.n > 1,
                "adapters": params.lora_name,
                "grammars": params.structured_outputs,
                "prompt logprobs": params.prompt_logprobs is not None,
                "penalties": params.presence_penalty,
                "stops": client.output.outputs[0].finish_reason == "stop" and params.stop_token_ids,
            }
            self.seen.update(name for name, used in features.items() if used)

    def check_rows_and_slots(self):
        """New requests get every row and adapter slot that there is room for, and no fault is left open."""
        sim, config = self.sim, self.sim.config
        count = min(config.rows, config.step_tokens, self.blocks)
        if self.slots:
            count = min(count, max_sequences(self.slots))
        for names in (ADAPTERS[1:], ADAPTERS[:0:-1]):
            clients = [sim.arrive([7], 3, lora_name=names[at % config.adapter_slots]) for at in range(count)]
            sim.settle()
            assert len(sim.scheduler.running) == count
            assert sim.supervisor.timeout_scale == 1
            sim.run_out()
            assert all(client.output.finished for client in clients)


@pytest.mark.parametrize("stages", [1, 2, 3])
@pytest.mark.parametrize("hybrid", [False, True], ids=["attention", "hybrid"])
def test_every_request_gets_its_own_results_no_stream_starves_and_nothing_leaks(simulation, stages, hybrid):
    seen = Counter()
    for seed in range(40):
        run = Run(simulation, seed, stages, hybrid)
        try:
            run.play(300)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        seen.update(run.seen)
    expected = [*FEATURES, "tokens fed forward", "drafts behind drafts"] if stages == 1 else FEATURES
    assert [name for name in expected if seen[name] < 10] == []
    assert seen["preemptions"] > (50 if hybrid else 100)
    assert seen["prefix_hit_tokens"] > (300 if hybrid else 1000)


def test_seed_repeats_a_run(simulation):
    def steps(seed):
        run = Run(simulation, seed, 1 + seed % 3, hybrid=seed > 2)
        run.play(300)
        return run.sim.sent

    assert all(steps(seed) == steps(seed) for seed in range(6))
