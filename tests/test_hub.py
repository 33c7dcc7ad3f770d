"""The real hub client, against a small hub on the loopback interface."""

import hashlib
import json
import os
import re
import signal
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from bulkhead import Engine, hub
from bulkhead.cli.serve_target import prepare_target
from bulkhead.errors import BulkheadError, NotFound, Unavailable
from bulkhead.settings import Settings
from tests.servers import BULKHEAD, FREE_PORTS, run_bulkhead, wait_until

OLD, NEW = "1" * 40, "2" * 40
SMALL = {"config.json", "generation_config.json", "modules.json", "1_Pooling/config.json"}
SMALL |= {"sentence_bert_config.json"}
TEXT = {"tokenizer.json", "tokenizer_config.json"}
UNNEEDED = {"README.md", "vocab.json", "merges.txt", "onnx/model.onnx", "consolidated.safetensors"}
SHARDS = {"model.safetensors.index.json", "one.safetensors", "two.safetensors"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["User-Agent"]))
        parts = self.path.partition("?")[0].strip("/").split("/")
        if len(parts) < 4:
            return self.answer(404, {})
        listing = parts[0] == "api"
        name, revision, file = parts[3 if listing else 1], parts[5:6] if listing else parts[3:4], parts[4:]
        commit = self.server.refs.get(*(revision or ["main"]))
        if name == "gated" and not listing:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if name not in ("model", "gated"):
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if commit is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if listing:
            files = [{"rfilename": file} for file in self.server.files]
            return self.answer(200, {}, {"id": name, "sha": commit, "siblings": files})
        body = {
            "commit": commit,
            "file": file,
            "weight_map": {"a": "one.safetensors", "b": "two.safetensors"},
        }
        body = self.server.bodies.get("/".join(file), body)
        if self.command == "GET":
            if status := self.server.on_download("/".join(file)):
                return self.answer(status, {})
            self.server.sent.add("/".join(file))
        self.answer(
            200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(repr(body).encode()).hexdigest()}, body
        )

    do_HEAD = do_GET

    def answer(self, status, headers, body=None):
        data = json.dumps(body or {}).encode()
        self.send_response(status)
        for header in (headers | {"Content-Length": len(data)}).items():
            self.send_header(*header)
        with suppress(ConnectionError):
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.refs, server.sent = {"main": NEW, "v1": OLD, OLD: OLD, NEW: NEW}, set()
        server.files, server.bodies = SMALL | TEXT | UNNEEDED | SHARDS | {"pytorch_model.bin"}, {}
        # `on_download` may hold a file back, or return a status with which to refuse it.
        server.requests, server.on_download, server.closing = [], lambda file: None, threading.Event()
        server.settings = lambda model="a/model", **more: Settings(
            model=model, download_dir=str(tmp_path), **more
        )
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        # Clients before 1.0 keep a copy in `file_download`.
        for module in (constants, file_download):
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()


def fetch(settings):
    folder = hub.fetch_metadata(settings)
    hub.fetch_tokenizer(settings)
    hub.fetch_weights(settings)
    return folder


@pytest.mark.parametrize(
    ("load_format", "weights"), [("auto", SHARDS), ("pt", {"pytorch_model.bin"}), ("dummy", set())]
)
def test_only_the_needed_files_are_fetched_and_weights_last(site, tmp_path, capfd, load_format, weights):
    settings = site.settings(load_format=load_format)
    folder = hub.fetch_metadata(settings)
    assert site.sent == SMALL and folder.is_relative_to(tmp_path)
    assert hub.fetch_tokenizer(settings) == folder and site.sent == SMALL | TEXT
    hub.fetch_weights(settings)
    assert site.sent == SMALL | TEXT | weights
    assert all((folder / name).exists() for name in site.sent)
    assert capfd.readouterr() == ("", "")


