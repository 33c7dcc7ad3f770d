import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.models.config import Config
from bulkhead.models.config_files import ConfigFiles
from bulkhead.models.loader.checkpoint import StoredCheckpoint
from bulkhead.models.loader.quantization.declared import read_stored
from bulkhead.models.loader.quantization.layouts import quantized_reader
from bulkhead.models.loader.quantization.module_names import ModuleNames
from bulkhead.models.loader.quantization.rounding import RoundingReader
from bulkhead.models.loader.quantization.schemes import INT4, Scheme
from bulkhead.models.loader.readers import PlainReader
from tests.checkpoints import reference_model, write_checkpoint
from tests.models.editing import ABSENT, edit_config, edit_weights, without
from tests.models.quantized import FORMATS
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

DATA = Path(__file__).with_name("data")
LIBRARY_SCHEMES = {
    "awq": Scheme("awq", "int4", 32, "awq"),
    "gptq": Scheme("gptq", "int4", 32, "gptq"),
    "gptq_reordered": Scheme("gptq", "int4", 32, "gptq", reordered=True),
    "compressed_reordered": Scheme(
        "compressed-tensors", "int4", 32, "packed", symmetric=False, reordered=True
    ),
    "fp8_blocks": Scheme("fp8", "fp8", 32, block_rows=16),
}


@pytest.mark.parametrize(("rows", "inputs"), [(range(32), range(96)), (range(5, 27), range(43, 90))])
@pytest.mark.parametrize("module", LIBRARY_SCHEMES)
def test_a_matrix_packed_by_its_own_library_expands_as_it_does_there(module, rows, inputs):
    reader = quantized_reader(
        StoredCheckpoint(DATA, "auto"), module, (32, 96), inputs, LIBRARY_SCHEMES[module]
    )
    order = torch.tensor(reader.columns.order or range(len(inputs)))
    found = torch.zeros(len(rows), len(inputs)).index_add(
        1, order, reader.read(rows).expand(reader.columns.group)
    )
    expected = load_file(DATA / "layouts.safetensors")[f"{module}.expanded"]
    assert torch.equal(found, expected[rows.start : rows.stop, inputs.start : inputs.stop])


@pytest.mark.parametrize("name", FORMATS)
def test_a_quantized_checkpoint_matches_its_expanded_twin_on_one_to_three_ranks(quantized, name):
    folder, twin = quantized(name)
    reference = reference_model(twin)
    for ranks in (1, 2, 3):
        assert_matches(Ranks(folder, ranks), reference, count=3)


@pytest.mark.parametrize("name", ["awq", "awq-mixture", "fp8-blocks", "compressed-w8a8", "compressed-nvfp4"])
def test_quantized_weights_stay_quantized_in_memory(quantized, name):
    folder, twin = quantized(name)
    assert weight_bytes(model_loader(folder)) < 0.65 * weight_bytes(model_loader(twin))


@pytest.mark.parametrize(
    ("name", "encoding"), [("mxfp4-gpt-oss", "mxfp4"), ("modelopt-nvfp4-mixture", "nvfp4")]
)
def test_experts_in_4_bit_floats_stay_packed(quantized, name, encoding):
    packed, plain = (load(model_loader(folder)).blocks[0].mlp.weights for folder in quantized(name))
    for ours, theirs in ((packed.up, plain.up), (packed.down, plain.down)):
        assert ours.spec.encoding == encoding
        assert ours.data.nbytes + ours.scales.nbytes < theirs.data.nbytes / 6


