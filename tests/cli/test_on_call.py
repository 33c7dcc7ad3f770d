"""What an operator sees of one server: chat, status, Prometheus and the liveness probe.

The server is shared, so the test that ends its models comes last.
"""

import io
import json
import os
import pty
import re
import select
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

import psutil
import pytest
import yaml

from bulkhead.cli.main import main
from bulkhead.cli.status import Reading, describe
from bulkhead.cli.terminal import printable
from bulkhead.client import Metrics
from bulkhead.launch.healing_mark import HealingMark
from bulkhead.launch.ports import claim_ports
from bulkhead.prompts import Chat
from tests.checkpoints import write_checkpoint
from tests.servers import BULKHEAD, Triton, http_call, wait_until, wait_until_gone

DOCKER = Path(__file__).parents[2] / "docker"


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=65_536)
    usual = {"model": model, "threads": 1, "num_kv_blocks": 4200}
    with Triton({"llm": usual, "llm_0": usual | {"max_restarts": 0, "hang_timeout_s": 300}}) as triton:
        wait_until(lambda: "Started Metrics Service" in triton.log)
        yield triton


@pytest.fixture
def run(triton, capsys, monkeypatch):
    """A command's exit status, stdout and stderr."""

    def run(command, *words, stdin=b""):
        port = "grpc" if command == "chat" else "metrics"
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        return main([command, f"--{port}-port={triton.ports[port]}", *words]), *capsys.readouterr()

    return run


@contextmanager
def on_a_terminal(*arguments):
    """Gives the process, a function that types, and one that reads up to a text."""
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [*BULKHEAD, *arguments],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )

    def read_until(text):
        seen = bytearray()

        def found():
            if select.select([ours], [], [], 0)[0]:
                seen.extend(os.read(ours, 1 << 16))
            return text.encode() in seen

        wait_until(found, what=text)
        return seen.decode(errors="replace")

    try:
        yield process, lambda keys: os.write(ours, keys.encode()), read_until
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def status_row(text, model):
    heading, *rows = (re.split(r" {2,}", line) for line in text.splitlines())
    return next(dict(zip(heading, row, strict=True)) for row in rows if row[0] == model)


def test_chat_keeps_the_conversation_and_shows_no_control_code(triton, run):
    def answer(*turns):
        roles = ("system", "user", "assistant", "user")
        messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
        return triton.generate(Chat(messages), max_tokens=60, temperature=0).text

    first = answer("Be brief", "Hi")
    answers = [first, answer("Be brief", "Hi", first, "More"), answer("Be brief", "More \ufffd")]
    assert printable("".join(answers)) != "".join(answers), "the model must write a control code"
    flags = ("--system=Be brief", "--max-tokens=60", "--temperature=0")
    typed = b"Hi\n\nMore\r\n/clear\nMore \xff\n/exit\nUnsent\n"
    assert run("chat", *flags, stdin=typed) == (0, "".join(printable(text) + "\n" for text in answers), "")


def test_chat_on_a_terminal_outlives_an_error_and_ctrl_c_cancels_the_answer(triton):
    flags = (f"--grpc-port={triton.ports['grpc']}", "--name=llm_0")
    with on_a_terminal("chat", *flags, "--lora-name=none") as (process, press, read_until):
        read_until("> ")
        press("Hi\n")
        assert "lora" in read_until("\n> ").lower()
        press("/exit\n")
        assert process.wait(30) == 0
    with on_a_terminal("chat", *flags) as (process, press, read_until), triton.paused("llm_0"):
        read_until("> ")
        press("Hi\n")
        wait_until(lambda: triton.metric("bulkhead_requests_running", "llm_0"))
        process.send_signal(signal.SIGINT)
        read_until("\n> ")
        wait_until(lambda: triton.metric("bulkhead_requests_finished_total", "llm_0", reason="cancelled"))
        press("\x04")
        assert process.wait(30) == 0


