import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from bulkhead.bench.point import summarize
from bulkhead.bench.target import Reply
from bulkhead.errors import Unavailable
from load_tests.rig.lineup import Lineup
from load_tests.rig.processes import Tree
from load_tests.rig.rows import ROWS, Load
from load_tests.rig.sides import Side
from load_tests.rig.trials import plan, run_round
from load_tests.rig.verdict import Goal, Result, alternate
from tests.servers import wait_until, wait_until_gone

LOAD_TESTS = Path(__file__).parents[2] / "load_tests"


def run(script, *arguments):
    command = [sys.executable, LOAD_TESTS / script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=250)


@pytest.mark.parametrize(
    ("goal", "measured", "against", "met"),
    [
        # Each run counts against its neighbour: the medians alone would give 1.33.
        (Goal("at least", 1.5), [20, 60, 40], [10, 30, 40], True),
        (Goal("at least", 1.5), [14, 14, 90], [10, 10, 10], False),
        (Goal("at most", 0.8), [9], [10], False),
        (Goal("under", 6), [5, 6, 7], [], False),
        (Goal("no loss beyond the noise"), [96, 98, 90], [100, 103, 97], True),
        (Goal("no loss beyond the noise"), [95, 96, 90], [100, 101, 99], False),
        (Goal("no loss beyond the noise"), [50], [100], None),
    ],
)
def test_verdicts(goal, measured, against, met):
    assert Result("", "", goal, measured, against).met is met


def test_sides_alternate():
    assert "".join(side for _, side in alternate("AB", 3)) == "ABBAAB"


def test_rows_share_runs_and_each_meets_its_baseline_in_one_trial():
    trials = plan(ROWS)
    runs = [(load, side) for load, sides in trials for side in sides]
    assert len(runs) == len(set(runs))
    for row in ROWS.values():
        wanted = {row.side, row.against or row.side}
        assert sum(load == row.load and wanted <= set(sides) for load, sides in trials) == 1


def test_a_round_starts_again_for_a_peers_failure_and_not_for_ours(tiny_llama):
    class Fails(Side):
        def __init__(self, times):
            self.times, self.prompts = times, []

        def measure(self, jobs, streams):
            self.prompts.append(jobs[0].prompt)
            reply = Reply()
            reply.add(1.0, 1)
            return summarize(
                "1 stream", [(0.0, reply)], ["answered 500"] * (len(self.prompts) <= self.times), 1.0, 0.0
            )

    def play(**sides):
        return run_round(sides, Load(1, 1), Lineup(str(tiny_llama), "", {}, None, "", {}), "seed", print)

    ours, peer = Fails(0), Fails(1)
    assert list(play(ours=ours, peer=peer)) == ["ours", "peer"]
    assert ours.prompts == peer.prompts
    assert ours.prompts[0] != ours.prompts[1]
    for sides in ({"ours": Fails(1)}, {"peer": Fails(99)}):
        with pytest.raises(Unavailable, match="500"):
            play(**sides)


def test_a_frozen_tree_stands_still_and_leaves_nothing():
    tree = Tree(["/bin/sh", "-c", "sleep 300 & exec sleep 300"])
    try:
        wait_until(lambda: len(tree.members()) == 2)
        members = tree.members()
        tree.freeze()
        wait_until(lambda: all(member.status() == psutil.STATUS_STOPPED for member in members))
    finally:
        tree.stop()
    wait_until_gone(members)


def test_a_row_is_measured_and_kept_in_the_file(tiny_llama, tmp_path):
    file = tmp_path / "speed.json"
    flags = ["--model", tiny_llama, "--settings", '{"standby": false}', "--json", file]
    ran = run("compare.py", "triton", "memory", "--rounds=1", *flags)
    assert "bare `Engine`" in ran.stdout, ran.stderr
    outcomes = json.loads(file.read_text())
    runs = outcomes["triton"]["runs"]
    assert [runs[side][0]["point"]["tokens"] for side in ("ours", "engine")] == [32 * 128] * 2
    assert outcomes["memory"]["result"]["measured"][0] > runs["ours"][0]["figures"]["stub_mb"] > 0
    assert run("compare.py", "--rounds=0", *flags).stdout == ran.stdout


def test_a_row_without_its_peer_is_refused():
    ran = run("compare.py", "int8-*")
    assert ran.returncode == 2 and "int8-1, int8-8, int8-32: no peer" in ran.stderr


def test_the_paced_worker_serves_the_overload_run(tiny_llama):
    ran = run("overload.py", "memory", "--requests=200", "--model", tiny_llama)
    assert "after 200 requests against 2" in ran.stdout, ran.stderr


def test_the_costly_requests_are_within_their_limits_and_fill_the_queue(tiny_llama):
    served = ["alone:lists", "pair:context+choices", "pair:token-ids+logprobs"]
    ran = run("costly_requests.py", *served, "queue:text", "--seconds=60", "--model", tiny_llama)
    # The waits decide the exit status, and depend on the machine.
    assert all(f"| {case} | served |" in ran.stdout for case in served), ran.stderr
    assert "| queue:text | full with" in ran.stdout