def test_modules_that_share_an_order_share_a_gemm(quantized):
    qkv = load(model_loader(quantized("gptq-act-order")[0])).blocks[0].attention.qkv
    assert [gemm.matrix.spec.outputs for gemm in qkv.gemms] == [48 + 24, 24]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("name", "setting"), [("llama", "int8"), ("gpt2", "int8"), ("llama", "fp8"), ("llama", "int4")]
)
def test_quantizing_at_load_moves_logits_a_little(variant, name, setting, ranks):
    (exact,) = Ranks(variant(name)).step(prompts(40))
    (rounded,) = Ranks(variant(name), ranks, quantization=setting).step(prompts(40))
    assert 1e-4 < (rounded - exact).norm() / exact.norm() < {"int8": 0.04, "fp8": 0.2, "int4": 0.5}[setting]


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_int8_at_load_is_exact_for_weights_that_lie_on_its_steps(tmp_path, family):
    def on_steps(name, weight):
        if weight.ndim == 1 or name.endswith("gate.weight"):
            return weight
        transposed = family == "gpt2" and ".h." in name
        rows = weight.T if transposed else weight
        step = rows.abs().amax(1, keepdim=True) / 127
        rows = (rows / step).round() * step
        return rows.T if transposed else rows

    folder = write_checkpoint(tmp_path, family)
    edit_weights(folder, lambda tensors: {name: on_steps(name, each) for name, each in tensors.items()})
    ranks = Ranks(folder, quantization="int8")
    assert ranks.weights[0].head.gemm.matrix.spec.encoding == "int8"
    assert_matches(ranks, reference_model(folder), count=3)


def test_int4_at_load_keeps_each_groups_peak_and_errs_less_than_with_a_fixed_zero(tmp_path):
    weight = (
        torch.randn(64, 320, generator=torch.Generator().manual_seed(0)) * torch.logspace(-3, 2, 64)[:, None]
    )
    weight[0], weight[1], weight[2, 0] = 0.0, weight[1].abs(), torch.nan
    weight[1, 160:] *= -1
    save_file({"weight": weight}, tmp_path / "model.safetensors")
    entry = StoredCheckpoint(tmp_path, "auto").take("weight", (64, 320))
    rows = RoundingReader(PlainReader(entry, range(320), "float32"), INT4).read(range(64))
    short = (rows.scales.half().view(torch.int16) & ~7).view(torch.float16)
    assert torch.equal(short[3:].float(), rows.scales[3:]) and rows.zeros.max() == 15
    found = rows.expand(32)
    assert (
        not found[0].any()
        and found[2, 0].isnan()
        and (found[1] - weight[1]).abs().max() < weight[1].abs().max() / 25
    )
    groups, found = weight[3:].reshape(-1, 32), found[3:].reshape(-1, 32)
    at = groups.abs().argmax(1, keepdim=True)
    peaks = groups.gather(1, at)
    torch.testing.assert_close(found.gather(1, at), peaks, rtol=0.045, atol=0)
    fixed = (groups / peaks * -8).round().clamp(max=7) * peaks / -8
    assert ((found - groups) / peaks).norm() < 0.95 * ((fixed - groups) / peaks).norm()


@pytest.mark.skipif(not cpu_kernels().int16_is_faster, reason="this processor has no AVX2")
@pytest.mark.parametrize("setting", ["int8", "int4", None], ids=str)
def test_activations_are_rounded_to_8_bits_unless_dtype_is_float32(variant, quantized, setting):
    folder = variant("llama") if setting else quantized("awq")[0]
    exact, rounded = (Ranks(folder, dtype=dtype, quantization=setting) for dtype in ("float32", "auto"))
    (expected,), (found,) = exact.step(prompts(40)), rounded.step(prompts(40))
    assert 2e-3 < (found - expected).norm() / expected.norm() < 0.08
    if setting == "int4":
        up, head = rounded.weights[0].blocks[0].mlp.up.gemms[0].matrix, rounded.weights[0].head.gemm.matrix
        assert (8 * (up.data.nbytes + up.scales.nbytes) / (2 * up.data.nbytes), up.zeros) == (4.5, None)
        assert head.spec.encoding == "int8"


def test_int8_at_load_takes_a_row_of_zeros(copy_of):
    folder = edit_weights(copy_of("llama"), lambda old: old | {"lm_head.weight": torch.zeros(301, 72)})
    assert not Ranks(folder, quantization="int8").step(prompts(4))[0].any()


