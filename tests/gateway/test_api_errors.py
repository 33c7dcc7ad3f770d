import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.gateway.helpers import API_KEY, HELLO, connect, health, raw_request, status_on
from tests.servers import http_call, wait_until

ROUTES = {
    "completions": {"model": "llm", "prompt": "Hello", "max_tokens": 1},
    "chat/completions": {"model": "llm", "messages": HELLO, "max_tokens": 1},
    "embeddings": {"model": "llm", "input": "Hello"},
}
TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
WRONG = [
    ("completions", {"temperature": -1}, "temperature"),
    ("completions", {"temprature": 1}, "the nearest known one is 'temperature'"),
    ("completions", {"suffix": "end"}, "suffix is not supported"),
    ("completions", {"best_of": 3}, "best_of"),
    ("completions", {"guided_choice": ["a"]}, "structured_outputs"),
    ("completions", {"prompt": None}, "prompt must be"),
    ("completions", {"prompt": ["fine", [99_999]]}, "outside the vocabulary"),
    ("completions", {"prompt": ["a"] * 257}, "the limit is 256"),
    ("completions", {"prompt": ["a"] * 256, "allowed_token_ids": [1] * 50_000}, "send fewer prompts"),
    ("completions", {"prompt": "\ud800"}, "not valid Unicode"),
    ("completions", {"max_tokens": 0}, "max_tokens"),
    ("completions", {"lora_name": "poet"}, "unknown parameter"),
    ("chat/completions", {"messages": []}, "messages must be"),
    ("chat/completions", {"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role"),
    ("chat/completions", {"messages": IMAGE}, "takes only text"),
    ("chat/completions", {"messages": IMAGE, "tools": [TOOL]}, "takes only text"),
    ("chat/completions", {"top_logprobs": 2}, "needs logprobs"),
    ("chat/completions", {"max_completion_tokens": 2}, "differ"),
    ("chat/completions", {"reasoning_effort": "huge"}, "reasoning_effort must be one of"),
    ("chat/completions", {"add_generation_prompt": False}, "remove it, or set it to true"),
    ("chat/completions", {"add_special_tokens": True}, "remove it, or set it to false"),
    ("chat/completions", {"cache_salt": 7}, "cache_salt must be"),
    ("chat/completions", {"echo": True}, "echo is not supported"),
    ("chat/completions", {"tools": [{"function": {"name": "f", "type": "custom"}}]}, "only function"),
    ("completions", {"length_penalty": 2}, "length_penalty is not supported"),
    ("chat/completions", {"modalities": ["text", "audio"]}, "not supported"),
    ("chat/completions", {"response_format": {"type": "json_schema"}}, "json_schema must be"),
    ("chat/completions", {"tool_choice": "required"}, "there are no tools"),
    ("chat/completions", {"tools": [TOOL, TOOL]}, "two functions"),
    ("chat/completions", {"tools": [{"type": "web_search"}]}, "only function"),
    ("chat/completions", {"tool_choice": TOOL}, "not among tools"),
    (
        "chat/completions",
        {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
        "cannot be combined",
    ),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("route", "change", "words"), WRONG)
def test_wrong_request_is_400_in_openais_shape(server, route, change, words, stream):
    status, answer = server.post(f"/v1/{route}", ROUTES[route] | change | {"stream": stream})
    assert status == 400 and words in answer["error"]["message"]
    assert answer["error"].keys() == {"message", "type", "param", "code"}
    assert answer["error"]["type"] == "invalid_request_error"


def test_keys_that_change_no_result_and_nulls_are_accepted(server):
    no_ops = {
        "user": "ann",
        "store": False,
        "metadata": {},
        "audio": None,
        "tools": [],
        "stop": "",
        "n": None,
    }
    assert server.post("/v1/chat/completions", ROUTES["chat/completions"] | no_ops)[0] == 200


VLLM_DEFAULTS = {
    "use_beam_search": False,
    "length_penalty": 1.0,
    "early_stopping": False,
    "best_of": 1,
    "stop": [],
    "stop_token_ids": [],
    "bad_words": [],
    "include_stop_str_in_output": False,
    "min_tokens": 0,
    "top_k": -1,
    "skip_special_tokens": True,
    "echo": False,
    "priority": 0,
    "request_id": "a1",
    "return_token_ids": False,
    "return_token_offsets": False,
    "routed_experts_prompt_start": 0,
    "guided_decoding_backend": "outlines",
    "vllm_xargs": {},
}
DEFAULTS = {
    "completions": VLLM_DEFAULTS | {"add_special_tokens": True},
    "chat/completions": VLLM_DEFAULTS
    | {"add_generation_prompt": True, "continue_final_message": False, "add_special_tokens": False}
    | {"include_reasoning": True, "reasoning_effort": "none", "return_mm_kwargs": True, "documents": []}
    | {"function_call": "auto", "prompt_cache_options": {"mode": "implicit"}, "tool_choice": "none"}
    | {
        "tools": [{"type": "function", "function": {"type": "function", "name": "f"}, "defer_loading": False}]
    },
    "embeddings": {"add_special_tokens": True, "priority": 0, "request_id": "a1", "embed_dtype": "float32"},
}


@pytest.mark.parametrize("route", ROUTES)
def test_defaults_that_are_spelled_out_change_nothing(server, route):
    plain = ROUTES[route] | ({} if route == "embeddings" else {"seed": 1, "max_tokens": 8})
    (_, expected), (status, answer) = (
        server.post(f"/v1/{route}", plain | more) for more in ({}, DEFAULTS[route])
    )
    assert status == 200, answer
    assert all(answer.get(key) == expected.get(key) for key in ("choices", "data"))
    assert answer["usage"]["total_tokens"] == expected["usage"]["total_tokens"]


def test_no_key_of_the_official_client_is_unknown(server):
    for route, keys in [
        ("completions", openai.types.completion_create_params.CompletionCreateParamsBase),
        ("chat/completions", openai.types.chat.completion_create_params.CompletionCreateParamsBase),
        ("embeddings", openai.types.EmbeddingCreateParams),
    ]:
        for key in keys.__annotations__:
            _, answer = server.post(f"/v1/{route}", ROUTES[route] | {key: 0.5})
            assert answer.get("error", {}).get("code") != "unknown_parameter", key


def test_no_reasoning_effort_turns_a_templates_thinking_off(client):
    def prompt_tokens(**ask):
        return client.chat.completions.create(
            model="llama", messages=HELLO, max_tokens=1, **ask
        ).usage.prompt_tokens

    off = prompt_tokens(extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert prompt_tokens(reasoning_effort="none") == off != prompt_tokens()


def test_no_odd_value_fails_inside_the_gateway(server):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    for odd in [None, True, -1, 1e400, 10**30, "", "\ud800", "\0", [], [[]], [None], [{}], {}, {"type": []}]:
        bodies = [("embeddings", {key: odd}) for key in ("model", "input", "dimensions", "encoding_format")]
        bodies += [("completions", {key: odd}) for key in ("prompt", "echo", "logprobs", "stream_options")]
        changes = [
            {key: odd} for key in ("messages", "tools", "tool_choice", "response_format", "top_logprobs")
        ]
        changes += [{"messages": [call | {key: odd}]} for key in ("role", "content", "tool_calls")]
        changes += [
            {"tools": [TOOL | {"function": {"name": "f", key: odd}}]} for key in ("name", "parameters")
        ]
        for route, change in [*bodies, *(("chat/completions", change) for change in changes)]:
            assert server.post(f"/v1/{route}", ROUTES[route] | change)[0] in (200, 400, 404), change


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 100_000], ids=lambda body: body[:2])
def test_body_that_is_no_json_object_is_400(server, body):
    with raw_request(server.address, body) as connection:
        assert status_on(connection) == 400


def test_long_prompt_has_openais_code(client):
    with pytest.raises(openai.BadRequestError) as refused:
        client.completions.create(model="llama", prompt="a" * 3000, stream=True)
    assert refused.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("prompt", "count"),
    [([1] * 2048, 2048), ([1] * 3000, 3000), ("a" * 200_000, r"\d{4,}")],
    ids=["full", "longer", "uncounted"],
)
def test_long_prompt_has_the_words_that_agents_look_for(server, prompt, count):
    error = server.post("/v1/completions", {"model": "llama", "prompt": prompt})[1]["error"]
    assert re.search(f"prompt is too long: {count} tokens > 2047 maximum", error["message"])


