import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from bulkhead.errors import InvalidArgument, NotFound
from bulkhead.models.parallel import Shard
from tests.checkpoints import FAMILIES, randomize, reference_model
from tests.models.editing import edit_config, edit_weights, without
from tests.models.ranks import (
    Ranks,
    allocations,
    assert_matches,
    cpu_kernels,
    load,
    model_loader,
    prompts,
    weight_bytes,
)

UP = "model.layers.1.mlp.up_proj.weight"


def logits(folder, ranks=1, **settings):
    return Ranks(folder, ranks, **settings).step(prompts(9))[0]


@pytest.fixture
def sharded(variant, tmp_path):
    reference_model(variant("llama")).save_pretrained(tmp_path, max_shard_size="100KB")
    return tmp_path


def shard_of(folder, name):
    return json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][name]


def as_pytorch(folder, change=lambda tensors: tensors, **options):
    torch.save(change(load_file(folder / "model.safetensors")), folder / "pytorch_model.bin", **options)
    (folder / "model.safetensors").unlink()
    return folder


def test_shards_load_as_one_file_does(variant, sharded):
    assert len(list(sharded.glob("*.safetensors"))) > 3
    assert torch.equal(logits(sharded, 2), logits(variant("llama"), 2))


def views(tensors):
    """The same values, as transposed views that start within their storage."""
    return {name: torch.cat([each.t(), each.t()])[len(each.t()) :].t() for name, each in tensors.items()}


def repack(folder, method):
    with zipfile.ZipFile(folder / "pytorch_model.bin") as old:
        members = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(folder / "pytorch_model.bin", "w", method) as new:
        for name, data in members.items():
            new.writestr(name, data)


@pytest.mark.parametrize("how", ["zip", "views", "legacy", "repacked", "deflated"])
def test_pytorch_files_load_as_safetensors_do(variant, copy_of, how):
    folder = as_pytorch(
        copy_of("llama"), views if how == "views" else dict, _use_new_zipfile_serialization=how != "legacy"
    )
    if how in ("repacked", "deflated"):
        repack(folder, zipfile.ZIP_DEFLATED if how == "deflated" else zipfile.ZIP_STORED)
    assert torch.equal(logits(folder, 2), logits(variant("llama"), 2))


def test_a_pytorch_file_that_was_zipped_again_is_read_in_pieces_from_any_folder(copy_of, tmp_path):
    folder = as_pytorch(copy_of("llama"))
    repack(folder, zipfile.ZIP_STORED)
    folder = folder.rename(tmp_path / os.fsdecode(b"caf\xe9"))
    loader = model_loader(folder)
    os.truncate(folder / "pytorch_model.bin", 50_000)
    # Only a read of a piece can tell within which tensor the file ends.
    with pytest.raises(InvalidArgument, match=r"pytorch_model\.bin is damaged.*ends within"):
        load(loader)


def test_a_pickle_that_would_run_code_is_refused_and_not_run(copy_of, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = as_pytorch(copy_of("llama"), lambda tensors: tensors | {"extra": MakesAFolder()})
    with pytest.raises(InvalidArgument, match=r"pytorch_model\.bin.*not safe to load"):
        model_loader(folder)
    assert not (tmp_path / "ran").exists()


def test_load_format_picks_the_files(copy_of):
    with pytest.raises(NotFound, match=r"has no model\.safetensors, nor an index.*dummy"):
        model_loader(as_pytorch(copy_of("llama")), load_format="safetensors")
    with pytest.raises(NotFound, match=r"has no pytorch_model\.bin"):
        model_loader(copy_of("gpt2"), load_format="pt")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda old: without(old, UP), f"{UP} is missing"),
        (lambda old: without(old, "lm_head.weight"), "lm_head.weight is missing"),
        (lambda old: without(old, "model.embed_tokens.weight"), "model.embed_tokens.weight is missing"),
        (lambda old: old | {"model.layers.2.x\x1b": old[UP]}, r"'model.layers.2.x\\x1b' is surplus"),
        (lambda old: old | {UP.replace("weight", "bias"): torch.zeros(104)}, "'.*up_proj.bias' is surplus"),
        (lambda old: old | {UP: old[UP].T}, rf"{UP} has shape \[72, 104\].*calls for \[104, 72\]"),
        (lambda old: old | {UP: old[UP].to(torch.int8)}, f"{UP} is int8"),
    ],
)
def test_a_missing_surplus_or_misshapen_weight_is_named_before_any_is_read(copy_of, change, message):
    folder = edit_weights(copy_of("llama"), change)
    with pytest.raises(InvalidArgument, match=f"model.safetensors: the weight {message}"):
        allocations(model_loader(folder, Shard(1, 2)))


def test_a_misshapen_weight_is_named_with_its_shard(sharded):
    with pytest.raises(InvalidArgument, match=f"{shard_of(sharded, 'lm_head.weight')}: the weight lm_head"):
        path = sharded / shard_of(sharded, "lm_head.weight")
        save_file({name: each[1:].clone() for name, each in load_file(path).items()}, path)
        allocations(model_loader(sharded))


