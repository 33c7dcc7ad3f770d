import json
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from bulkhead.client import Request, fetch_metrics
from bulkhead.launch import write_model
from tests.checkpoints import write_checkpoint
from tests.servers import (
    FREE_PORTS,
    Serve,
    http_call,
    run_bulkhead,
    wait_until,
    wait_until_gone,
    write_foreign_model,
)

LEAN = ("--no-standby", "--threads=1")
NO_HEALING = ("--max-reloads=0", "--max-server-restarts=0")
ENDLESS = Request("Hello", {"max_tokens": 60_000, "ignore_eos": True})
# Longer than `serve` waits for a Triton that has only Bulkhead's models.
SLOW_TO_UNLOAD = """
    def finalize(self):
        import pathlib, time
        time.sleep(4)
        pathlib.Path({mark!r}).touch()
"""
STUCK = """
    def {method}(self, *arguments):
        import pathlib, time
        pathlib.Path({mark!r}).touch()
        time.sleep(300)
"""


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=65_536)


def leftovers(serve):
    """A function that lists what is left of the server's private folder and its shared memory."""
    command = next(p.cmdline() for p in serve.processes() if p.name() == "tritonserver")
    folder = Path(next(flag for flag in command if flag.startswith("--backend-directory")).partition("=")[2])
    folder = folder.parent

    def find():
        return [*folder.parent.glob(folder.name), *Path("/dev/shm").glob(f"{folder.name}*")]

    assert len(find()) > 1
    return find


def test_summary_has_a_curl_line_that_works_and_ctrl_c_ends_everything(long_model):
    env = os.environ | {"BULKHEAD_ADMIN_KEY": "sesame"}
    with Serve(long_model, "--name=mine", "--restrict", "--max-model-len", "61000", *LEAN, env=env) as serve:
        assert "Ready: mine on cpu" in serve.output and "context 61,000" in serve.output
        assert "+---" not in serve.output and "sesame" not in serve.output
        line = re.search(r"^  (curl .*)", serve.output, re.MULTILINE)[1]
        local = os.environ | {"no_proxy": "127.0.0.1"}
        answer = subprocess.run(line, shell=True, capture_output=True, timeout=60, env=local).stdout
        assert json.loads(answer)["text_output"].startswith("The capital of France is")

        index = (serve.http_address, "POST", "/v2/repository/index")
        assert http_call(*index)[0] == 403
        assert http_call(*index, headers={"admin-key": "sesame"})[0] == 200

        serve.client.model = "mine"
        call = serve.client.submit(ENDLESS)
        call.wait_for_tokens()
        processes, left = serve.processes(), leftovers(serve)
        serve.process.send_signal(signal.SIGINT)
        assert serve.wait(20) == 0
        assert call.wait().code == "UNAVAILABLE" and "failed:" not in call.error.reason
        wait_until_gone(processes, 1)
        assert not left()


def test_sigterm_lets_streams_finish_refuses_new_ones_and_ends_the_rest_with_an_error(long_model, tmp_path):
    write_model(tmp_path, "llm", {"model": long_model, "hang_timeout_s": 1}, backend="vllm")
    with Serve(tmp_path, *LEAN, "--hang-timeout-s=300", "--", "--exit-timeout-secs=5") as serve:
        host, port = serve.http_address.split(":")
        short = Request("Hello", {"max_tokens": 20, "ignore_eos": True})
        (rank,) = fetch_metrics(serve.metrics_address).rank_pids("llm")
        with socket.create_connection((host, int(port))):
            os.kill(rank, signal.SIGSTOP)
            calls = [serve.client.submit(short), serve.client.submit(ENDLESS)]
            gauges = ("bulkhead_requests_running", "bulkhead_requests_waiting")
            wait_until(lambda: sum(map(fetch_metrics(serve.metrics_address).total, gauges)) == 2)
            processes = serve.processes()
            serve.process.terminate()

            def refused():
                probe = serve.client.submit(Request("Hello", {"n": 0}))
                return probe.wait().code != "INVALID_ARG" and probe.error

            assert wait_until(refused).code == "UNAVAILABLE"
            os.kill(rank, signal.SIGCONT)
            assert calls[0].result().num_tokens == 20
            assert calls[1].wait().code == "UNAVAILABLE" and "failed:" not in calls[1].error.reason
            assert calls[1].answer.num_tokens > 20
            assert serve.wait(25) == 0
        wait_until_gone(processes, 1)


@pytest.mark.parametrize("before", [signal.SIG_DFL, signal.SIG_IGN], ids=["hang-up", "nohup"])
def test_sighup_lets_streams_finish_unless_it_was_ignored(long_model, before):
    options = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, before)}
    with Serve(long_model, *LEAN, "--hang-timeout-s=300", **options) as serve:
        (rank,) = fetch_metrics(serve.metrics_address).rank_pids("llm")
        processes, left = serve.processes(), leftovers(serve)
        call = serve.client.submit(Request("Hello", {"max_tokens": 2000, "ignore_eos": True}))
        call.wait_for_tokens()
        os.kill(rank, signal.SIGSTOP)
        serve.process.send_signal(signal.SIGHUP)
        if before == signal.SIG_DFL:
            wait_until(lambda: "Stopping: open streams have 30 s" in serve.output, 20)
        os.kill(rank, signal.SIGCONT)
        assert call.result().num_tokens == 2000
        if before == signal.SIG_IGN:
            assert serve.client.generate(Request("Hello", {"max_tokens": 1})).num_tokens == 1
            assert "Stopping" not in serve.output
            serve.process.terminate()
        assert serve.wait(20) == 0
        wait_until_gone(processes, 1)
        assert not left()