@pytest.mark.parametrize(
    ("route", "key", "more"),
    [("embeddings", "input", {}), ("completions", "prompt", {}), ("completions", "prompt", {"stream": True})],
)
def test_an_error_names_the_entry_of_a_batch_that_caused_it(server, route, key, more):
    def error(entries, **change):
        status, answer = server.post(f"/v1/{route}", {"model": "llm", key: entries} | more | change)
        assert status == 400
        return answer["error"]

    for entry in ("", [99_999], [1 << 40], "a" * 200_000, "\ud800", 7, [1.5]):
        assert error(["fine", entry])["message"].startswith(f"{key}[1]"), entry
    assert error(["fine", "a" * 200_000])["code"] == "context_length_exceeded"
    assert error([""])["message"].startswith("the prompt is empty")
    for_all = {"dimensions": 999} if route == "embeddings" else {"temperature": -1}
    assert error(["a", "b"], **for_all)["message"].startswith(*for_all)


def test_every_route_but_health_needs_the_key(server):
    with (
        connect(server.address, API_KEY[:-1]) as wrong_key,
        pytest.raises(openai.AuthenticationError) as refused,
    ):
        wrong_key.models.list()
    assert refused.value.code == "invalid_api_key"
    for route, body in ROUTES.items():
        assert http_call(server.address, "POST", f"/v1/{route}", body)[0] == 401
    assert health(server.address)[0] == 200
    assert "needs the key in BULKHEAD_API_KEY" in server.serve.output and API_KEY not in server.serve.output


