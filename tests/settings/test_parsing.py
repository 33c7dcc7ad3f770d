import json
import logging
import os
import random
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from msgspec import msgpack

from bulkhead.cli.arguments import Parser
from bulkhead.errors import BulkheadError, InvalidArgument, Unsupported
from bulkhead.settings import Settings, Speculation, parse_settings, read_settings
from bulkhead.settings.schema import ALIASES, DECLARED
from bulkhead.settings.vllm_keys import IGNORED, REFUSED
from tests.odd_values import ODD_VALUES

CLEAN = {"model": "a/b", "max_model_len": 8192, "enforce_eager": True, "gpu_memory_utilization": 0.5}
CLEAN |= {"enable_prefix_caching": False}
TEXT = json.dumps(CLEAN, indent=2)


def read(folder, data):
    (folder / "model.json").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_settings(folder / "model.json")


def test_keys_of_vllm_repositories_are_honoured_or_get_one_log_line(caplog):
    honoured = {"model": "a/b", "tokenizer": "a/c", "revision": "v1", "download_dir": "/cache", "seed": 1}
    honoured |= {"gpu_memory_utilization": 0.5, "max_model_len": 99, "enforce_eager": True, "device": "cpu"}
    honoured |= {"max_num_seqs": 3, "max_num_batched_tokens": 77, "dtype": "float16", "block_size": 32}
    honoured |= {
        "tensor_parallel_size": 2,
        "enable_prefix_caching": False,
        "enable_lora": True,
        "max_loras": 2,
    }
    honoured |= {"max_lora_rank": 8, "disable_log_stats": True, "disable_sliding_window": True}
    honoured |= {"max_cpu_loras": 8, "load_format": "dummy", "quantization": "awq", "max_logprobs": 5}
    honoured |= {"pipeline_parallel_size": 2, "distributed_executor_backend": "ray"}
    ignored = {"disable_log_requests": "true", "trust_remote_code": True}
    honoured |= {"kv_cache_dtype": "auto"}
    ignored |= {"enable_chunked_prefill": "false", "calculate_kv_scales": True}
    ignored |= {"swap_space": 4, "served_model_name": ["x"]}
    with caplog.at_level(logging.INFO, "bulkhead"):
        assert parse_settings(honoured | ignored) == Settings(**honoured)
    assert [line.split()[2] for line in caplog.messages] == list(ignored)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("performance_mode", "throughput"),
        ("attention_config", {"backend": "FLASHINFER"}),
        ("moe_backend", "triton"),
        ("enable_flashinfer_autotune", False),
        ("kv_cache_metrics", True),
        ("shutdown_timeout", 30),
        ("nnodes", 1),
        ("node_rank", 0),
        ("kv_cache_dtype", "bfloat16"),
        ("kv_cache_dtype", "float16"),
        ("prefill_context_parallel_size", 1),
        ("mamba_cache_dtype", "float32"),
        ("structured_outputs_config", {"backend": "xgrammar", "disable_any_whitespace": False}),
        ("structured_outputs_config", '{"backend": "guidance", "reasoning_parser": ""}'),
    ],
)
def test_a_key_that_only_tunes_vllm_gets_one_log_line(caplog, key, value):
    with caplog.at_level(logging.INFO, "bulkhead"):
        assert parse_settings({"model": "a/b", key: value}) == Settings(model="a/b")
    assert [line.partition(":")[0] for line in caplog.messages] == [f"The setting {key} has no effect"]


def test_an_fp8_cache_has_vllms_spellings_and_refuses_the_keys_that_it_would_have_to_obey():
    fp8 = {"model": "a/b", "kv_cache_dtype": "FP8_e4m3"}
    off = {"calculate_kv_scales": False, "kv_cache_dtype_skip_layers": []}
    assert parse_settings(fp8 | off) == Settings(model="a/b", kv_cache_dtype="fp8")
    for key, value in {"calculate_kv_scales": True, "kv_cache_dtype_skip_layers": ["0"]}.items():
        with pytest.raises(Unsupported, match=f"{key} is not supported with an fp8 KV cache"):
            parse_settings({key: value} | fp8)


def test_the_queue_takes_its_bounds_under_vllms_names():
    settings = parse_settings({"model": "a/b", "max_num_queued_reqs": 9, "max_num_queued_tokens": "8k"})
    assert (settings.max_queued_requests, settings.max_queued_tokens) == (9, 8000)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("data_parallel_size", 2),
        ("kv_cache_dtype", "fp8_e5m2"),
        ("hf_config_path", "other"),
        ("nnodes", 2),
        ("device_ids", [2, 3]),
        ("lora_target_modules", ["o_proj"]),
        ("watermark_config", {"key": 1}),
        ("quantization_config", {"linear": "fp8"}),
        ("structured_outputs_config", {"backend": "auto", "disable_any_whitespace": True}),
    ],
)
def test_a_key_that_would_change_results_is_refused(key, value):
    with pytest.raises(Unsupported, match=key):
        parse_settings({"model": "a/b", key: value})


