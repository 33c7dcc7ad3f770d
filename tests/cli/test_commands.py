import contextlib
import json
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from bulkhead.cli import drill, serve
from bulkhead.cli.main import COMMANDS, main
from bulkhead.cli.terminal import printable
from bulkhead.client import Client, Request
from bulkhead.launch.access import is_loopback
from bulkhead.launch.layout import MODEL_PY
from bulkhead.launch.ports import claim_ports
from bulkhead.settings import Speculation, read_settings
from tests.servers import BULKHEAD, http_call, wait_until

SHIPPED = Path(__file__).parents[2] / "model_repository" / "llm"


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "tritonserver"])
def test_every_command_has_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"usage: bulkhead {name}" in capsys.readouterr().out


def test_repository_path_that_would_hang_triton_is_refused(capsys):
    assert main(["tritonserver", "--model-repository", "my models"]) == 1
    assert "has a blank" in capsys.readouterr().err


def test_typos_name_the_nearest_word(capsys):
    assert main(["sevre"]) == 2
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "a/b", "Hello", "--max-model-length", "9"])
    assert main(["generate", "a/b", "Hello", "--temperature", "hot"]) == 1
    command, flag, value = capsys.readouterr().err.splitlines()
    assert "'serve'" in command and "--max-model-len " in flag and "temperature must be" in value


def test_init_writes_typed_settings_and_overwrites_only_by_force(tmp_path, capsys):
    command = [
        "init",
        str(tmp_path),
        "--model",
        "a/b",
        "--max_num_seqs",
        "8",
        "--no-standby",
        "--enable-lora",
    ]
    assert main([*command, "--trust-remote-code", "--seed", "-7"]) == 0
    written = json.loads((tmp_path / "llm" / "1" / "model.json").read_text())
    assert written == {"model": "a/b", "max_num_seqs": 8, "standby": False, "enable_lora": True, "seed": -7}
    assert main(command) == 1 and "--force" in capsys.readouterr().err
    assert main([*command, "--force"]) == 0
    assert main([*command, "--name", "../out"]) == 1


def test_shipped_repository_is_what_init_writes(tmp_path):
    main(["init", str(tmp_path), "--model", "HuggingFaceTB/SmolLM2-135M-Instruct"])
    for name in ("config.pbtxt", "1/model.py", "1/model.json"):
        assert (SHIPPED / name).read_text() == (tmp_path / "llm" / name).read_text()


def test_install_backend_replaces_another_only_by_force(tmp_path, capsys):
    command = ["install-backend", str(tmp_path), "--name", "vllm"]
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "model.py").write_text("import vllm")
    assert main(command) == 1 and "--force" in capsys.readouterr().err
    assert (tmp_path / "vllm" / "model.py").read_text() == "import vllm"
    assert main([*command, "--force"]) == main(command) == 0
    assert (tmp_path / "vllm" / "model.py").read_text() == MODEL_PY
    assert main(["install-backend", str(tmp_path), "--name", "python", "--force"]) == 1


def test_plain_tritonserver_serves_what_init_wrote_and_exits_cleanly(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    main(["init", str(tmp_path / "repository"), "--model", str(tiny_llama), "--no-standby", "--threads=1"])
    ports = claim_ports("127.0.0.1", {"http": 0, "grpc": 0})
    flags = [f"--{name}-{key}" for name in ports for key in (f"port={ports[name]}", "address=127.0.0.1")]
    server = subprocess.Popen(
        [
            *BULKHEAD,
            "tritonserver",
            f"--model-repository={tmp_path}/repository",
            "--allow-metrics=false",
            *flags,
        ]
    )

    def ready():
        assert server.poll() is None
        try:
            return http_call(f"127.0.0.1:{ports['http']}", "GET", "/v2/models/llm/ready")[0] == 200
        except OSError:
            return False

    try:
        wait_until(ready, 180)
        with Client(f"127.0.0.1:{ports['grpc']}") as client:
            assert client.generate(Request("Hello", {"ignore_eos": True})).num_tokens == 16
        server.terminate()
        assert server.wait(25) == 0
    finally:
        server.kill()


def test_control_codes_are_spelled_out():
    assert printable("é\n\t\x1b[2J\r\x9b\u202e") == "é\n\t\\x1b[2J\\r\\x9b\\u202e"


def test_only_loopback_addresses_count_as_private():
    assert all(map(is_loopback, ["127.0.0.1", "127.3.2.1", "::1", "localhost"]))
    assert not any(map(is_loopback, ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"]))


def test_keys_of_a_json_setting_may_follow_a_dot(tmp_path):
    flags = """--speculative-config.method mtp --speculative_config.num_speculative_tokens=2
        --hf-overrides.rope_parameters.factor 4 --hf-overrides {"rope_parameters":{"rope_type":"yarn"}}"""
    assert main(["init", *flags.split(), str(tmp_path), "--model=a/b"]) == 0
    settings = read_settings(tmp_path / "llm/1/model.json")
    assert settings.speculative_config == Speculation(method="mtp", num_speculative_tokens=2)
    assert settings.hf_overrides == {"rope_parameters": {"rope_type": "yarn", "factor": 4}}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--speculative-confg.method mtp", "the nearest is --speculative-config"),
        ("--speculative-config.metod mtp", "the nearest known one is 'method'"),
        ("--max-model-len 9 --max-model-len.a 1", "max_model_len must be a JSON object"),
    ],
)
def test_a_mistaken_flag_with_a_dot_is_named(flags, cause, tmp_path, capsys):
    with contextlib.suppress(SystemExit):
        assert main(["init", str(tmp_path), "--model=a/b", *flags.split()])
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("command", [serve, drill])
def test_a_drafter_named_as_the_model_is_its_own_head(command):
    flags = ["--speculative-config", '{"model": "a/b"}', "--tensor-parallel-size=1"]
    ports = [f"--{name}-port=0" for name in ("http", "grpc", "metrics") if command is serve]
    with (
        mock.patch.object(command, "prepare_target", side_effect=InterruptedError) as prepare,
        mock.patch("signal.signal"),
        pytest.raises(InterruptedError),
    ):
        command.main(["a/b", *flags, *ports])
    assert prepare.call_args.args[2]["speculative_config"]["method"] == "mtp"
