"""Which implementation serves a model, and why none does."""

import socket
import sys

import pytest

from bulkhead.errors import BulkheadError, InvalidArgument, Unsupported
from tests.models.editing import ABSENT, edit_config
from tests.models.fallback.architectures import small_config
from tests.models.ranks import Ranks, definition, model_loader


@pytest.fixture
def configured(tmp_path):
    def write(model_type, /, **changes):
        small_config(model_type).save_pretrained(tmp_path)
        return edit_config(tmp_path, **changes)

    return write


@pytest.mark.parametrize(
    ("model_type", "changes", "model_impl", "expected"),
    [
        ("llama", {}, "auto", "native"),
        ("llama", {}, "transformers", "transformers"),
        ("llama", {"hidden_act": "mish"}, "auto", "transformers"),
        ("olmo2", {}, "auto", "transformers"),
    ],
)
def test_auto_prefers_a_family(configured, model_type, changes, model_impl, expected):
    assert definition(configured(model_type, **changes), model_impl=model_impl).implementation == expected


def test_the_log_says_why_a_family_left_its_model_to_the_fallback(configured):
    notes = model_loader(configured("llama", hidden_act="mish"), load_format="dummy").notes
    assert "its family does not serve it" in notes[-1] and "hidden_act = 'mish'" in notes[-1]


def test_a_quantized_checkpoint_that_names_no_type_gets_bfloat16_as_in_a_family(configured):
    assert definition(configured("olmo2", dtype=None), dtype="auto").dtype == "float32"
    quantized = configured("olmo2", dtype=None, quantization_config={"quant_method": "fp8"})
    assert definition(quantized, dtype="auto").dtype == "bfloat16"


def test_native_never_falls_back(configured):
    with pytest.raises(Unsupported, match="'olmo2' is not supported"):
        definition(configured("olmo2"), model_impl="native")


def test_a_family_serves_what_the_fallback_cannot_and_says_so(configured):
    settings = {"model_impl": "transformers", "tensor_parallel_size": 2, "load_format": "dummy"}
    assert (
        "natively although model_impl is transformers"
        in model_loader(configured("llama"), **settings).notes[0]
    )


def test_rope_settings_reach_a_model_that_spells_them_its_own_way(configured):
    folder = configured("gpt_neox", rope_parameters=ABSENT, rotary_emb_base=10_000)
    plain = definition(folder)
    changed = definition(folder, rope_theta=500.0, rope_scaling={"rope_type": "linear", "factor": 2.0})
    assert changed.architecture.config.rope_parameters["rope_theta"] == 500
    assert changed.sizes.max_model_len == 2 * plain.sizes.max_model_len


@pytest.mark.parametrize(
    "setting", [{"rope_theta": 500.0}, {"rope_scaling": {"type": "linear", "factor": 2.0}}]
)
def test_a_rope_setting_that_the_code_would_ignore_is_refused(configured, setting):
    with pytest.raises(Unsupported, match="its code would ignore rope_"):
        definition(configured("gptj"), **setting)


def test_a_broken_configuration_does_not_fall_back(configured):
    with pytest.raises(InvalidArgument, match="num_key_value_heads must be a divisor"):
        definition(configured("llama", num_key_value_heads=3))


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("bloom", {}, "not through the library's attention interface"),
        ("jamba", {}, "not ordinary attention"),
        ("doge", {}, "relates tokens"),
        ("llama4_text", {"hidden_act": "mish"}, "computes positions or a mask itself"),
        ("bert", {"is_decoder": False, "architectures": ["BertLMHeadModel"]}, "bidirectional"),
        ("qwen2", {"is_causal": False}, "bidirectional"),
        ("gpt2", {"add_cross_attention": True}, "cross attention"),
        (
            "qwen2",
            {"dual_chunk_attention_config": {"chunk_size": 8}},
            "would ignore dual_chunk_attention_config",
        ),
        ("olmo2", {"architectures": ["Olmo2ForSequenceClassification"]}, "Olmo2ForSequenceClassification"),
        ("olmo2", {"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ("olmo2", {"num_hidden_layers": 10**9}, "num_hidden_layers must be"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0, "fator": 4}}, "would ignore fator"),
        ("olmo2", {"intermediate_size": 10**8}, "intermediate_size must be"),
        ("olmo2", {"vocab_size": 10**8}, "vocab_size must be"),
        ("olmo2", {"hidden_size": "wide"}, "does not accept its configuration"),
    ],
)
def test_what_would_run_wrongly_is_refused_with_the_reason(configured, model_type, changes, reason):
    with pytest.raises(BulkheadError, match=f"Nor can it run through transformers: .*{reason}"):
        definition(configured(model_type, **changes))


@pytest.mark.parametrize("key", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_several_ranks_are_refused(configured, key):
    with pytest.raises(Unsupported, match="one rank only"):
        definition(configured("olmo2"), **{key: 2})


def test_a_missing_library_is_named_with_its_extra(configured, monkeypatch):
    folder = configured("olmo2")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(Unsupported, match=r"pip install 'triton-bulkhead\[transformers\]'"):
        definition(folder)


def test_an_old_library_is_named_and_leaves_a_family_its_model(configured, monkeypatch):
    monkeypatch.delitem(sys.modules, "bulkhead.models.fallback.architecture", raising=False)
    llama = configured("llama")
    monkeypatch.setitem(sys.modules, "transformers.models.auto", None)
    notes = model_loader(llama, model_impl="transformers", load_format="dummy").notes
    assert "too old or broken" in notes[0]


def test_a_checkpoints_code_is_never_run_and_nothing_is_fetched(configured, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    code |= {
        "trust_remote_code": True,
        "attn_implementation": "someone/kernel",
        "_attn_implementation": "someone/kernel",
    }
    reached = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: reached.append(address))
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: reached.append(address))
    assert Ranks(configured("olmo2", **code), load_format="dummy").step([[1, 2]])[0].isfinite().all()
    with pytest.raises(Unsupported, match=r"own code \(auto_map\) is never run"):
        definition(configured("olmo2", model_type="own", **code))
    assert not reached and not (tmp_path / "ran").exists()