def test_int8_at_load_leaves_quantized_modules_and_rounds_the_rest(quantized):
    up = load(model_loader(quantized("awq")[0], quantization="int8")).blocks[1].mlp.up
    assert [gemm.matrix.spec.encoding for gemm in up.gemms] == ["int4", "int8"]


def test_dummy_weights_take_the_encoding_of_a_quantized_config(quantized):
    ranks = Ranks(quantized("awq")[0], load_format="dummy")
    spec = ranks.weights[0].blocks[0].attention.qkv.gemms[0].matrix.spec
    assert (spec.encoding, spec.group) == ("int4", 32)
    assert ranks.step(prompts(5))[0].isfinite().all()


@pytest.mark.parametrize("name", [name for name in FORMATS if "act-order" not in name])
def test_dummy_weights_take_the_memory_of_the_real_ones(quantized, name):
    def layout(**settings):
        return [
            (each.shape, each.dtype) for each in allocations(model_loader(quantized(name)[0], **settings))
        ]

    assert layout(load_format="dummy") == layout()


@pytest.mark.parametrize("name", ["compressed-nvfp4", "compressed-mxfp4", "mxfp4-gpt-oss"])
def test_dummy_4_bit_floats_stay_near_plain_dummy_weights(quantized, name):
    rounded, exact = (Ranks(folder, 3, load_format="dummy").step(prompts(9))[0] for folder in quantized(name))
    assert 1e-3 < (rounded - exact).norm() / exact.norm() < 0.5


@pytest.mark.parametrize(
    ("entry", "covered", "spared"),
    [
        ("gate", "model.layers.1.mlp.gate", "model.layers.1.mlp.gate_proj"),
        ("model.layers.1.*", "model.layers.1.mlp.up_proj", "model.layers.11.mlp.up_proj"),
        ("model.layers.*.self_attn", "model.layers.7.self_attn.q_proj", "model.layers.7.self_attn2.q_proj"),
        (
            "language_model.model.layers.0.mlp*",
            "model.layers.0.mlp.up_proj",
            "model.layers.0.experts.0.up_proj",
        ),
        ("language_model.lm_head", "lm_head", "model.embed_tokens"),
        (r"re:.*mlp\.(up|down)_proj", "model.layers.0.mlp.up_proj", "model.layers.0.mlp.experts.3.up_proj"),
    ],
)
def test_an_ignore_list_covers_modules_by_whole_parts_and_under_any_prefix(entry, covered, spared):
    scheme = Scheme("fp8", "fp8", ignored=ModuleNames((entry,)), prefixes=("model.", "language_model.model."))
    assert (scheme.declared_for(covered, False), scheme.declared_for(spared, False)) == (None, scheme)


def test_a_group_that_names_a_module_beats_one_for_all_linear_layers(config_of):
    config = _compressed({"num_bits": 4}, {"num_bits": 8})
    config["config_groups"]["group_1"]["targets"] = ["re:.*o_proj"]
    scheme = config_of("llama", quantization_config=config).stored_scheme
    assert [scheme.candidates(f"model.layers.0.{x}_proj")[0].encoding for x in "qo"] == ["int4", "int8"]


def test_the_settings_may_stand_in_the_section_of_the_language_model(tmp_path):
    inner = {"text_config": {"quantization_config": _compressed({"num_bits": 4, "group_size": 32})}}
    outer = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
    found = [
        read_stored(Config(each, "config.json"), ConfigFiles(tmp_path)) for each in (inner, inner | outer)
    ]
    assert [scheme.encoding for scheme, _ in found] == ["int4", "nvfp4"]


def test_an_old_gptq_folder_has_its_settings_and_weights_in_files_of_other_names(quantized, tmp_path):
    original, twin = quantized("gptq-act-order")
    folder = edit_config(shutil.copytree(original, tmp_path / "old"), quantization_config=ABSENT)
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32, "desc_act": True}))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    assert_matches(Ranks(folder), reference_model(twin), count=2)


