import os
import re
import signal
import subprocess

import psutil
import pytest

from bulkhead.cli.drill import _usual_ranks
from bulkhead.cli.drill_run import longest_pause_s
from bulkhead.cli.main import main
from bulkhead.client import Answer, Chunk
from tests.checkpoints import write_checkpoint
from tests.servers import BULKHEAD, run_bulkhead, wait_until, wait_until_gone

LEAN = ("--threads=1", "--num-kv-blocks=8000")
# From the second set of ranks on, every token is 7.
FORGETFUL = """
from pathlib import Path
from bulkhead.worker.worker import Worker

class Forgetful(Worker):
    def load(self, command):
        mark = Path(__file__).with_name("loaded")
        self.later = mark.exists()
        mark.touch()
        return super().load(command)

    def step(self, step):
        result = super().step(step)
        return lambda: self.spoil(result())

    def spoil(self, answer):
        answer.tokens = [7 if self.later else token for token in answer.tokens]
        return answer
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=8192)


def rows(done):
    assert "\nfault " in done.stdout, done.stderr
    return [re.split(r" {2,}", line) for line in done.stdout.splitlines()[4:]]


def test_drill_freezes_one_rank_kills_another_and_finds_the_text_unchanged(model, tmp_path, capsys):
    done = run_bulkhead("drill", model, *LEAN, "--context=150", "--incident-dir", tmp_path)
    frozen, killed = rows(done)
    assert done.returncode == 0 and "2 ranks with standbys\n8 streams, each with 150 tokens" in done.stdout
    assert frozen[0] == "rank 1 frozen (SIGSTOP)" and killed[0] == "rank 0 killed (SIGKILL)"
    assert frozen[3:] == killed[3:] == ["swap", "identical in 8 of 8"]
    # Lower bounds only, which no load can break: a freeze cannot be noticed before hang_timeout_s.
    assert all(float(seconds.removesuffix(" s")) > 1 for seconds in frozen[1:3])
    assert main(["incidents", "--incident-dir", str(tmp_path)]) == 0
    assert re.search(r"hang +swap .* rank 1 .*\n.*crash +swap .* rank 0 ", capsys.readouterr().out)


def test_drill_kills_a_stub_and_a_replica_and_takes_a_rank_that_cannot_be_killed(model):
    command = [*BULKHEAD, "drill", model, *LEAN, "--faults=rank-unkillable,replica-killed,stub-killed"]
    done = subprocess.run([*command, "--no-standby"], capture_output=True, text=True, timeout=900)
    stub, replica, rank, _, (second_model,) = rows(done)
    assert stub[0] == "stub killed (SIGKILL)" and stub[4] == replica[4] == "identical in 8 of 8"
    assert re.fullmatch(r"warm start [\d.]+ s, recompute [\d.]+ s", stub[5])
    assert re.fullmatch(r"[1-8] moved", replica[3]) and replica[5].startswith("recompute")
    assert (rank[0], rank[3]) == ("rank 1 unkillable (ptrace)", "shrink")
    assert re.match("identical in 8|complete in 8", rank[4])
    # A stub that dies while it sends can take Triton with it, and the drill must then say so.
    undisturbed = bool(re.search(r"answered ([1-9]\d*) of \1 ", second_model))
    assert (stub[3], done.returncode) == (("reload", 0) if undisturbed else ("restart", 1))


def test_ctrl_c_leaves_no_process_and_no_file(model, tmp_path):
    command = [*BULKHEAD, "drill", model, *LEAN, "--tensor-parallel-size=1"]
    with psutil.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as drill:
        wait_until(lambda: any(tmp_path.glob("*/launcher")) and len(drill.children(recursive=True)) > 5, 180)
        processes = drill.children(recursive=True)
        drill.send_signal(signal.SIGINT)
        assert drill.wait(60) == 128 + signal.SIGINT
    wait_until_gone(processes)
    assert not list(tmp_path.glob("bulkhead-*"))


def test_a_model_of_the_fallback_is_drilled_on_one_rank(model, tmp_path):
    folder = write_checkpoint(tmp_path, "olmo2")
    assert [_usual_ranks(str(each), {}) for each in (model, folder)] == [2, 1]
    assert _usual_ranks(str(model), {"model_impl": "transformers"}) == 1


def test_drill_fails_when_the_text_differs(model, tmp_path):
    (tmp_path / "faulty.py").write_text(FORGETFUL)
    flags = ("--tensor-parallel-size=1", "--streams=2", f"--worker-cls={tmp_path}/faulty.py:Forgetful")
    done = run_bulkhead("drill", model, *LEAN, *flags)
    assert done.returncode == 1 and [row[4] for row in rows(done)] == ["DIFFERENT in 2 of 2"] * 2


def test_drill_fails_when_streams_fail(model):
    done = run_bulkhead("drill", model, *LEAN, "--tensor-parallel-size=1", "--max-restarts=0")
    assert done.returncode == 1 and [row[2:] for row in rows(done)] == [["-", "unload", "FAILED in 8 of 8"]]
    assert "UNAVAILABLE" in done.stderr and "max_restarts" in done.stderr


def test_pause_is_the_longest_gap_of_any_stream_from_the_signal_on():
    answers = [
        Answer(chunks=[Chunk([], time=time) for time in times]) for times in ([0, 9, 12], [8, 9.5, 13.5])
    ]
    assert longest_pause_s(answers, since=10) == 3.5
    assert longest_pause_s(answers, since=8.5) == 4
    assert longest_pause_s(answers, since=14) == 0


@pytest.mark.parametrize(("flag", "cause"), [("--streams=0", "--streams"), ("--faults=stub", "stub-killed")])
def test_bad_flag_is_refused_before_a_server_starts(flag, cause, capsys):
    assert main(["drill", "a/b", flag]) == 1 and cause in capsys.readouterr().err