@pytest.mark.parametrize(("written", "size"), [(1000, 1000), ("256M", 2**28), ("4G", 2**32), ("1.5g", 15e8)])
def test_a_size_in_bytes_takes_the_short_forms(written, size):
    assert parse_settings({"model": "a/b", "max_queued_bytes": written}).max_queued_bytes == size


@pytest.mark.parametrize("key", ["model", "tokenizer"])
@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("s3://bucket/hush", r"\(s3://\.\.\.\).*copy or mount"),
        ("GS://bucket/hush", r"\(GS://\.\.\.\).*copy or mount"),
        (Path("oci+https://me:hush@registry/x"), r"\(oci\+https://\.\.\.\).*copy or mount"),
        ("https://hub.example/a/b?token=hush", "hub id such as owner/name"),
        ("file:///models/hush", "without file://"),
    ],
)
def test_a_url_is_refused_with_advice_and_not_quoted(key, url, advice):
    with pytest.raises(Unsupported, match=f"^UNSUPPORTED: {key} is a URL.*{advice}") as caught:
        parse_settings({"model": "a/b", key: url})
    assert "hush" not in str(caught.value)


def test_a_folder_whose_name_reads_as_a_url_is_a_folder(tmp_path):
    (tmp_path / "s3:" / "bucket").mkdir(parents=True)
    assert parse_settings({"model": "s3://bucket"}, tmp_path).model == str(tmp_path / "s3:" / "bucket")


def test_a_token_is_never_shown():
    with pytest.raises(Unsupported, match="HF_TOKEN") as caught:
        parse_settings({"model": "a/b", "hf_token": "hush"})
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.replace("_", "-"),
        json.dumps({f"--{key}": f" {value} " for key, value in CLEAN.items()}),
        json.dumps(CLEAN | {"max_model_len": "8K", "seed": None, "quantization": "None"}),
        json.dumps(CLEAN | {"max_model_len": 8192.0, "enforce_eager": 1}),
    ],
    ids=["mark", "UTF-16", "UTF-16 unmarked", "dashes", "strings", "short forms", "numbers"],
)
def test_a_file_as_people_type_it_loads_as_the_clean_one(tmp_path, data):
    assert read(tmp_path, data) == Settings(**CLEAN)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"model": "a",\n"seed": 1,\n"seed": 2}', "line 3: the key 'seed' appears twice"),
        ('{"model": "a",\n"seed": 1,\n}', "line [23].*comma"),
        ('{\n// why\n"model": "a"}', "line 2.*comments"),
        ("{'model': 'a'}", "line 1.*double quotes"),
        (b'{\n"model": "caf\xe9"}', "line 2: not UTF-8"),
        ('```json\n{"model": "a"}\n```', "line 1.*Markdown fence"),
        ("", "empty"),
        ("[]", "must hold a JSON object"),
        ("[" * 100_000, "nested"),
        ("{}", "model is missing"),
        ('{"model": "a", "max_model_length": 9}', "nearest known one is 'max_model_len'"),
        ('{"model": "a", "max-loras": 1, "max_loras": 2}', "same setting"),
        ('{"model": "a", "gpu_memory_utilization": "0,9"}', "gpu_memory_utilization must be"),
        ('{"model": "a", "block_size": 24}', "power of two"),
        ('{"model": "a", "enforce_eager": "maybe"}', "enforce_eager must be true or false"),
        ('{"model": "a", "speculative_config": {"method": "medusa"}}', "medusa.*what works: ngram, draft_m"),
        ('{"model": "a", "speculative_config": {"model": "b/EAGLE3-8B"}}', "asks for .eagle3"),
        ('{"model": "a", "speculative_config": {"method": "draft_model"}}', "config.model is missing"),
        ('{"model": "a", "speculative_config": {"model": ["b"]}}', "speculative_config.model must be"),
        ('{"model": "a", "speculative_config": {"parallel_drafting": true}}', "drafting is not supported"),
        ('{"model": "a", "speculative_config": {"tensor_parallel_size": 1}}', "draft_tensor_parallel_size"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_file_is_named_with_its_line_or_key(tmp_path, text, cause):
    with pytest.raises(BulkheadError, match=rf"model\.json.*{cause}"):
        read(tmp_path, text)


def test_a_pipe_is_refused_and_not_waited_on(tmp_path):
    os.mkfifo(tmp_path / "model.json")
    with pytest.raises(BulkheadError, match="not a file"):
        read_settings(tmp_path / "model.json")


def test_a_relative_path_with_an_accent_is_found_even_where_file_names_are_ascii(tmp_path):
    (tmp_path / "mon modèle").mkdir()
    (tmp_path / "mon modèle" / "config.json").touch()
    assert read(tmp_path, '{"model": "mon modèle"}').model == str(tmp_path / "mon modèle")
    script = textwrap.dedent("""
        import pathlib, sys
        from bulkhead import hub, settings
        assert sys.getfilesystemencoding() == "ascii"
        found = settings.read_settings(pathlib.Path(sys.argv[1]))
        hub.fetch_metadata(found)
        print(ascii(found.model))
    """)
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.json"], env=ascii_only)
    assert printed.decode().strip() == ascii(str(tmp_path / "mon modèle"))


def test_speculation_fills_in_what_is_left_out():
    config = '{"method": "ngram", "prompt_lookup_max": "1"}'
    expected = Speculation(prompt_lookup_max=1, prompt_lookup_min=1)
    assert parse_settings({"model": "a", "speculative_config": config}).speculative_config == expected
    with pytest.raises(InvalidArgument, match="above prompt_lookup_max"):
        parse_settings({"model": "a", "speculative_config": {"prompt_lookup_max": 1, "prompt_lookup_min": 2}})


@pytest.mark.parametrize(
    ("given", "method", "model"),
    [
        ({"model": "[ngram]"}, "ngram", None),
        ({"model": "a/small", "draft_tensor_parallel_size": 1}, "draft_model", "a/small"),
        ({"model": "a/large"}, "mtp", None),
        ({"model": "a/large", "method": "draft_model"}, "draft_model", "a/large"),
        ({"method": "qwen3_next_mtp", "enforce_eager": True, "parallel_drafting": False}, "mtp", None),
    ],
)
def test_the_method_of_speculation_is_inferred_as_in_vllm(given, method, model):
    found = parse_settings({"model": "a/large", "speculative_config": given}).speculative_config
    assert found == Speculation(method=method, model=model)
    assert parse_settings({"model": "a/large", "speculative_config": found}).speculative_config == found


def test_a_draft_model_has_settings_of_its_own_and_is_found_beside_the_file(tmp_path):
    (tmp_path / "small").mkdir()
    target = {"model": "a", "revision": "v2", "quantization": "fp8", "hf_overrides": {"rope_theta": 5}}
    own = {"model": "small", "revision": "v1", "quantization": "INT8"}
    draft = parse_settings({**target, "speculative_config": own}, tmp_path).draft
    assert (draft.model, draft.revision, draft.quantization) == (str(tmp_path / "small"), "v1", "int8")
    assert not draft.config_changes and not draft.draft


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"min_tensor_parallel_size": 2}, "at most tensor_parallel_size, 1"),
        ({"spare_gpus": 1}, "needs min_tensor_parallel_size"),
        ({"spare_gpus": "1,b"}, "each entry of spare_gpus"),
        ({"spare_gpus": [1], "min_tensor_parallel_size": 1, "distributed_executor_backend": "ray"}, "on Ray"),
    ],
)
def test_settings_for_lost_devices_that_cannot_work_are_refused(given, words):
    with pytest.raises(InvalidArgument, match=words):
        parse_settings({"model": "a", **given})


