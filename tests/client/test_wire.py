import json

from bulkhead import Chat
from bulkhead.client import Request


def test_json_is_sent_compactly_and_half_a_surrogate_pair_reaches_the_model_to_be_refused():
    content = "隔壁😀" * 1000 + "\\\ud800"
    message = Request(Chat([{"role": "user", "content": content}])).message("llm")
    sent = message.raw_input_contents[0][4:]
    assert json.loads(sent.decode())["messages"][0]["content"] == content
    assert len(sent) < 10_100
