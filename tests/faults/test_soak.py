import re
import subprocess
import sys
from pathlib import Path

SOAK = Path(__file__).parents[2] / "load_tests" / "soak.py"
# `serve` kills a frozen stub or server, and then heals it as it heals a dead one.
KINDS = ["rank-frozen", "rank-and-standby", "standby-killed", "stub-killed", "tritonserver-killed"]
KINDS += ["replica-killed", "replica-frozen", "replica-stopped"]


def test_short_soak_of_every_part_loses_no_stream_and_leaks_nothing(tiny_llama):
    flags = ("--faults=8", "--kinds", *KINDS, "--seed=1", "--tokens=100", "--rest")
    done = subprocess.run(
        [sys.executable, SOAK, "--model", tiny_llama, *flags], capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.match(r"8 faults, [\d,]+ streams, [1-9]\d* resumed, 0 lost or changed\n", done.stdout)
    incidents = ["active crash: swap", "active hang: swap", "replace standby", "stub crash", "server crash"]
    assert all(incident in done.stdout for incident in incidents), done.stdout
