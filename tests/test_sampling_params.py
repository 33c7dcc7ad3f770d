import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
from msgspec import msgpack, structs

from bulkhead import SamplingParams, limits
from bulkhead.errors import BulkheadError, InvalidArgument, Unsupported
from tests.odd_values import ODD_VALUES

KEYS = SamplingParams.__struct_fields__


def test_numbers_booleans_lists_and_objects_may_come_as_strings():
    sent = {
        "max_tokens": "100",
        "temperature": "0.5",
        "ignore_eos": "false",
        "detokenize": "True",
        "seed": "-7",
    }
    sent |= {"stop": "none", "stop_token_ids": "[1, 2]", "logit_bias": '{"5": -200}', "top_k": "-1"}
    sent |= {"structured_outputs": '{"choice": ["a"]}'}
    meant = {"max_tokens": 100, "temperature": 0.5, "seed": -7, "stop": ["none"], "stop_token_ids": [1, 2]}
    meant |= {"logit_bias": {5: -100}, "structured_outputs": {"choice": ["a"]}}
    params = SamplingParams.from_json(json.dumps(sent))
    assert params == SamplingParams(**meant)
    assert (params.ignore_eos, params.stop, params.top_k) == (False, ("none",), 0)


def test_null_is_the_default_but_for_max_tokens_where_it_is_no_limit():
    nulls = SamplingParams.from_mapping(dict.fromkeys(KEYS))
    assert structs.asdict(nulls) == structs.asdict(SamplingParams()) | {"max_tokens": None}
    assert SamplingParams.from_json(b" ") == SamplingParams.from_json("null") == SamplingParams()


def test_numpy_values_become_plain_ones():
    params = SamplingParams(
        seed=np.int64(3), top_p=np.float32(0.5), stop_token_ids=np.arange(2), ignore_eos=np.True_
    )
    assert msgpack.encode(params) == msgpack.encode(
        SamplingParams(seed=3, top_p=0.5, stop_token_ids=[0, 1], ignore_eos=True)
    )


def test_vllms_special_values_keep_their_meaning():
    assert SamplingParams(seed=-1).seed is None
    assert [SamplingParams(temperature=value).temperature for value in (0, 1e-4)] == [0, 0.01]
    assert SamplingParams.from_mapping({"guided_decoding": {"regex": "a"}}).structured_outputs.regex == "a"
    assert SamplingParams.from_mapping({"n": 2, "best_of": "2", "use_beam_search": "false"}).n == 2
    with pytest.raises(Unsupported, match="best_of"):
        SamplingParams.from_mapping({"best_of": 2})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("top_k", 0.01),
        ("seed", 2**64),
        ("logprobs", 1_000_000),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("top_p", 0),
        ("max_tokens", 0),
        ("max_tokens", True),
        ("min_tokens", 17),
        ("n", limits.MAX_N + 1),
        ("stop", ""),
        ("stop", ["a"] * (limits.MAX_STOP_STRINGS + 1)),
        ("bad_words", ["a" * (limits.MAX_BAD_WORD_CHARS + 1)]),
        ("allowed_token_ids", []),
        ("logit_bias", {"a": 1}),
        ("truncate_prompt_tokens", 0),
        ("structured_outputs", {}),
        ("structured_outputs", {"regex": "a", "json_object": True}),
        ("structured_outputs", {"json": "{"}),
        ("structured_outputs", {"regex": "é" * limits.MAX_GRAMMAR_BYTES}),
    ],
)
def test_a_bad_value_is_refused_naming_its_key(key, value):
    with pytest.raises(InvalidArgument, match=key):
        SamplingParams.from_json(json.dumps({key: value}))


def test_an_unknown_key_names_the_nearest():
    with pytest.raises(InvalidArgument, match="'max_new_tokens'; the nearest known one is 'max_tokens'"):
        SamplingParams.from_json('{"max_new_tokens": 5}')


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b'{"stop": "\xff"}', "UTF-8"),
        ('{"n": 1,}', "not valid JSON"),
        ("[1]", "JSON object"),
        ("[" * 65 + "]" * 65, "nested"),
        ("[" * 50_000, "nested"),
        ("[" + "[]," * limits.MAX_JSON_CONTAINERS + "1]", "lists and objects"),
        ("{" + '"a":1,' * limits.MAX_JSON_KEYS + '"a":1}', "keys"),
        ("1" * 5000, "digits"),
        ("1" + " " * limits.MAX_JSON_BYTES, "limit"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_json_that_is_broken_or_past_a_limit_is_refused(text, cause):
    with pytest.raises(InvalidArgument, match=f"sampling_parameters .*{cause}"):
        SamplingParams.from_json(text)


def test_brackets_and_colons_in_strings_do_not_count():
    text = '\\"[:' * (limits.MAX_JSON_KEYS + 1)
    assert limits.parse_json(json.dumps([text]), "it") == [text]


def test_any_mixture_of_values_is_refused_by_a_key_or_is_well_typed_and_stable():
    rng = random.Random(0)
    cases = [{key: value} for key in (*KEYS, "best_of", "extra_args") for value in ODD_VALUES]
    cases += [{key: rng.choice(ODD_VALUES[:10]) for key in rng.sample(KEYS, 3)} for _ in range(2000)]
    accepted = 0
    for raw in cases:
        try:
            params = SamplingParams.from_mapping(raw)
        except BulkheadError as error:
            assert any(key in error.reason for key in raw)
            assert error.reason.isprintable() and len(error.reason) < 400
        else:
            accepted += 1
            assert msgpack.decode(msgpack.encode(params), type=SamplingParams) == params
            assert SamplingParams(**structs.asdict(params)) == params
    assert accepted > 300


def test_the_reference_lists_every_parameter_and_limit():
    docs = Path(__file__).parents[1] / "docs"
    page = (docs / "sampling.md").read_text()
    assert set(KEYS) <= set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE))
    table = page.partition("## Limits")[2]
    images = (docs / "images.md").read_text().partition("## Formats and limits")[2]
    for name, limit in vars(limits).items():
        if name.startswith(("MAX_", "SANDBOX_")):
            forms = (
                f"{limit:,}",
                f"{limit / 2**10:g} KiB",
                f"{limit / 2**20:g} MiB",
                f"{limit / 2**30:g} GiB",
            )
            stated = images if re.search("IMAGE|TILE", name) else table
            assert any(re.search(rf" {re.escape(form)}[ ,]", stated) for form in forms), name