def test_a_lost_shard_a_doubled_weight_and_a_shard_elsewhere_are_named(sharded):
    path = sharded / shard_of(sharded, UP)
    save_file({"lm_head.weight": torch.zeros(1)}, path)
    with pytest.raises(InvalidArgument, match=r"'lm_head\.weight' is also in model-0000"):
        model_loader(sharded)
    path.unlink()
    with pytest.raises(NotFound, match=f"{path.name} does not exist"):
        model_loader(sharded)
    (sharded / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../b.safetensors"}}')
    with pytest.raises(InvalidArgument, match=r"index\.json: weight_map.*in the same folder"):
        model_loader(sharded)


def _header(text):
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-5], "is not all there; fetch it again"),
        (lambda data: data[:100], "no safetensors header"),
        (lambda data: b"", "no safetensors header"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: _header(b"[1]"), "header is not valid"),
        (lambda data: _header(b"\xff\xff"), "header is not valid"),
        (lambda data: _header(b'{"a":{"dtype":"F32","shape":[-1],"data_offsets":[4,0]}}'), "not valid"),
        (lambda data: _header(b'{"a":{"dtype":"F4","shape":[],"data_offsets":[0,0]}}'), "unknown type 'F4'"),
    ],
)
def test_a_damaged_file_is_named(copy_of, damage, message):
    path = copy_of("llama") / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InvalidArgument, match=f"model.safetensors.*{message}"):
        model_loader(path.parent)


def test_a_truncated_pytorch_file_is_named(copy_of):
    folder = as_pytorch(copy_of("llama"))
    os.truncate(folder / "pytorch_model.bin", 50_000)
    with pytest.raises(InvalidArgument, match=r"pytorch_model\.bin is damaged"):
        model_loader(folder)


def test_a_file_that_shrinks_during_the_load_is_an_error_not_a_crash(copy_of):
    folder = copy_of("llama")
    loader = model_loader(folder)
    os.truncate(folder / "model.safetensors", 50_000)
    with pytest.raises(InvalidArgument, match=r"model\.safetensors is damaged.*ends within"):
        load(loader)


def test_a_tied_head_is_held_once_whichever_copies_are_stored(variant, copy_of):
    table, original = "model.embed_tokens.weight", variant("llama-tied-biased")
    weights = load(model_loader(original))
    assert weights.head.gemm.matrix is weights.embedding.matrix
    folder = copy_of("llama-tied-biased")
    for change in (lambda old: old | {"lm_head.weight": old[table]}, lambda old: without(old, table)):
        assert torch.equal(logits(edit_weights(folder, change)), logits(original))
        assert weight_bytes(model_loader(folder)) == weight_bytes(model_loader(original))


def test_a_head_that_differs_from_the_table_it_is_tied_to_is_refused(copy_of):
    with pytest.raises(InvalidArgument, match=r"lm_head\.weight differs.*set tie_word_embeddings to false"):
        load(model_loader(edit_config(copy_of("llama"), tie_word_embeddings=True)))


@pytest.mark.parametrize("name", ["gpt2", "opt", "gemma2"])
def test_a_tied_base_model_without_prefix_still_generates(variant, tmp_path, name):
    reference_model(variant(name)).base_model.save_pretrained(tmp_path)
    assert not any(
        key.startswith(("model.", "transformer.")) for key in load_file(tmp_path / "model.safetensors")
    )
    assert torch.equal(logits(tmp_path), logits(variant(name)))


def test_a_base_model_without_a_head_embeds_and_gives_no_usable_logits(variant, tmp_path):
    base = reference_model(variant("qwen3")).base_model
    base.save_pretrained(tmp_path)
    ranks = Ranks(tmp_path, 2)
    expected = base(input_ids=torch.tensor(prompts(20))).last_hidden_state[0]
    torch.testing.assert_close(ranks.step(prompts(20), hidden=True)[0], expected, atol=1e-4, rtol=1e-4)
    assert not ranks.loaders[0].generates
    assert logits(tmp_path).isnan().all()


def test_buffers_that_old_checkpoints_carry_are_no_surplus(variant, copy_of):
    for name, buffer in (
        ("gpt2", "h.0.attn.masked_bias"),
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
    ):
        folder = edit_weights(copy_of(name), lambda old, buffer=buffer: old | {buffer: torch.ones(6)})
        assert torch.equal(logits(folder), logits(variant(name)))


@pytest.mark.parametrize(("tied", "text_says"), [(True, True), (False, True), (False, False)])
def test_gemma3_with_a_vision_tower_serves_its_text(tmp_path, tied, text_says):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=FAMILIES["gemma3_text"] | {"vocab_size": 301, "tie_word_embeddings": text_says},
        tie_word_embeddings=tied,
        vision_config=vision | {"image_size": 32},
        mm_tokens_per_image=4,
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    randomize(model)
    model.save_pretrained(tmp_path)
    assert_matches(Ranks(tmp_path, 2), model, count=2)
    edit_weights(tmp_path, lambda _: model.state_dict())
    assert_matches(Ranks(tmp_path), model, count=2)


