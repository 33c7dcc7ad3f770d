"""SmolVLM's real weights behind Triton and the gateway, against transformers' greedy answers."""

import json
import os

import openai
import pytest
import torch
import transformers

from bulkhead import Chat
from bulkhead.cli import inspect
from bulkhead.client import Request
from bulkhead.errors import InvalidArgument
from tests.curl_lines import answers_to_curl_lines
from tests.fault_injection import FaultInjector
from tests.gateway.helpers import GatewayServer
from tests.pictures import base64_of, file_of, noise, part_of, question, shape, sign, with_images
from tests.servers import Serve, http_call, wait_until

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZE = {"size": {"longest_edge": 512}}
"""One tile a picture. The checkpoint's own size makes up to 17."""
TOKENS = 10
CASES = {
    "sign": ("What does the sign say?", [sign("STOP")]),
    "two": ("Describe the second image.", [shape("ellipse", "red"), sign("42")]),
}


@pytest.fixture(scope="module")
def expected():
    """Each case's prompt and answer."""
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    found = {}
    for name, (text, images) in CASES.items():
        content = [*[{"type": "image"}] * len(images), {"type": "text", "text": text}]
        prompt = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = processor(images=[images], text=prompt, return_tensors="pt", **SIZE)
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=TOKENS)[0, inputs.input_ids.shape[1] :]
        found[name] = prompt, processor.decode(ids, skip_special_tokens=True)
    assert "STOP" in found["sign"][1].upper() and found["two"][1] != found["sign"][1]
    return found


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    injector = FaultInjector(tmp_path_factory.mktemp("faults"))
    flags = ["--openai-port=0", "--name=llm", "--max-model-len=2048", "--num-kv-blocks=256", "--threads=1"]
    flags += [f"--mm-processor-kwargs={json.dumps(SIZE)}", f"--worker-cls={injector.settings['worker_cls']}"]
    with Serve(MODEL, *flags, env=os.environ | injector.env) as serve:
        server = GatewayServer(serve)
        server.injector = injector
        with server.client:
            yield server


def ask(server, messages, **options):
    options = {"model": "llm", "temperature": 0, "max_tokens": TOKENS, **options}
    return server.client.chat.completions.create(messages=messages, **options)


def test_the_openai_client_gets_transformers_answers_also_through_a_killed_rank(server, expected):
    server.injector.inject("kill", "encode", rank=0)
    for name in ("two", "sign"):
        text, images = CASES[name]
        assert ask(server, question(text, *images)).choices[0].message.content == expected[name][1]
    wait_until(lambda: server.metric("bulkhead_restarts_total", cause="crash") == 1)
    wait_until(lambda: server.metric("bulkhead_image_tiles_encoded_total") == 3)


def test_responses_and_messages_get_them_too(server, expected):
    text, (image,) = CASES["sign"]
    url = part_of(image)["image_url"]["url"]
    parts = [
        {"type": "input_image", "image_url": url, "detail": "auto"},
        {"type": "input_text", "text": text},
    ]
    ask = {"model": "llm", "temperature": 0, "max_output_tokens": TOKENS}
    response = server.client.responses.create(**ask, input=[{"role": "user", "content": parts}])
    media_type, data = url.removeprefix("data:").split(";base64,")
    source = {"type": "base64", "media_type": media_type, "data": data}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": text}]
    ask = {"model": "llm", "messages": [{"role": "user", "content": blocks}]}
    with server.anthropic as client:
        message = client.messages.create(**ask, max_tokens=TOKENS, extra_body={"temperature": 0})
        assert client.messages.count_tokens(**ask).input_tokens == response.usage.input_tokens
    assert response.output_text == message.content[0].text == expected["sign"][1]


def test_the_image_tensor_and_our_client_get_them_too(server, expected):
    sampling = {"temperature": 0, "max_tokens": TOKENS}
    body = {"text_input": expected["sign"][0], "image": base64_of(sign("STOP")), "parameters": sampling}
    status, answer = http_call(server.serve.http_address, "POST", "/v2/models/llm/generate_stream", body)
    assert (status, json.loads(answer.removeprefix("data: "))["text_output"]) == (
        200,
        "".join(expected["sign"]),
    )

    text, (first, second) = CASES["two"]
    parts = [{"type": "image", "image": first}, {"type": "image", "image": file_of(second)}, text]
    for prompt in (
        with_images(expected["two"][0], first, file_of(second)),
        Chat([{"role": "user", "content": parts}]),
    ):
        assert server.serve.client.generate(Request(prompt, sampling)).text == expected["two"][1]
    with pytest.raises(InvalidArgument, match="the server fetches nothing"):
        server.serve.client.generate(Request(with_images("<image>", "photos/cat.jpg")))


def test_the_summary_says_that_it_takes_images_and_has_a_curl_line_with_one(server):
    _, colour = answers_to_curl_lines(server.serve, 2)
    assert "takes images" in server.serve.output and "red" in colour.lower()


def test_the_list_of_models_and_inspect_say_so_too(server, capsys):
    assert inspect.main([MODEL, "--json"]) == 0
    (listed,) = server.client.models.list()
    for found in (json.loads(capsys.readouterr().out), listed.to_dict()):
        assert (found["tasks"], found["input_modalities"]) == (["generate", "embed"], ["text", "image"])


def test_a_stream_flows_while_a_phones_photo_is_encoded(server):
    photo = file_of(noise((4032, 3024)), "JPEG", quality=85)
    assert len(base64_of(photo)) > 8 << 20
    stream = server.serve.client.submit(Request("Once", {"max_tokens": 2000, "ignore_eos": True}))
    stream.wait_for_tokens(2)
    server.injector.count_tokens()
    usage = ask(server, question("What is this?", photo, sign("GO")), max_tokens=1).usage
    stream.cancel()
    work = server.injector.work_done()
    slices = [at for at, tokens in enumerate(work) if not tokens]
    assert usage.prompt_tokens > 128 and 1 in work[slices[0] : slices[-1]]


def test_images_are_counted_without_being_encoded_and_go_with_tools(server):
    text, images = CASES["sign"]
    messages = question(text, *images)
    status, counted = server.post("/tokenize", {"model": "llm", "messages": messages})
    assert (status, counted["count"]) == (200, ask(server, messages, max_tokens=1).usage.prompt_tokens)
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages += [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": [part_of(images[0])]},
    ]
    tools = [{"type": "function", "function": {"name": "look"}}]
    _, counted = server.post("/tokenize", {"model": "llm", "messages": messages, "tools": tools})
    assert counted["tokens"].count(49190) == 2 * 64


@pytest.mark.parametrize(
    ("url", "words"), [("https://example.invalid/cat.png", "fetches nothing"), ("aGk=", "is not a JPEG")]
)
def test_the_gateway_passes_a_refusal_on(server, url, words):
    with pytest.raises(openai.BadRequestError, match=words):
        ask(server, [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}])
