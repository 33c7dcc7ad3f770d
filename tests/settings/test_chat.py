import json

import pytest

from bulkhead.errors import InvalidArgument
from bulkhead.settings import parse_settings
from bulkhead.settings.chat import load_template

TEMPLATE = "{{ messages[0].content }}"


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("empty.jinja", b"", "holds no Jinja template"),
        ("wide.jinja", TEMPLATE.encode("utf-16"), "save the file as UTF-8"),
        ("chat_template.json", json.dumps({"chat_template": TEMPLATE}).encode(), "a JSON file"),
    ],
    ids=["empty", "utf-16", "json"],
)
def test_a_file_that_is_no_template_fails_the_load(tmp_path, name, data, words):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InvalidArgument, match=words):
        load_template(parse_settings({"model": "a/b", "chat_template": name}, tmp_path).chat_template)