def test_wrong_name_or_address_is_one_line_with_advice(run):
    closed = claim_ports("127.0.0.1", {"any": 0})["any"]
    for words, advice in [
        (("chat", "--name=no\x1b[2J"), "--name"),
        (("chat", f"--grpc-port={closed}"), "start bulkhead serve"),
        (("chat", "--temperature=hot"), "temperature must be"),
        (("status", f"--metrics-port={closed}"), "start bulkhead serve"),
        (("status", "--host=http://localhost:8002"), "no scheme or port"),
        (("probe", "--metrics-port=70000"), "--metrics-port"),
        (("probe", f"--metrics-port={closed}"), "cannot read the metrics"),
        (("probe", "other"), "other is not loaded"),
    ]:
        status, out, err = run(*words, stdin=b"Hi\n")
        assert (status, out) == (1, "") and advice in err and err[:-1].isprintable(), words


def test_probe_passes_while_serve_heals_only_if_asked(run):
    closed = claim_ports("127.0.0.1", {"any": 0})["any"]
    mark, flag = HealingMark(closed), f"--metrics-port={closed}"
    for healing, statuses in [(True, [1, 0]), (False, [1, 1])]:
        mark.set(healing)
        assert [run("probe", flag, *more)[0] for more in ([], ["--allow-healing"])] == statuses


def test_status_shows_a_busy_model_beside_an_idle_one(triton, run):
    triton.rank_pids("standby")
    call = triton.submit("Hello", max_tokens=60_000, ignore_eos=True)
    call.wait_for_tokens()
    busy = wait_until(lambda: (row := status_row(run("status")[1], "llm"))["tokens/s"] != "0" and row)
    with on_a_terminal("status", "--watch", f"--metrics-port={triton.ports['metrics']}") as (
        _,
        _,
        read_until,
    ):
        read_until("llm_0")
        call.cancel()
        assert "\x1b[H\x1b[J" in read_until("llm_0")
    assert [busy[key] for key in ("state", "ranks", "standbys", "running")] == ["ready", "1", "1", "1"]
    triton.wait_until_idle("llm_0")
    idle = list(status_row(run("status")[1], "llm_0").values())
    assert idle == ["llm_0", "ready", "1", "0", "0", "0", "0%", "0", "0"]


def test_status_takes_the_speed_from_two_readings_and_a_name_as_text():
    def reading(tokens, time):
        labels = 'model="a\x1b[2J\\nb"'
        lines = [f"bulkhead_steps_total{{{labels}}} 1", f'bulkhead_state{{{labels},state="ready"}} 1']
        lines += [
            f"vllm:generation_tokens_total{{{labels}}} {tokens}",
            f"bulkhead_kv_cache_usage{{{labels}}} 0.25",
        ]
        return Reading(Metrics("\n".join(lines)), time)

    row = status_row(describe(reading(100, 5), reading(700, 7)), "a\\x1b[2J b")
    assert (row["tokens/s"], row["KV use"]) == ("300", "25%")


def test_status_shows_a_hybrids_state_slots_beside_its_kv_cache():
    gauges = {
        "steps_total": 1,
        "kv_cache_usage": 0.1,
        "recurrent_state_usage": 0.8,
        "recurrent_state_slots": 9,
    }
    lines = [f'bulkhead_{name}{{model="a"}} {value}' for name, value in gauges.items()]
    page = Metrics("\n".join([*lines, 'bulkhead_state{model="a",state="ready"} 1']))
    assert status_row(describe(None, Reading(page, 0)), "a")["KV use"] == "10%, states 80%"


def metric_names(query):
    bare = re.sub(r"\{[^}]*\}|\[[^]]*\]|\b(by|on) \([^)]*\)|\b(and|or|unless)\b", " ", query)
    return {name for name, call in re.findall(r"\b([a-z][\w:]*)\s*(\()?", bare) if not call}


