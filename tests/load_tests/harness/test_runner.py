import pytest

from bulkhead.bench.result import summarize
from bulkhead.bench.target import Reply
from bulkhead.errors import Unavailable
from load_tests.harness.factory import SystemFactory
from load_tests.harness.rows import ROWS, Workload
from load_tests.harness.runner import plan, run_round, run_rows
from load_tests.harness.systems import System


def test_rows_share_runs_and_each_meets_its_baseline_in_one_group():
    groups = plan(ROWS)
    runs = [(load, system) for load, systems in groups for system in systems]
    assert len(runs) == len(set(runs))
    for row in ROWS.values():
        wanted = {row.system, *row.baselines}
        assert sum(load == row.load and wanted <= set(systems) for load, systems in groups) == 1


def test_a_row_is_against_its_faster_peer_and_one_far_behind_sits_out(tiny_llama):
    class Steady(System):
        def __init__(self, version, *speeds):
            self.version, self.speeds = version, iter(speeds)

        def measure(self, requests, streams):
            return summarize("1 stream", [(0.0, Reply([1.0], answer_tokens=next(self.speeds)))], [], 1.0, 0.0)

    def outcomes(*llama_speeds):
        class Factory(SystemFactory):
            def make(self, name, load):
                sides = {
                    "ours": ("", *[200] * 3),
                    "peer": ("L 1", *llama_speeds),
                    "openvino": ("O 2", *[100] * 3),
                }
                return Steady(*sides[name])

        factory = Factory(str(tiny_llama), "", {}, None, "", {})
        return [outcome for _, outcome in run_rows({"row": ROWS["fastest-1"]}, factory, 3, print)]

    first, _, last = outcomes(50, 70)
    assert first.result.title.endswith("after 1 of 3 rounds") and first.result.values == [2]
    assert (last.result.title, last.result.values) == (ROWS["fastest-1"].title, [2, 2, 2])
    assert (last.result.peer, last.peers) == ("O 2", {"peer": "L 1", "openvino": "O 2"})
    # One slow round does not rule a peer out.
    last = outcomes(50, 125, 160)[-1]
    assert (last.result.peer, last.result.values) == ("L 1", [4, 1.6, 1.25])


def test_a_round_starts_again_for_a_peers_failure_and_not_for_ours(tiny_llama):
    class Fails(System):
        def __init__(self, times):
            self.times, self.prompts = times, []

        def measure(self, requests, streams):
            self.prompts.append(requests[0].prompt)
            reply = Reply()
            reply.add(1.0, 1)
            return summarize(
                "1 stream", [(0.0, reply)], ["answered 500"] * (len(self.prompts) <= self.times), 1.0, 0.0
            )

    def run_one(**systems):
        return run_round(
            systems, Workload(1, 1), SystemFactory(str(tiny_llama), "", {}, None, "", {}), "seed", print
        )

    ours, peer = Fails(0), Fails(1)
    assert list(run_one(ours=ours, peer=peer)) == ["ours", "peer"]
    assert ours.prompts == peer.prompts
    assert ours.prompts[0] != ours.prompts[1]
    for systems in ({"ours": Fails(1)}, {"peer": Fails(99)}):
        with pytest.raises(Unavailable, match="500"):
            run_one(**systems)
