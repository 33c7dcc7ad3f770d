"""The wire contract, as tritonclient and curl see it."""

import json
import math

import pytest
from transformers import AutoTokenizer

from bulkhead import Chat
from bulkhead.client import Request
from tests.checkpoints import reference_greedy
from tests.server.stock_client import infer, text_of
from tests.servers import wait_until

PROMPT = "Où est la gare?"
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
RETURNS = ("finish_reason", "cumulative_logprob", "logprobs", "num_input_tokens", "num_output_tokens")
ALL = {f"return_{name}": True for name in RETURNS}


@pytest.fixture(scope="module")
def tokenizer(deployment):
    return AutoTokenizer.from_pretrained(deployment.checkpoint)


@pytest.fixture(scope="module")
def greedy(shared_triton):
    return shared_triton.generate(PROMPT, **GREEDY)


@pytest.mark.parametrize("model", ["llm", "small"])
def test_configuration_completes_itself(triton, model):
    config = json.loads(triton.http("GET", f"/v2/models/{model}/config")[1])
    assert config["model_transaction_policy"]["decoupled"] and config["max_batch_size"] == 0
    ours = ["token_ids", "prompt_logprobs", "first_prompt_token", "input_token_ids", "num_cached_tokens"]
    ours += ["stop_reason", "starts_in_reasoning"]
    assert {entry["name"] for entry in config["input"]} == {
        *("text_input", "stream", "sampling_parameters", "exclude_input_in_output", "embedding_request"),
        *("image", "resumable", "resume", "hand_over", *ALL),
        *("describe", "tokenize", "prompt_token_ids", "messages", "score_request", "classification_request"),
        *(f"return_{name}" for name in ours),
    }
    assert all(entry["optional"] for entry in config["input"])
    outputs = {entry["name"] for entry in config["output"]}
    assert outputs == {"text_output", "resume_token", *ours, *RETURNS}


def test_repository_written_for_vllm_serves_the_same_text(triton, greedy):
    assert triton.generate(PROMPT, model="small", **GREEDY).text == greedy.text != ""
    assert "disable_log_requests has no effect" in triton.log


def test_whole_response_is_one_and_starts_with_the_prompt(triton, greedy):
    (response,) = infer(triton, text_input=PROMPT, sampling_parameters=GREEDY)
    assert list(response) == ["text_output"]
    assert text_of([response]) == PROMPT + greedy.text
    excluded = infer(triton, text_input=PROMPT, sampling_parameters=GREEDY, exclude_input_in_output=True)
    assert text_of(excluded) == greedy.text


def test_stream_has_no_prompt_and_no_empty_first_response(triton):
    for seed in range(12):
        sampling = {"seed": seed, "max_tokens": 40, "ignore_eos": True}
        responses = infer(triton, text_input=PROMPT, stream=True, sampling_parameters=sampling)
        assert responses[0]["text_output"][0]
        assert text_of(responses) == triton.generate(PROMPT, stream=False, **sampling).text
    assert len(responses) > 1


def test_extra_outputs_have_an_element_for_each_sample(triton, tokenizer):
    sampling = {"n": 3, "seed": -5, "max_tokens": 200, "ignore_eos": True, "logprobs": 2}
    responses = infer(triton, text_input=PROMPT, stream=True, sampling_parameters=sampling, **ALL)
    assert len({text_of(responses, sample) for sample in range(3)}) == 3
    assert responses[0]["finish_reason"].tolist() == [b"None"] * 3
    assert responses[-1]["finish_reason"].tolist() == [b"length"] * 3
    assert sum(response["num_output_tokens"] for response in responses).tolist() == [200] * 3
    total = 0.0
    for response in responses:
        assert response["num_input_tokens"].tolist() == len(tokenizer.encode(PROMPT))
        positions = json.loads(response["logprobs"][1])
        assert len(positions) == response["num_output_tokens"][1]
        for position in positions:
            assert {entry["rank"] for entry in position.values()} >= {1, 2}
            chosen = next(iter(position.values()))
            assert set(chosen) == {"logprob", "rank", "decoded_token"}
            total += chosen["logprob"]
        assert response["cumulative_logprob"][1] == pytest.approx(total, rel=1e-4)


def test_logprobs_are_null_unless_sampling_asks_and_false_flags_add_nothing(triton):
    flags = ALL | {"return_finish_reason": False}
    (response,) = infer(triton, text_input=PROMPT, sampling_parameters=GREEDY, **flags)
    assert "finish_reason" not in response
    assert response["logprobs"].tolist() == [b"null"]
    assert -math.inf < response["cumulative_logprob"][0] < 0


def test_request_parameters_serve_only_without_the_input(triton):
    def count(**options):
        (response,) = infer(triton, text_input=PROMPT, return_num_output_tokens=True, **options)
        return response["num_output_tokens"][0]

    assert count(parameters={"max_tokens": "3", "ignore_eos": True}) == 3
    assert count(parameters={"max_tokens": 3}, sampling_parameters={"ignore_eos": True}) == 16