def test_sigterm_waits_for_no_model_that_is_dead_or_unloaded(long_model, tmp_path):
    for name in ("llm", "idle"):
        write_model(tmp_path, name, {"model": long_model})
    with Serve(tmp_path, *LEAN, *NO_HEALING, "--", "--load-model=llm", "--exit-timeout-secs=600") as serve:
        call = serve.client.submit(ENDLESS)
        call.wait_for_tokens()
        processes = serve.processes()
        serve.stub().kill()
        wait_until(lambda: "llm: its Python stub has died" in serve.output)
        serve.process.terminate()
        assert serve.wait(15) == 0
        assert call.wait().code == "UNAVAILABLE"
        wait_until_gone(processes, 1)


def test_sigterm_waits_for_another_backends_model_and_not_for_the_dead_stub_beside_it(long_model, tmp_path):
    write_model(tmp_path, "llm", {"model": long_model})
    write_foreign_model(tmp_path, SLOW_TO_UNLOAD.format(mark=str(tmp_path / "unloaded")))
    with Serve(tmp_path, *LEAN, "--", "--exit-timeout-secs=600") as serve:
        serve.client.submit(ENDLESS).wait_for_tokens()
        serve.stub().kill()
        serve.process.terminate()
        assert serve.wait(25) == 0
        assert (tmp_path / "unloaded").exists()


@pytest.mark.parametrize("victim", ["serve", "tritonserver"])
def test_nothing_survives_a_kill_even_a_stopped_rank(tiny_llama, victim):
    with Serve(tiny_llama, *LEAN, *NO_HEALING, "--hang-timeout-s=300") as serve:
        processes, left = serve.processes(), leftovers(serve)
        os.kill(fetch_metrics(serve.metrics_address).rank_pids("llm")[0], signal.SIGSTOP)
        server = next(p for p in processes if p.name() == "tritonserver")
        if victim == "tritonserver":
            server.children()[0].kill()
            wait_until(lambda: "llm: its Python stub has died" in serve.output)
            assert serve.client.submit(Request("Hello")).wait().code == "UNAVAILABLE"
        (serve.process if victim == "serve" else server).kill()
        assert serve.wait() != 0
        wait_until_gone(processes)
        wait_until(lambda: not left())
        assert victim == "serve" or "tritonserver ended with status -9" in serve.output


@pytest.mark.parametrize(
    ("when", "name"),
    [
        *(("loading", name) for name in ("SIGKILL", "SIGTERM")),
        *(("serving", name) for name in ("SIGKILL", "SIGTERM", "SIGSEGV")),
        ("stopping", "SIGKILL"),
    ],
)
def test_the_signal_that_ended_tritonserver_is_named(tmp_path, when, name):
    mark, repository = tmp_path / "stuck", tmp_path / "repository"
    method = {"loading": "initialize", "stopping": "finalize"}.get(when, "never_called")
    write_foreign_model(repository, STUCK.format(method=method, mark=str(mark)))
    serve = Serve(repository, *(() if name == "SIGTERM" else NO_HEALING), cwd=tmp_path)
    try:
        if when != "loading":
            wait_until(lambda: "Ready" in serve.output, 120)
        if when == "stopping":
            serve.process.terminate()
        wait_until(lambda: when == "serving" or mark.exists(), 120)
        next(p for p in serve.processes() if p.name() == "tritonserver").send_signal(signal.Signals[name])
        assert serve.wait() == 1
    finally:
        serve.__exit__()
    assert re.search(f"tritonserver ended with status .*{name}", serve.output.splitlines()[-1]), serve.output
    assert "NVML" not in serve.output


def failure(*arguments, **options):
    done = run_bulkhead("serve", *FREE_PORTS, *arguments, **options)
    lines = [line for line in done.stderr.splitlines() if not line.startswith("Loading ")]
    assert done.returncode != 0 and done.stdout == "" and len(lines) == 1, done.stderr
    return lines[0]


def test_busy_port_is_one_line(tiny_llama):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is in use" in failure(tiny_llama, f"--grpc-port={port}")


def test_wrong_model_name_is_one_line():
    assert "nobody/nothing" in failure("nobody/nothing", env=os.environ | {"HF_HUB_OFFLINE": "1"})


def test_too_little_memory_is_one_line(tiny_llama):
    assert "memory" in failure(tiny_llama, *LEAN, "--num-kv-blocks=2000000000")


def test_broken_model_json_is_one_line_with_its_place(tmp_path):
    (write_model(tmp_path, "llm", {}) / "model.json").write_text('{\n"model": "a",\n}')
    assert f"{tmp_path}/llm/1/model.json, line 3" in failure(tmp_path)


@pytest.mark.parametrize(
    ("lines", "advice"),
    [
        ("max_batch_size: 8 dynamic_batching {}", "max_batch_size: 8; set it to 0.*max_num_seqs"),
        ("model_transaction_policy { decoupled: false }", "decoupled: true"),
    ],
)
def test_config_pbtxt_that_cannot_be_completed_is_one_line_of_advice(tiny_llama, tmp_path, lines, advice):
    config = write_model(tmp_path, "llm", {"model": tiny_llama}).parent / "config.pbtxt"
    config.write_text(config.read_text() + lines)
    assert re.search(rf"model llm did not load: config\.pbtxt .*{advice}", failure(tmp_path))


def test_flag_that_triton_does_not_know_is_one_line(tiny_llama):
    assert "--no-such-flag" in failure(tiny_llama, "--", "--no-such-flag")
