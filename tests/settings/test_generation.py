import json

import pytest

from bulkhead.errors import InvalidArgument
from bulkhead.settings import parse_settings
from bulkhead.settings.generation import SamplingDefaults, load_defaults

STORED = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 7, "max_new_tokens": 50}


@pytest.fixture
def defaults(tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps(STORED))

    def load(**keys):
        settings = parse_settings({"model": "a/b", **keys}, tmp_path)
        return load_defaults(settings.generation_config, settings.override_generation_config, tmp_path)

    return load


@pytest.mark.parametrize("value", [None, "vllm", False, "no/such/folder"])
def test_nothing_comes_from_the_checkpoint_without_auto(defaults, value):
    assert defaults(generation_config=value) == SamplingDefaults()


def test_auto_takes_the_checkpoints_usable_values(defaults, caplog):
    expected = {"temperature": 0.6, "top_k": 20, "max_tokens": 50}
    assert defaults(generation_config="auto") == SamplingDefaults(expected, None)
    assert "top_p" in caplog.text
    for place in (".", "generation_config.json"):
        assert defaults(generation_config=place) == SamplingDefaults(expected, 50)


def test_override_changes_and_removes_values_and_its_length_is_a_limit(defaults):
    override = '{"temperature": "0", "top_k": null, "max_new_tokens": 9}'
    for source in ("auto", None):
        found = defaults(generation_config=source, override_generation_config=override)
        assert found == SamplingDefaults({"temperature": 0, "max_tokens": 9}, 9)


@pytest.mark.parametrize(
    ("override", "words"),
    [({"temprature": 1}, "'temperature'"), ({"max_new_tokens": 0}, "max_new_tokens must")],
)
def test_wrong_override_names_its_key(defaults, override, words):
    with pytest.raises(InvalidArgument, match=words):
        defaults(override_generation_config=override)
