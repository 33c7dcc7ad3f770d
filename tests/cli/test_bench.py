import json

import pytest

from bulkhead.cli.main import main
from bulkhead.launch.ports import claim_ports
from tests.servers import Triton, wait_until

SMALL = ("--prompt-tokens=20", "--answer-tokens=50", "--vocab-size=256")


@pytest.fixture(scope="module")
def triton(tiny_llama):
    with Triton({"llm": {"model": tiny_llama, "standby": False}}) as server:
        yield server


def test_a_sweep_counts_the_tokens_that_the_server_counts(triton, tmp_path, capsys):
    report, plot = tmp_path / "report.json", tmp_path / "plot.svg"
    before = triton.metric("vllm:generation_tokens_total")
    flags = ["--streams=1,16", f"--json={report}", f"--plot={plot}"]
    assert main(["bench", triton.grpc_address, *SMALL, *flags]) == 0
    points = json.loads(report.read_text())["points"]
    assert [(point["load"], point["tokens"]) for point in points] == [("1 stream", 200), ("16 streams", 1600)]
    warm_up = 4
    wait_until(lambda: triton.metric("vllm:generation_tokens_total") == before + 1800 + warm_up)
    assert f"{points[1]['tokens_per_s']:,.1f}" in capsys.readouterr().out.splitlines()[-1]
    assert "16 streams" in plot.read_text()


def test_a_rate_sends_the_stated_requests(triton, capsys):
    assert main(["bench", triton.grpc_address, *SMALL, "--rate=200", "--requests=5"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split()[:5] == ["200", "a", "second", "5", "0"]


def test_failed_requests_are_shown_and_set_the_exit_status(triton, capsys):
    assert main(["bench", triton.grpc_address, *SMALL, "--streams=1", "--prompt-tokens=505"]) == 1
    assert "4 failed, the first with" in capsys.readouterr().err


def test_replicas_take_turns_and_one_that_is_down_is_not_hidden(triton, capsys):
    nobody = f"127.0.0.1:{claim_ports('127.0.0.1', {'free': 0})['free']}"
    assert main(["bench", *SMALL, "--streams=1", f"--grpc-port={triton.ports['grpc']}"]) == 0
    assert main(["bench", *SMALL, "--server", triton.grpc_address, "--server", nobody]) == 1
    assert nobody in capsys.readouterr().err


def test_a_wrong_model_or_address_is_one_line(triton, capsys):
    nobody = f"127.0.0.1:{claim_ports('127.0.0.1', {'free': 0})['free']}"
    for arguments, cause in [
        ([triton.grpc_address, "--model=other"], "other"),
        ([nobody], nobody),
        ([f"http://{nobody}"], "/v1/completions"),
        ([triton.http_address, "--protocol=llama"], "/completion answered 4"),
    ]:
        assert main(["bench", *SMALL, *arguments]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--streams=1,,2", "whole number"),
        ("--rate=nan", "a number from"),
        ("--streams=2 --rate=2", "not allowed with"),
        ("--streams=8 --requests=4", "at least 8"),
        ("--streams=1000000", "the limit is"),
        ("--plot=speed.txt", ".png"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_sent(triton, flags, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", triton.grpc_address, *flags.split()])
    assert cause in capsys.readouterr().err
