import json
import subprocess
import sys
from pathlib import Path

import pytest

LOAD_TESTS = Path(__file__).parents[2] / "load_tests"


def run(script, *arguments):
    command = [sys.executable, LOAD_TESTS / script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=250)


def test_a_row_is_measured_and_kept_in_the_file(tiny_llama, tmp_path):
    file = tmp_path / "speed.json"
    flags = ["--model", tiny_llama, "--settings", '{"standby": false}', "--json", file]
    ran = run("compare.py", "triton", "memory", "--rounds=1", "--tokens=8", *flags)
    assert "bare `Engine`" in ran.stdout and " cores of " in ran.stdout, ran.stderr
    outcomes = json.loads(file.read_text())
    runs = outcomes["triton"]["runs"]
    assert [runs[system][0]["point"]["tokens"] for system in ("ours", "engine")] == [32 * 8] * 2
    assert outcomes["memory"]["result"]["measured"][0] > runs["ours"][0]["figures"]["stub_mb"] > 0
    assert run("compare.py", "--rounds=0", *flags).stdout == ran.stdout


def test_a_row_without_its_peer_is_refused():
    ran = run("compare.py", "int8-*", "openvino-1", "sampled-8", "--openvino-python=python")
    assert ran.returncode == 2 and "error: sampled-8, int8-1, int8-8, int8-32: no peer" in ran.stderr


def test_the_host_time_of_cuda_steps_is_measured_and_a_graph_launches_no_layer():
    ran = run("cuda_host_time.py", "--steps=1", "--layers=1")
    # The times decide the exit status, and depend on the machine.
    assert "A mixed step takes the host" in ran.stdout, ran.stderr
    rows = [line.split(" | ") for line in ran.stdout.splitlines() if line.startswith("| mixed")]
    graph, adapted_graph, eager, adapted_eager = ([int(row[at]) for at in (5, 6, 8)] for row in rows)
    assert graph == adapted_graph == [2, 1, 1]  # The sampler's kernels, the output layer and the graph.
    assert adapted_eager[0] > eager[0] > 2 and eager[1:] == [5, 0]


def test_the_paced_worker_serves_the_overload_run(tiny_llama):
    ran = run("overload.py", "memory", "--requests=200", "--model", tiny_llama)
    assert "after 200 requests against 2" in ran.stdout, ran.stderr


def test_a_swaps_pause_is_measured_on_a_hybrid():
    ran = run("swap_pause.py", "--contexts", 20, "--rounds=1")
    assert "| 20 |" in ran.stdout and "| 1 of 1 |" in ran.stdout, ran.stderr


def test_the_costly_requests_are_within_their_limits_and_fill_the_queue(tiny_llama):
    served = ["alone:lists", "pair:context+choices", "pair:token-ids+logprobs"]
    ran = run("costly_requests.py", *served, "queue:text", "--seconds=60", "--model", tiny_llama)
    # The waits decide the exit status, and depend on the machine.
    assert all(f"| {case} | served |" in ran.stdout for case in served), ran.stderr
    assert "| queue:text | full with" in ran.stdout


def test_an_embedder_is_timed_beside_sentence_transformers():
    ran = run("retrieval_speed.py", "embed", "--texts=3", "--rounds=1")
    # The speed decides the exit status, and depends on the machine.
    assert "| sentence-transformers, batches of 32 |" in ran.stdout, ran.stderr


def test_a_mixtures_token_is_charged_only_for_its_own_experts():
    ran = run("model_bandwidth.py", "qwen3_moe", "--rounds=1")
    # The speed decides the exit status, and depends on the machine.
    assert "| qwen3_moe | 0.49 B | 277 MB |" in ran.stdout, ran.stderr


@pytest.mark.exhaustive
def test_the_default_errs_less_than_float16_and_more_than_float32(tiny_llama):
    ran = run("int16_error.py", "--models", tiny_llama, "--tokens=40")
    errors = [float(line.split(": ")[1].split()[0]) for line in ran.stdout.splitlines()[1:]]
    assert ran.returncode == 0 and errors[1] < errors[0] < errors[2], ran.stderr
