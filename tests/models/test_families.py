import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import transformers

from bulkhead.errors import BulkheadError, InvalidArgument, NotFound, Unsupported
from bulkhead.models import families
from tests.checkpoints import FAMILIES, reference_model, write_checkpoint
from tests.models.editing import ABSENT, edit_config
from tests.models.ranks import Ranks, assert_matches, describe
from tests.models.variants import VARIANTS


def saved_config(variant, name):
    return json.loads((variant(name) / "config.json").read_text())


def old_spelling(config):
    """The changes that make a file as transformers 4 wrote it."""
    changes = {
        "dtype": ABSENT,
        "torch_dtype": config["dtype"],
        "layer_types": ABSENT,
        "rope_parameters": ABSENT,
    }
    rope = dict(config.get("rope_parameters", {}))
    if "full_attention" in rope:
        changes |= {
            "rope_local_base_freq": rope["sliding_attention"]["rope_theta"],
            "sliding_window_pattern": 2,
        }
        rope = dict(rope["full_attention"])
    if config["model_type"] == "ministral":
        del changes["layer_types"]  # It has no older spelling.
    changes |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.pop("rope_type", "default")
    if kind == "longrope":
        kind = "su"
        del rope["original_max_position_embeddings"]
    return changes | {"rope_scaling": None if kind == "default" else rope | {"type": kind}}


@pytest.mark.parametrize("name", VARIANTS)
def test_old_and_new_spellings_describe_the_same_model_and_leave_no_key_unread(config_of, variant, name):
    new = config_of(name)
    assert config_of(name, **old_spelling(saved_config(variant, name))) == new
    assert [note for note in new.notes if "LongRoPE" not in note] == []


@pytest.mark.parametrize("name", FAMILIES)
def test_a_key_that_is_left_out_is_required_or_takes_the_default_of_transformers(config_of, variant, name):
    saved = saved_config(variant, name)
    defaults = transformers.AutoConfig.for_model(name).to_dict()
    # These defaults follow from other keys.
    derived = {"layer_types", "word_embed_proj_dim", "dtype", "architectures"}
    derived |= set() if name.startswith(("gemma", "qwen3")) and name != "qwen3_moe" else {"head_dim"}
    for key in sorted((saved.keys() & defaults.keys()) - derived - {"num_key_value_heads"}):
        try:
            found = config_of(name, **{key: ABSENT})
        except InvalidArgument as error:
            assert re.search(f"{key} is missing|layer_types has 2 entries|must be a divisor", str(error))
        else:
            assert found == config_of(name, **{key: defaults[key]}), key


@pytest.mark.parametrize(
    "name", ["llama-llama3", "gpt2", "opt", "gemma3-linear", "phi3-longrope", "qwen3_moe"]
)
def test_any_value_for_any_key_is_taken_or_refused_with_the_file_named(config_of, variant, name):
    saved = saved_config(variant, name)
    for value in (None, "x", -1, 0, 1.5, 10**30, float("nan"), True, [], [1], {"a": 1}):
        changes = [{key: value} for key in (*saved, "quantization_config", "rope_scaling")]
        rope = saved.get("rope_parameters", {})
        changes += [{"rope_parameters": rope | {key: value}} for key in rope]
        for change in changes:
            try:
                config_of(name, **change)
            except BulkheadError as error:
                assert "config.json: " in str(error), change


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": ABSENT}, "hidden_size is missing"),
        ({"num_hidden_layers": "two"}, "num_hidden_layers must be a whole number.*not 'two'"),
        ({"num_key_value_heads": 4}, "num_key_value_heads must be a divisor"),
        ({"head_dim": 11}, "head_dim must be.*even"),
        ({"rope_scaling": {"rope_type": "linear"}}, "rope_scaling.factor is missing"),
        (
            {"rope_scaling": {"type": "longrope", "short_factor": [1]}},
            "rope_scaling.short_factor has 1.*needs 6",
        ),
    ],
)
def test_a_broken_config_names_its_file_and_key(config_of, changes, message):
    with pytest.raises(InvalidArgument, match=f"config.json: {message}"):
        config_of("llama", **changes)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "t5"}, "model_type = 't5'.*what works: .*gemma2, .*qwen3_moe"),
        ("llama", {"architectures": ["LlamaForTokenClassification"]}, "architectures.*what works.*gpt2"),
        ("llama", {"hidden_act": "mish"}, "hidden_act = 'mish'.*what works: silu"),
        ("llama", {"rope_scaling": {"type": "mrope"}}, "rope_scaling.type = 'mrope'.*what works.*yarn"),
        ("llama", {"rope_scaling": {"mrope_section": [2, 2, 2]}}, "rope_scaling.*mrope_section"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved = true"),
        ("qwen2", {"is_causal": False}, "is_causal = false"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention = true"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention = true"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("opt", {"layer_norm_elementwise_affine": False}, "layer_norm_elementwise_affine = false"),
    ],
)
def test_what_would_change_results_and_is_not_built_is_refused(config_of, name, changes, message):
    with pytest.raises(Unsupported, match=f"config.json: {message}"):
        config_of(name, **changes)


