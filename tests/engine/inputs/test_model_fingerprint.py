import json
import os
import shutil
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import save_file

from bulkhead.engine.inputs.model_fingerprint import config_digest, tokenizer_digest, weights_digest
from bulkhead.engine.inputs.preprocessor import InputPreprocessor
from bulkhead.engine.inputs.tokenizer import Tokenizer
from bulkhead.settings import parse_settings
from tests.checkpoints import write_tokenizer

TENSORS = {f"w{size}": np.random.default_rng(size).random(size, np.float32) for size in (1, 700, 1 << 20)}


def digest_of_shards(folder, *shards):
    folder.mkdir()
    for at, shard in enumerate(shards):
        save_file(shard, folder / f"{at}.safetensors", {"saved in": folder.name})
    files = {name: f"{at}.safetensors" for at, shard in enumerate(shards) for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return weights_digest(folder, "auto")


def test_weights_count_by_tensor_whatever_files_hold_them_and_few_bytes_are_read(tmp_path, monkeypatch):
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, at: sizes.append(size) or pread(file, size, at))
    digest = digest_of_shards(tmp_path / "whole", TENSORS)
    assert sum(sizes) == 4 + 2800 + 4096
    assert digest_of_shards(tmp_path / "split", *({name: each} for name, each in TENSORS.items())) == digest
    others = [TENSORS | {name: np.nextafter(each, 9)} for name, each in TENSORS.items()]
    others.append(TENSORS | {"w700": TENSORS["w700"].reshape(7, 100)})
    digests = {digest_of_shards(tmp_path / str(at), other) for at, other in enumerate(others)}
    assert len(digests | {digest, weights_digest(tmp_path / "whole", "dummy")}) == 6


def test_a_pytorch_file_is_sampled_and_files_that_cannot_be_read_equal_no_others(tmp_path):
    assert weights_digest(tmp_path, "dummy") == weights_digest(tmp_path / "elsewhere", "dummy")
    assert weights_digest(tmp_path, "auto") != weights_digest(tmp_path, "auto")
    digests = []
    for scale in (1, 1, 2):
        (tmp_path / "pytorch_model.bin").write_bytes((scale * TENSORS[f"w{1 << 20}"]).tobytes())
        digests.append(weights_digest(tmp_path, "auto"))
    assert digests[0] == digests[1] != digests[2]
    for header in (b"", b"[1]", b'{"a": 1}', b'{"a": {"dtype": 1, "shape": 1, "data_offsets": [9, -9]}}'):
        (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
        assert weights_digest(tmp_path, "auto") != weights_digest(tmp_path, "auto")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


def digests(folder, config=(), length=64, **given):
    settings, tokenizer = parse_settings({"model": str(folder), **given}), Tokenizer.load(folder)
    config_json = json.dumps({"rope_theta": 1e4, "_name_or_path": str(folder), **dict(config)})
    with closing(InputPreprocessor(settings, folder, tokenizer, 301, length)) as preprocessor:
        return {
            "config": config_digest(config_json, settings, folder, preprocessor, length),
            "tokenizer": tokenizer_digest(tokenizer, preprocessor),
        }


@pytest.mark.parametrize(
    ("changes", "differing"),
    [
        ({"tensor_parallel_size": 3, "device": "cuda", "dtype": "float16", "length": 99, "seed": 1}, []),
        ({"config": {"transformers_version": "9"}, "hf_overrides": {"rope_theta": 1e4}}, []),
        ({"config": {"rope_theta": 5e5}}, ["config"]),
        ({"hf_overrides": {"rope_theta": 5e5}}, ["config"]),
        ({"quantization": "int8"}, ["config"]),
        ({"reasoning_parser": "qwen3"}, ["config"]),
        ({"chat_template": "{{ 1 }}"}, ["tokenizer"]),
    ],
)
def test_only_what_changes_the_model_counts(folder, tmp_path, changes, differing):
    usual, other = digests(folder), digests(shutil.copytree(folder, tmp_path / "copy"), **changes)
    assert [part for part in usual if usual[part] != other[part]] == differing


def test_the_vocabulary_the_end_tokens_and_a_length_that_decides_the_rope_count(folder, tmp_path):
    usual, copy = digests(folder), shutil.copytree(folder, tmp_path / "copy")
    (copy / "generation_config.json").write_text('{"eos_token_id": 3}')
    tokenizer = json.loads((copy / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (copy / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert not set(digests(copy).values()) & set(usual.values())
    long_rope = {"rope_scaling": {"short_factor": [1]}}
    assert digests(folder, long_rope, 64) != digests(folder, long_rope, 65)