@pytest.mark.skipif(not shutil.which("prometheus"), reason="prometheus is not on PATH")
def test_prometheus_scrapes_every_metric_of_the_alerts_and_the_dashboard(triton, tmp_path):
    triton.generate("Hello")
    config = yaml.safe_load((DOCKER / "prometheus/prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "1s"
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [triton.metrics_address]
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    rules = yaml.safe_load(Path(shutil.copy(DOCKER / "prometheus/alerts.yml", tmp_path)).read_text())
    dashboard = json.loads((DOCKER / "grafana/dashboards/bulkhead.json").read_text())
    queries = [rule["expr"] for group in rules["groups"] for rule in group["rules"]]
    queries += [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    variables = [
        variable["query"] for variable in dashboard["templating"]["list"] if variable["type"] == "query"
    ]
    queries += [re.sub(r"label_values\((\w+), (\w+)\)", r'\1{\2=~".+"}', query) for query in variables]
    address = f"127.0.0.1:{claim_ports('127.0.0.1', {'web': 0})['web']}"

    def ask(query):
        query = re.sub(r"\$(model|instance)", ".+", query).replace("$__rate_interval", "1m")
        status, text = http_call(address, "GET", "/api/v1/query?" + urlencode({"query": query}))
        assert status == 200, (query, text)
        return json.loads(text)["data"]["result"]

    def scraped():
        try:
            return http_call(address, "GET", "/-/ready")[0] == 200 and ask('up{job="bulkhead"} == 1')
        except OSError:
            return False

    flags = ("--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}")
    with subprocess.Popen(["prometheus", *flags], cwd=tmp_path) as prometheus:
        try:
            wait_until(scraped, what="a scrape")
            for query in queries:
                ask(query)
                assert metric_names(query), query
                # With its labels, so that a misspelt label or value finds nothing either.
                for selector in metric_names(query) | set(re.findall(r"[\w:]+\{[^}]*\}", query)):
                    assert ask(selector), f"{selector} is not on the metrics page"
        finally:
            prometheus.kill()


def test_probe_starts_without_the_heavy_libraries():
    code = (
        "import sys, bulkhead.cli.probe; print({'torch', 'numpy', 'grpc', 'tokenizers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "set()\n"


def test_probe_passes_throughout_a_swap(triton, run):
    (active,) = triton.rank_pids()
    seen = set()

    def probe():
        status, out, err = run("probe", "llm")
        assert status == 0, err
        seen.add(out)

    # With the fork server gone, the swap lasts for an import of torch, and the probe is sure to meet it.
    psutil.Process(active).parent().kill()
    wait_until(lambda: probe() or "llm is recovering\n" in seen, what="a probe in mid-swap")
    wait_until(lambda: probe() or triton.metrics().rank_pids("llm") not in ([], [active]))
    wait_until(lambda: run("probe")[:2] == (0, "llm is ready\nllm_0 is ready\n"))
    assert "1 crash" in status_row(run("status")[1], "llm")["restarts"]


def test_probe_fails_once_a_stub_is_dead_and_once_a_model_has_unloaded_itself(triton, run):
    stub = triton.stub()
    stub.suspend()
    wait_until(lambda: "is stopped" in run("probe", "llm")[2])
    stub.kill()
    wait_until_gone([stub])
    status, _, err = run("probe", "llm")
    assert status == 1 and "stub of model llm has died" in err and triton.is_ready()
    assert status_row(run("status")[1], "llm")["state"] == "stub dead"

    assert run("probe", "llm_0")[0] == 0
    os.kill(triton.rank_pids(model="llm_0")[0], signal.SIGKILL)
    wait_until(lambda: triton.model_state("llm_0") == "UNAVAILABLE")
    status, _, err = run("probe", "llm_0")
    assert status == 1 and "llm_0 is not loaded" in err
    assert status_row(run("status")[1], "llm_0")["state"] == "unloaded"