@pytest.mark.parametrize(
    ("stored", "setting", "held", "cached"),
    [
        (torch.bfloat16, "auto", "bfloat16", torch.float16),
        (torch.bfloat16, "bfloat16", "bfloat16", torch.bfloat16),
        (torch.bfloat16, "float32", "bfloat16", torch.float32),
        (torch.float16, "bfloat16", "float16", torch.bfloat16),
        (torch.float32, "auto", "float32", torch.float16),
        (torch.float32, "bfloat16", "bfloat16", torch.bfloat16),
        (torch.float64, "auto", "float32", torch.float16),
    ],
)
def test_the_cpu_takes_int16_by_default_and_else_at_most_the_checkpoints_precision(
    copy_of, stored, setting, held, cached
):
    folder = edit_weights(copy_of("llama"), lambda old: {name: each.to(stored) for name, each in old.items()})
    ranks = Ranks(folder, dtype=setting)
    if setting == "auto" and cpu_kernels().int16_is_faster:
        held = "int12" if stored == torch.bfloat16 else "int16"
    assert ranks.weights[0].blocks[0].attention.qkv.gemms[0].matrix.spec.encoding == held
    assert ranks.loaders[0].kv_dtype == cached
    if setting == "float32":
        assert_matches(ranks, reference_model(folder), count=2)


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_moe"])
def test_dummy_weights_need_only_a_config_and_are_the_same_on_any_ranks(copy_of, name):
    folder = copy_of(name)
    (folder / "model.safetensors").unlink()
    alone = logits(folder, load_format="dummy")
    assert 0.2 < alone.std() < 5
    torch.testing.assert_close(logits(folder, 4, load_format="dummy"), alone, atol=1e-4, rtol=1e-4)


def test_a_standby_lays_out_the_same_memory_and_writes_none_of_it(quantized):
    folder, handed = quantized("gptq-act-order")[0], []
    counted = allocations(model_loader(folder, Shard(1, 2)))

    def attach(shape, dtype):
        handed.append(torch.empty(shape, dtype=dtype))
        return handed[-1]

    loader = model_loader(folder, Shard(1, 2))
    loader.lay_out(attach)
    assert [(each.shape, each.dtype) for each in handed] == [(each.shape, each.dtype) for each in counted]
    assert not any(each._version for each in handed)


@pytest.mark.parametrize("name", ["llama", "gpt2", "phi3", "mixtral"])
def test_ranks_together_read_each_split_weight_once(variant, name, monkeypatch):
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(preadv(*arguments)) or counts[-1])
    for rank in range(3):
        load(model_loader(variant(name), Shard(rank, 3)))
    tensors = load_file(variant(name) / "model.safetensors")
    copied = sum(
        each.nbytes for key, each in tensors.items() if each.ndim == 1 or "wpe" in key or "gate." in key
    )
    whole = sum(each.nbytes for each in tensors.values())
    assert whole <= sum(counts) <= whole + 2 * copied


_MEASURE_PEAK = """
import re, sys
from pathlib import Path
from tests.models.ranks import cpu_kernels, model_loader, load, weight_bytes

def status(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

small, large, pickled = map(Path, sys.argv[1:])
for folder, quantization in ((large, None), (pickled, "int8")):
    load(model_loader(small, quantization=quantization))
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    loader = model_loader(folder, quantization=quantization)
    weights = load(loader)
    print(status("VmHWM") - before, weight_bytes(loader))
"""


def test_loading_peaks_within_a_fifth_over_the_weights_and_one_tensor(variant, tmp_path):
    """Resident memory, which counts the pages of mapped files too."""
    sizes = {72: 1152, 36: 576, 104: 4096, 301: 8192}
    tensors = {
        name: torch.full([sizes[size] for size in each.shape], 0.5, dtype=torch.bfloat16)
        for name, each in load_file(variant("llama") / "model.safetensors").items()
    }
    folders = [tmp_path / "large", tmp_path / "pickled"]
    for folder in folders:
        folder.mkdir()
        (folder / "config.json").write_bytes((variant("llama") / "config.json").read_bytes())
        edit_config(folder, hidden_size=1152, head_dim=192, intermediate_size=4096, vocab_size=8192)
    save_file(tensors, folders[0] / "model.safetensors")
    torch.save(tensors, folders[1] / "pytorch_model.bin")
    command = [sys.executable, "-c", _MEASURE_PEAK, variant("llama"), *folders]
    lines = subprocess.check_output(command, cwd=Path(__file__).parents[2], timeout=250).splitlines()
    assert len(lines) == 2
    for peak, final in (map(int, line.split()) for line in lines):
        assert 0.5 * final < peak < 1.2 * final + tensors["lm_head.weight"].nbytes
