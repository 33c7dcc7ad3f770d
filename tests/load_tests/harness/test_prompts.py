from load_tests.harness.prompts import requests_for
from load_tests.harness.rows import ROWS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_chats_have_the_stated_length_and_rules_and_share_neither_prefix_nor_question():
    load = ROWS["sampled-8"].load
    requests = [request for number in (0, 1) for request in requests_for(load, MODEL, str(number), number)]
    assert {(each.answer_tokens, each.temperature, each.top_p) for each in requests} == {(128, 0.7, 0.9)}
    assert all(128 <= len(each.prompt) <= 130 for each in requests)
    for part in (slice(16), slice(-12, None)):
        assert len({tuple(each.prompt[part]) for each in requests}) == 16
