"""Locust against a real server. No limit here depends on the machine's speed."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import Triton

SCENARIOS = Path(__file__).parents[2] / "load_tests" / "scenarios"
NO_LIMITS = "--max-first-token-ms=0 --max-between-tokens-ms=0 --max-pause-ms=0"


@pytest.fixture(scope="module")
def triton(tiny_llama):
    with Triton({"llm": {"model": tiny_llama}}) as server:
        yield server


@pytest.fixture
def locust(triton, tmp_path):
    def run(scenario, flags):
        command = [
            sys.executable,
            "-m",
            "locust",
            "-f",
            SCENARIOS / f"{scenario}.py",
            "-H",
            triton.grpc_address,
        ]
        command += f"--headless --only-summary -u 8 -r 100 -t 200s --csv=run {NO_LIMITS}".split()
        command += f"--vocab-size=256 --prompt-tokens=16 --answer-tokens=12 {flags}".split()
        # Locust also reads a configuration from the home folder.
        home = {**os.environ, "HOME": str(tmp_path)}
        ran = subprocess.run(command, cwd=tmp_path, env=home, capture_output=True, text=True, timeout=250)
        with (tmp_path / "run_stats.csv").open() as file:
            counts = {(row["Type"], row["Name"]): int(row["Request Count"]) for row in csv.DictReader(file)}
        return ran.returncode, ran.stderr, counts

    return run


def test_steady_chat_passes(locust):
    status, log, counts = locust("chat", "--requests=8 --system-words=30")
    assert (status, counts["chat", "answer"], counts["chat", "first token"]) == (0, 8, 8), log
    assert "PASS" in log


def test_a_passed_limit_fails_the_run(locust):
    status, log, counts = locust("burst", "--burst=100 --max-first-token-ms=0.001")
    assert (status, counts["burst", "answer"]) == (1, 100), log
    assert log.count("FAIL") == log.count("FAIL: burst: first token") == 1


def test_a_refused_request_fails_the_run(locust):
    status, log, counts = locust("mixed", "--requests=8 --long-tokens=600")
    assert (status, counts["short", "first token"], counts["long", "answer"]) == (1, 7, 1), log
    assert "FAIL: 1 requests failed" in log


def test_clients_that_leave_are_no_failure(locust):
    status, log, counts = locust("cancel", "--requests=8 --long-tokens=400")
    assert (status, counts["staying", "answer"], counts["leaving", "first token"]) == (0, 4, 4), log
    assert ("leaving", "answer") not in counts


def test_answers_stay_whole_under_a_fault(triton, locust):
    triton.rank_pids("standby")
    status, log, counts = locust("faults", f"--metrics={triton.metrics_address} --faults=1 --fault-every=0.2")
    assert (status, counts["fault", "recovery"]) == (0, 1), log
    assert triton.metric("bulkhead_restarts_total", cause="crash") == 1