def test_quantized_activations_are_not_dropped_in_silence(quantized):
    assert "are not used" in model_loader(quantized("compressed-w8a8")[0]).description.notes[0]
    assert model_loader(quantized("compressed-w8")[0]).description.notes == ()


_DOWN = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda old: without(old, f"{_DOWN}.g_idx"), "down_proj.g_idx is missing"),
        (lambda old: without(old, f"{_DOWN}.qzeros"), "down_proj.qzeros is missing"),
        (lambda old: old | {f"{_DOWN}.g_idx": old[f"{_DOWN}.g_idx"] + 1}, "a group outside 0 to 4"),
        (lambda old: old | {f"{_DOWN}.scales": old[f"{_DOWN}.scales"][1:]}, r"scales has shape \[4, 96\]"),
        (lambda old: old | {f"{_DOWN}.bias": old[f"{_DOWN}.bias"] + 1}, "bias is surplus.*not zero"),
    ],
)
def test_a_broken_quantized_tensor_is_named(quantized, tmp_path, change, message):
    folder = edit_weights(shutil.copytree(quantized("gptq-act-order")[0], tmp_path / "broken"), change)
    with pytest.raises(InvalidArgument, match=f"model.safetensors.*{message}"):
        load(model_loader(folder))


def _compressed(*weights, **more):
    groups = {f"group_{index}": {"weights": each} for index, each in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups} | more


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'.*what works: awq, gptq, fp8, compressed-tensors"),
        ({"quant_method": "awq", "version": "gemv"}, "version = 'gemv'.*what works: gemm"),
        ({"quant_method": "awq", "zero_point": False}, "zero_point = false"),
        ({"quant_method": "gptq", "bits": 3}, "bits = 3.*only 4 works"),
        ({"quant_method": "gptq", "group_size": 12}, "group_size = 12.*multiple of 8"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format = 'marlin'"),
        ({"quant_method": "gptq", "dynamic": {"+:.*": {"bits": 8}}}, "dynamic"),
        ({"quant_method": "gptq", "desc_act": True}, "activation order.*mixture of experts"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt = 'e5m2'"),
        (_compressed({"num_bits": 2}), "group_0.weights.num_bits = 2"),
        (_compressed(), "no group has a scheme"),
        (_compressed({"num_bits": 8, "symmetric": False}), "symmetric = false"),
        (_compressed({"num_bits": 8}, format="mxfp8-quantized"), "what works: pack-quantized"),
        (_compressed({"num_bits": 4, "group_size": 32}, format="nvfp4-pack-quantized"), "only 16 works"),
        (
            _compressed({"num_bits": 4}, sparsity_config={"format": "sparse-24-bitmask"}),
            "sparsity_config.format",
        ),
        (_compressed({"num_bits": 4}, transform_config={"config_groups": {"R1": {}}}), "transform_config"),
    ],
)
def test_an_unsupported_quantization_is_refused_from_the_config_alone(config_of, config, message):
    with pytest.raises(Unsupported, match=f"config.json: quantization_config.*{message}"):
        config_of("mixtral", quantization_config=config)


def test_the_setting_must_be_known_and_agree_with_the_checkpoint(quantized, variant):
    awq = quantized("awq")[0]
    assert model_loader(awq, quantization="awq_marlin").description == model_loader(awq).description
    for name, setting in (("modelopt-nvfp4-mixture", "modelopt_fp4"), ("mxfp4-gpt-oss", "mxfp4")):
        assert model_loader(quantized(name)[0], quantization=setting).description.load_scheme is None
    with pytest.raises(InvalidArgument, match="'gptq', but the checkpoint is awq"):
        model_loader(awq, quantization="gptq")
    with pytest.raises(InvalidArgument, match="'awq', but the checkpoint is not quantized"):
        model_loader(variant("llama"), quantization="awq")
    with pytest.raises(Unsupported, match=r"'gguf'.*what works: int16, int8, int4, fp8 at load"):
        model_loader(variant("llama"), quantization="gguf")