def test_any_value_is_refused_by_its_key_or_reaches_a_rank_unchanged():
    cases = [(key, value) for key in DECLARED for value in ODD_VALUES]
    cases += [(key, value) for key in REFUSED for value in random.Random(key).sample(ODD_VALUES, 15)]
    for key, value in cases:
        try:
            settings = parse_settings({"model": "a/b", key: value})
        except BulkheadError as error:
            assert key in error.reason and error.reason.isprintable() and len(error.reason) < 400
        else:
            assert msgpack.decode(msgpack.encode(settings), type=Settings) == settings


@pytest.mark.parametrize("key", [key for key in DECLARED if key != "model"])
def test_a_declaration_gives_a_key_a_flag_and_help_and_its_default_is_in_range(key):
    defaults, parser = Settings(model="a/b"), Parser("serve")
    parser.add_settings()
    assert DECLARED[key].help in " ".join(parser.format_help().split())
    for name in (key, *DECLARED[key].aliases):
        flags = [f"--{name.replace('_', '-')}", str(getattr(defaults, key))]
        given = parser.parse(flags).settings
        assert list(given) == [key]
        assert parse_settings({"model": "a/b", **given}) == defaults


def test_the_reference_lists_every_key_and_its_default():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    rows = dict(re.findall(r"^\| `(\w+)` \| ([^|]+) \|", page.partition("## Keys of vLLM")[0], re.MULTILINE))
    assert set(rows) == set(DECLARED) == set(Settings.__struct_fields__)
    for key, shown in rows.items():
        default = getattr(Settings(model="a"), key)
        if key != "model" and default is not None:
            assert json.loads(shown.strip("`")) == default, key
    assert {*IGNORED, *REFUSED, *ALIASES} <= set(re.findall(r"`(\w+)`", page))


@pytest.mark.parametrize(
    ("given", "most"),
    [
        ({}, 32),
        ({"limit_mm_per_prompt": {"image": 2, "video": 0}}, 2),
        ({"limit_mm_per_prompt": '{"image": {"count": "3", "width": 512}}'}, 3),
        ({"limit_mm_per_prompt": "video=1, image=4"}, 4),
        ({"limit_mm_per_prompt": {"video": 0}}, 32),
        ({"limit_mm_per_prompt": {"image": 10**6}}, 1024),
        ({"limit_mm_per_prompt": "many"}, 32),
        ({"limit_mm_per_prompt": {"image": 2}, "language_model_only": "true"}, 0),
    ],
)
def test_the_limit_on_images_is_read_in_each_of_vllms_forms(given, most):
    assert parse_settings({"model": "a/b", **given}).max_images == most