def test_shards_are_downloaded_at_the_same_time(site):
    both_asked_for = threading.Barrier(2, timeout=30)

    def hold(file):
        if file.endswith(".safetensors"):
            with suppress(threading.BrokenBarrierError):
                both_asked_for.wait()

    site.on_download = hold
    fetch(site.settings())
    assert site.sent >= SHARDS and not both_asked_for.broken


def test_a_shard_that_fails_ends_the_load_while_another_is_still_downloading(site, tmp_path):
    failed = threading.Event()

    def hold_one_and_refuse_two(file):
        if file == "one.safetensors":
            failed.wait(30)
        return 400 if file == "two.safetensors" else None

    site.on_download = hold_one_and_refuse_two
    with pytest.raises(Unavailable, match=r"cannot be fetched from the hub.*check the network"):
        fetch(site.settings())
    assert "one.safetensors" not in site.sent
    failed.set()
    wait_until(lambda: any(tmp_path.glob("*/snapshots/*/one.safetensors")), 60, "the other shard")


def test_a_panic_in_the_clients_native_code_fails_the_load(site, monkeypatch):
    def panic(*arguments, **options):
        raise type("PanicException", (BaseException,), {})("out of bounds")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", panic)
    with pytest.raises(Unavailable, match="PanicException: out of bounds"):
        fetch(site.settings())


def test_a_hub_that_accepts_and_never_answers_is_given_up(site, monkeypatch):
    monkeypatch.setattr(hub, "_ANSWER_TIMEOUT_S", 0.1)
    monkeypatch.setattr(Handler, "do_GET", lambda self: site.closing.wait())
    with pytest.raises(Unavailable, match="timed out"):
        fetch(site.settings())


def test_each_shard_gets_a_progress_bar_when_asked_for(site, monkeypatch, capfd, request):
    if are_progress_bars_disabled():  # By `tests.checkpoints`, for the whole process.
        enable_progress_bars()
        request.addfinalizer(disable_progress_bars)
    # With this, the client draws its bars even where there is no terminal.
    monkeypatch.setenv("TQDM_POSITION", "-1")
    hub.fetch_metadata(site.settings())
    hub.fetch_tokenizer(site.settings())
    assert not capfd.readouterr().err
    hub.fetch_weights(site.settings(), progress=True)
    assert set(re.findall(r"(\w+\.safetensors): 100%", capfd.readouterr().err)) == {
        "one.safetensors",
        "two.safetensors",
    }