def test_values_may_be_strings_or_null(triton, greedy):
    typed = {"max_tokens": "12", "temperature": "0", "ignore_eos": "true", "top_k": "-1", "seed": None}
    assert triton.generate(PROMPT, **typed).token_ids == greedy.token_ids
    assert triton.generate(PROMPT, **GREEDY, detokenize="false").text == ""


@pytest.mark.parametrize("model", ["llm", "small"])
def test_token_ids_stand_in_for_text(triton, deployment, tokenizer, greedy, model):
    ids = tokenizer.encode(PROMPT)
    (response,) = infer(
        triton, model, prompt_token_ids=ids, sampling_parameters=GREEDY, return_token_ids=True
    )
    assert json.loads(response["token_ids"][0]) == reference_greedy(deployment.checkpoint, [ids], 12)[0]
    assert text_of([response]) == PROMPT + greedy.text


def test_messages_are_rendered_with_the_template(triton, tokenizer):
    messages = [{"role": "user", "content": PROMPT}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    expected = triton.generate(ids, **GREEDY)
    assert triton.generate(Chat(messages), **GREEDY).token_ids == expected.token_ids
    listed = infer(
        triton, text_input="", messages=json.dumps(messages), stream=True, sampling_parameters=GREEDY
    )
    assert text_of(listed) == expected.text


def test_prompt_logprobs_come_once_in_the_first_response(triton, tokenizer):
    sampling = GREEDY | {"prompt_logprobs": 1, "max_tokens": 300}
    first, *later = infer(
        triton, text_input=PROMPT, stream=True, sampling_parameters=sampling, return_prompt_logprobs=True
    )
    positions, ids = json.loads(first["prompt_logprobs"][0]), tokenizer.encode(PROMPT)
    assert positions[0] is None
    assert [int(next(iter(position))) for position in positions[1:]] == ids[1:]
    assert later and not any("prompt_logprobs" in response for response in later)


def test_structured_output_may_be_a_json_string(triton):
    answer = triton.generate(PROMPT, structured_outputs=json.dumps({"choice": ["left", "right"]}), seed=1)
    assert answer.text in ("left", "right") and answer.finish_reason == "stop"


def test_embedding_is_a_json_list(triton, deployment, tokenizer):
    def embed(prompt, **pooling):
        body = {"input": prompt, "pooling_params": pooling}
        (response,) = infer(triton, text_input="", embedding_request=body, **ALL)
        assert response["num_input_tokens"] == len(tokenizer.encode(PROMPT))
        assert response["num_output_tokens"].tolist() == [0]
        return json.loads(text_of([response]))

    vector = embed(PROMPT)
    assert len(vector) == json.loads((deployment.checkpoint / "config.json").read_text())["hidden_size"]
    assert math.hypot(*vector) == pytest.approx(1, abs=1e-4)
    assert embed(tokenizer.encode(PROMPT)) == vector
    assert len(embed(PROMPT, dimensions=[8])) == 8
    assert json.loads(triton.client.generate(Request(PROMPT, embed=True)).text) == vector
    adapted = infer(triton, embedding_request={"input": PROMPT}, sampling_parameters={"lora_name": "a"})
    assert "remove lora_name" in adapted


def test_http_generate_and_generate_stream(triton, greedy):
    body = {"text_input": PROMPT, "parameters": {"stream": False, "top_p": 0.9, **GREEDY}}
    status, text = triton.http("POST", "/v2/models/llm/generate", body)
    assert (status, json.loads(text)["text_output"]) == (200, PROMPT + greedy.text)

    body = {"text_input": PROMPT, "stream": True, "sampling_parameters": json.dumps(GREEDY), **ALL}
    status, text = triton.http("POST", "/v2/models/llm/generate_stream", body)
    events = [json.loads(event.removeprefix("data: ")) for event in text.split("\n\n") if event]
    assert "".join(event["text_output"] for event in events) == greedy.text
    assert (status, events[-1]["finish_reason"]) == (200, "length")

    status, text = triton.http("POST", "/v2/models/llm/generate", {"text_input": PROMPT, "top_p": 7})
    assert status == 400 and json.loads(text)["error"].startswith("INVALID_ARG: top_p")


def test_cancelling_the_call_cancels_the_request(triton):
    before = triton.metric("bulkhead_requests_finished_total", reason="cancelled")
    call = triton.submit(PROMPT, max_tokens=60_000, ignore_eos=True)
    call.wait_for_tokens(2)
    call.cancel()
    assert str(call.wait()) == "CANCELLED: Request was cancelled"
    wait_until(lambda: triton.metric("bulkhead_requests_finished_total", reason="cancelled") == before + 1)


def test_timeout_ends_the_stream_with_its_own_code(triton):
    call = triton.submit(PROMPT, max_tokens=60_000, ignore_eos=True, timeout_s=0.5)
    assert call.wait().code == "DEADLINE_EXCEEDED"
