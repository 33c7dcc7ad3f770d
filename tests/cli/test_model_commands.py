"""`load`, `unload` and `reload` on one restricted server with a gateway, and the flags of all commands."""

import os
import re
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import tritonclient.grpc as stock

from bulkhead.cli.main import main
from bulkhead.client import Request, fetch_metrics
from bulkhead.launch import write_model
from bulkhead.launch.ports import claim_ports
from tests.released.facts import flag_facts
from tests.servers import Serve, Triton, http_call, wait_until, wait_until_gone, write_foreign_model

KEYS = {"BULKHEAD_ADMIN_KEY": "admin", "BULKHEAD_API_KEY": "sk-api"}


@pytest.fixture(scope="module")
def rewrite(tiny_llama, tmp_path_factory):
    """Writes the model `llm` with these further settings, and gives the repository."""
    repository = tmp_path_factory.mktemp("repository")
    write_foreign_model(repository)

    def rewrite(**settings):
        write_model(repository, "llm", {"model": tiny_llama, "standby": False, "threads": 1} | settings)
        return repository

    return rewrite


@pytest.fixture(scope="module")
def serve(rewrite):
    flags = ("--restrict", "--openai-port=0", "--", "--load-model=llm")
    with mock.patch.dict(os.environ, KEYS), Serve(rewrite(), *flags) as serve:
        serve.openai_address = re.search(r"OpenAI +http://(\S+)/v1", serve.output)[1]
        yield serve


@pytest.fixture
def run(serve, capsys):
    """A command's exit status and output. Each gets the same line of flags."""
    names = ("http", "grpc", "metrics", "openai")
    flags = [f"--{name}-port={getattr(serve, f'{name}_address').split(':')[1]}" for name in names]

    def run(command, *words):
        return main([command, "--host=127.0.0.1", *flags, *words]), "".join(capsys.readouterr())

    return run


@contextmanager
def idle_stream(serve):
    """A gRPC stream that has had its answer, and still holds that copy of the model."""
    responses, describe = [], stock.InferInput("describe", [1], "BOOL")
    describe.set_data_from_numpy(np.array([True]))
    with stock.InferenceServerClient(serve.grpc_address) as client:
        client.start_stream(lambda result, error: responses.append(error))
        client.async_stream_infer("llm", [describe])
        assert wait_until(lambda: responses) == [None]
        yield


def state(run):
    return re.split(r" {2,}", run("status", "--name=llm")[1].splitlines()[1])[1]


@pytest.mark.parametrize(
    "command", ["chat", "bench", "status", "probe", "load", "unload", "reload", "gateway"]
)
def test_every_command_takes_the_same_address_flags(command):
    flags = ["host", "http-port", "grpc-port", "metrics-port", "openai-port", "server", "name"]
    assert {f"{command} --{flag} VALUE" for flag in flags} <= set(flag_facts(command))


def test_mistakes_are_one_line_with_the_cause_and_change_nothing(serve, run):
    closed = claim_ports("127.0.0.1", {"any": 0})["any"]
    here, nowhere = f"--server={serve.grpc_address}", f"--server=127.0.0.1:{closed}"
    grpc_port = serve.grpc_address.split(":")[1]
    for words, environment, cause in [
        (("unload", "lm"), {}, "llm"),
        (("unload", here, nowhere), {}, "start bulkhead serve"),
        (("unload", f"--openai-port={closed}"), {}, "no gateway answers"),
        (("unload",), {"BULKHEAD_API_KEY": "wrong"}, "answered 401"),
        (("load",), {"BULKHEAD_ADMIN_KEY": ""}, "set BULKHEAD_ADMIN_KEY"),
        (("load",), {"BULKHEAD_ADMIN_KEY": "wrong"}, f"{serve.grpc_address} does not take this key"),
        (("load",), {"BULKHEAD_ADMIN_KEY": "admin\n"}, "holds a line break"),
        (("unload", f"--openai-port={grpc_port}"), {}, "no HTTP answer"),
        (("status", f"--metrics-port={grpc_port}"), {}, "no HTTP answer"),
        (("reload", "--server=http://a:1"), {}, "HOST:PORT"),
        (("reload", "--timeout=0"), {}, "--timeout"),
        (("status", here, nowhere), {}, "--metrics-port"),
    ]:
        with mock.patch.dict(os.environ, environment):
            status, text = run(*words)
        assert status == 1 and cause in text and text.count("\n") == 1, (words, text)
    assert run("probe", "--name=llm") == (0, "llm is ready\n")
    status, text = run("load")
    assert status == 0 and "was loaded already" in text


def test_a_failed_reload_leaves_the_old_copy_and_a_good_one_lets_it_drain(serve, run, rewrite):
    old = fetch_metrics(serve.metrics_address).rank_pids("llm")
    rewrite(max_model_length=9)
    status, text = run("reload")
    assert status == 1
    assert re.search(r"did not load: \S+model.json: .*'max_model_len'; the old copy still serves\n$", text)
    assert serve.client.generate(Request("Hello", {"max_tokens": 2})).finish_reason

    rewrite(max_model_len=77)
    with idle_stream(serve):
        assert run("reload")[0] == 0
        wait_until(lambda: state(run) == "ready, 1 old copy draining")
    wait_until_gone(old)
    assert "77" in str(serve.client.submit(Request([1] * 99)).wait())


def test_an_unload_says_that_a_stream_holds_the_model_and_leaves_the_gateway_healthy(serve, run):
    with idle_stream(serve):
        status, text = run("unload", "llm", "--timeout=0.5")
        assert status == 1 and "is still held after 0.5 s" in text
        assert state(run) == "draining"
    status, text = run("unload")
    assert status == 0 and f"llm at {serve.grpc_address} is unloaded\n" in text
    assert "llm" not in http_call(serve.openai_address, "GET", "/health")[1]


def test_replicas_are_changed_in_turn_up_to_one_that_is_not_in_explicit_mode(serve, run, tmp_path):
    write_foreign_model(tmp_path)
    with Triton(tmp_path, explicit=False) as fixed:
        status, text = run("load", "foreign", "--server", serve.grpc_address, "--server", fixed.grpc_address)
    assert status == 1 and f"foreign at {serve.grpc_address} is loaded" in text
    assert re.search(f"{fixed.grpc_address} did not load: .*--model-control-mode=explicit", text)
    assert http_call(serve.http_address, "GET", "/v2/models/foreign/ready")[0] == 200