def test_a_key_that_the_family_does_not_define_is_noted(config_of):
    (note,) = config_of("llama", sliding_window=8, **{"odd\nkey": 1}).notes
    assert note.endswith(r"no effect: 'sliding_window', 'odd\nkey'")


def test_gemma3_says_when_its_two_levels_disagree_on_a_tied_head(config_of, variant):
    text = saved_config(variant, "gemma3_text") | {"tie_word_embeddings": False}
    model = config_of("gemma3_text", model_type="gemma3", text_config=text, tie_word_embeddings=True)
    assert not model.head.tied and "a stored head is needed" in model.notes[0]
    model = config_of("gemma3_text", model_type="gemma3", text_config=text, tie_word_embeddings=ABSENT)
    assert not model.head.tied and not model.notes


@pytest.mark.parametrize("kind", ["mistral", "ministral"])
@pytest.mark.parametrize("architecture", ["MistralForCausalLM", "MinistralForCausalLM"])
def test_ministral_goes_by_either_name(config_of, kind, architecture):
    model = config_of("ministral", model_type=kind, architectures=[architecture])
    assert [layer.attention.window for layer in model.layers] == [11, 0]


def test_a_folder_without_a_config_is_named(tmp_path):
    with pytest.raises(NotFound, match=r"config\.json does not exist"):
        describe(tmp_path)


def test_scaling_added_to_a_new_file_keeps_its_base_frequency(config_of):
    linear = {"rope_type": "linear", "factor": 3.0}
    edited = config_of("llama-linear", rope_parameters={"rope_theta": 300.0}, rope_scaling=linear)
    assert edited == config_of("llama-linear")


@pytest.mark.parametrize(
    ("name", "changes", "settings", "length"),
    [
        ("llama-linear", {}, {}, 96),
        ("llama-llama3", {}, {}, 512),
        ("qwen2-yarn-window", {"max_position_embeddings": 32}, {}, 128),
        ("gemma3-linear", {}, {}, 512),
        ("opt", {}, {}, 512),
        ("mistral", {}, {"disable_sliding_window": True}, 11),
        ("mistral", {"sliding_window": None}, {"disable_sliding_window": True}, 512),
    ],
)
def test_the_longest_sequence_follows_scaling_and_window(config_of, name, changes, settings, length):
    assert config_of(name, settings, **changes).sizes().max_model_len == length


def test_yarns_attn_factor_multiplies_the_usual_gain(config_of):
    def gain(**more):
        scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, **more}
        model = config_of("llama", rope_parameters=ABSENT, rope_scaling=scaling)
        return model.layers[0].rope.table(1)[0, 0].item()

    assert (gain(), gain(attn_factor=0.5)) == pytest.approx((1.1386, 0.5693), abs=1e-4)


def test_gemma_keeps_out_of_float16_unless_told(config_of):
    assert config_of("gemma2", dtype="float16").dtype == "bfloat16"
    assert "overflow float16" in config_of("gemma2", {"dtype": "float16"}).notes[0]


def test_longrope_says_when_it_differs_from_transformers(config_of):
    assert "set max_model_len to 32 or less" in config_of("phi3-longrope").notes[0]
    assert config_of("phi3-longrope", {"max_model_len": 32}).notes == ()


def test_dtype_is_the_setting_or_else_the_checkpoints(config_of):
    assert config_of("llama", dtype="bfloat16").dtype == "bfloat16"
    assert config_of("llama", {"dtype": "float16"}, dtype="bfloat16").dtype == "float16"
    assert config_of("llama", dtype=ABSENT) == replace(config_of("llama"), dtype="float32")


@pytest.mark.parametrize("name", ["llama", "gpt2", "phi3", "opt", "qwen3_moe-partly-dense"])
def test_adapter_targets_are_the_linear_modules_of_transformers_layers(config_of, variant, name):
    expected = {
        path: tuple(module.weight.shape[:: -1 if name == "gpt2" else 1])
        for path, module in reference_model(variant(name)).named_modules()
        if type(module).__name__ in ("Linear", "Conv1D") and re.search(r"\.\d+\.", path)
    }
    assert config_of(name).sizes().adapter_targets == expected


def test_the_manuals_example_adds_a_family_in_under_sixty_lines(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/adding-models.md").read_text()
    section = manual.partition("## Adding a family")[2].partition("\n## ")[0]
    (example,) = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    assert len(example.splitlines()) < 60
    defined = {}
    exec(example, defined)
    monkeypatch.setitem(families.FAMILIES, "smollm3", families.Family("SmolLM3", defined["smollm3"]))
    options = {
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 11,
        "mlp_bias": True,
    }
    folder = write_checkpoint(tmp_path, "smollm3", **options)
    reference = reference_model(folder)
    assert_matches(Ranks(folder, 2), reference)
    assert_matches(Ranks(edit_config(folder, no_rope_layers=ABSENT, layer_types=ABSENT)), reference)