@pytest.mark.parametrize("model", ["gpt-4o", "llm:nobody", "llama:poet", "foreign"])
def test_unknown_model_is_404_and_names_the_known(client, model):
    with pytest.raises(openai.NotFoundError, match=r"this server has .*(llama|llm:poet)") as refused:
        client.chat.completions.create(model=model, messages=HELLO, stream=True)
    assert (refused.value.code, refused.value.param) == ("model_not_found", "model")


def test_unknown_route_and_method_have_the_same_shape(server):
    for path, status in (("/v1/files", 404), ("/v1/models", 405)):
        found, answer = server.post(path, {})
        assert (found, answer["error"]["code"]) == (status, "no_route")


def test_large_body_is_413_whether_or_not_its_length_is_told(server, client):
    with raw_request(server.address, headers=f"Content-Length: {1 << 40}") as connection:
        assert status_on(connection) == 413
    part = b"100000\r\n" + b" " * (1 << 20) + b"\r\n"
    with raw_request(server.address, part * 9, headers="Transfer-Encoding: chunked") as connection:
        assert status_on(connection) == 413
    with pytest.raises(openai.APIStatusError) as refused:
        client.completions.create(model="llm", prompt="a" * (9 << 20))
    assert (refused.value.status_code, refused.value.code) == (413, "too_large")
    with pytest.raises(openai.APIStatusError, match="apart from its images") as refused:
        client.chat.completions.create(model="llm", messages=[{"role": "user", "content": "a " * (5 << 20)}])
    assert refused.value.status_code == 413


def test_full_queue_is_429_for_a_stream_too(server, client):
    def ask():
        try:
            return list(client.completions.create(model="llama", prompt="Hello", max_tokens=2, stream=True))
        except openai.RateLimitError as error:
            return error

    with ThreadPoolExecutor(6) as pool, server.paused("llama"):
        asked = [pool.submit(ask) for _ in range(6)]
        refused = wait_until(lambda: next((each.result() for each in asked if each.done()), None))
    assert (refused.type, refused.response.headers["retry-after"]) == ("rate_limit_error", "1")
    assert sum(isinstance(each.result(), list) for each in asked) >= 2