def test_the_client_reports_no_usage(site, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.delenv("HF_XET_TELEMETRY_ENABLED", raising=False)
    fetch(site.settings())
    for path, user_agent in site.requests:
        assert path.startswith(("/api/models/a/model", "/a/model/resolve/")) and "torch" not in user_agent
    assert os.environ["HF_XET_TELEMETRY_ENABLED"] == "0"


@pytest.fixture
def llama_site(site, tiny_llama):
    site.files = TEXT | SHARDS | {"config.json"}
    site.bodies = {name: json.loads((tiny_llama / name).read_text()) for name in TEXT | {"config.json"}}
    return site


@pytest.mark.parametrize("way", ["engine", "serve"])
def test_an_unsupported_modelopt_format_is_refused_before_any_weights_are_fetched(llama_site, tmp_path, way):
    llama_site.files |= {"hf_quant_config.json"}
    llama_site.bodies["hf_quant_config.json"] = {"quantization": {"quant_algo": "W4A8_AWQ"}}
    if way == "serve":
        said = run_bulkhead(
            "serve", "a/model", *FREE_PORTS, "--download-dir", tmp_path, "--no-standby"
        ).stderr
    else:
        with pytest.raises(BulkheadError) as caught:
            Engine("a/model", download_dir=tmp_path, standby=False)
        said = str(caught.value)
    assert not any(name.endswith(".safetensors") for name in llama_site.sent)
    assert "hf_quant_config.json: quantization.quant_algo = 'W4A8_AWQ' is not supported" in said


def test_serve_fetches_the_weights_of_a_supported_model_before_triton_starts(llama_site, tmp_path):
    prepare_target("a/model", None, {"download_dir": str(tmp_path)}, [])
    assert llama_site.sent == llama_site.files


def test_serve_fetches_a_draft_models_weights_too(llama_site, tiny_llama, tmp_path):
    settings = {"download_dir": str(tmp_path), "speculative_config": {"model": "a/model"}}
    prepare_target(str(tiny_llama), None, settings, [])
    assert llama_site.sent >= SHARDS


@pytest.mark.parametrize(
    "command", [("generate", "a/model", "Hello"), ("serve", "a/model", *FREE_PORTS)], ids=["engine", "serve"]
)
def test_a_process_can_stop_while_its_shards_are_downloading(llama_site, tmp_path, command):
    downloading = threading.Event()

    def hold(file):
        if file.endswith(".safetensors"):
            downloading.set()
            llama_site.closing.wait()

    llama_site.on_download = hold
    patient = os.environ | {"HF_HUB_DOWNLOAD_TIMEOUT": "600"}
    process = subprocess.Popen([*BULKHEAD, *command, "--download-dir", tmp_path], env=patient)
    try:
        assert downloading.wait(120)
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGINT
    finally:
        process.kill()
        process.wait()


def test_a_load_takes_all_files_from_one_commit_even_if_the_branch_moves(site):
    settings = site.settings(revision="v1")
    folder = hub.fetch_metadata(settings)
    site.refs["v1"] = NEW
    hub.fetch_weights(settings)
    assert json.loads((folder / "two.safetensors").read_text())["commit"] == OLD
    assert hub.fetch_metadata(settings).name == NEW


@pytest.mark.parametrize("how", ["offline mode", "no answer"])
def test_the_cache_serves_without_the_hub_and_says_what_it_lacks(site, monkeypatch, how):
    folder = fetch(site.settings())
    if how == "offline mode":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        monkeypatch.setattr(Handler, "do_GET", lambda self: None)
    assert fetch(site.settings()) == folder
    (folder / "two.safetensors").unlink()
    with pytest.raises(Unavailable, match=r"lacks 'two\.safetensors'"):
        fetch(site.settings())
    with pytest.raises(Unavailable, match="HF_HUB_OFFLINE" if how == "offline mode" else "check the network"):
        fetch(site.settings(revision="v1"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "a/modle"}, "a/modle is neither a folder nor a model.*spelling"),
        ({"model": "a/gated"}, "a/gated is gated.*HF_TOKEN"),
        ({"model": "a/b--c"}, "neither a folder nor a hub id"),
        ({"model": "/no/such/folder"}, "does not exist"),
        ({"model": __file__}, "is a file"),
        ({"revision": "v9"}, "no revision 'v9'"),
        ({"tokenizer": "a/other"}, "a/other is neither"),
    ],
)
def test_a_wrong_name_gets_one_clear_line(site, options, cause):
    with pytest.raises(BulkheadError, match=cause) as caught:
        fetch(site.settings(**options))
    assert "\n" not in str(caught.value)


def test_a_download_dir_that_cannot_be_written_is_named(site, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Unavailable, match="set download_dir"):
        fetch(Settings(model="a/model", download_dir=str(tmp_path / "file")))


def test_what_a_repository_lacks_is_named(site):
    site.files = SMALL | TEXT
    with pytest.raises(NotFound, match=r"has no 'model\.safetensors'"):
        fetch(site.settings())


def test_a_folder_needs_a_config_and_unless_its_weights_are_dummy_a_tokenizer(tmp_path):
    (tmp_path / "adapter_config.json").touch()
    with pytest.raises(NotFound, match="is a LoRA adapter"):
        hub.fetch_metadata(Settings(model=str(tmp_path)))
    (tmp_path / "config.json").touch()
    assert hub.fetch_metadata(Settings(model=str(tmp_path))) == tmp_path
    assert hub.fetch_tokenizer(Settings(model=str(tmp_path), load_format="dummy")) is None
    with pytest.raises(NotFound, match="set tokenizer"):
        hub.fetch_tokenizer(Settings(model=str(tmp_path)))
