import pytest
from transformers import AutoTokenizer

from bulkhead import Chat, SamplingParams, hub, limits
from bulkhead.engine.inputs.chat.template import ChatTemplate
from bulkhead.engine.inputs.sandbox import Sandbox
from bulkhead.engine.inputs.tokenizer import Tokenizer
from bulkhead.errors import BulkheadError, InvalidArgument, Unsupported
from bulkhead.settings import Settings
from bulkhead.settings.parsing import parse_settings
from tests.vocabularies import open_preprocessor, prepare, write_byte_level, write_json, write_sentencepiece

TEMPLATE = """{{ bos_token }}
{% if tools is not none %}
    {% for tool in tools %}{{ tool | tojson(indent=2) }}{% endfor %}
{% endif %}
{% set seen = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% if message.role == 'robot' %}{{ raise_exception('No robots') }}{% endif %}
    {% set seen.turns = seen.turns + 1 %}
    {% generation %}{{ message.role | upper }}: {{ message.content }}{% endgeneration %}
    {% for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ seen.turns }} {{ strftime_now('%Y') | length }}{% endif %}
"""
TOOLS = [{"type": "function", "function": {"name": "météo", "description": "<b>Weather</b> & 'more'"}}]
HELLO = [{"role": "user", "content": "Héllo {{ 1 + 1 }} <b>"}]


def conversation(arguments):
    call = {"type": "function", "function": {"name": "météo", "arguments": arguments}}
    answer = {"role": "assistant", "content": None, "tool_calls": [call]}
    return [{"role": "system", "content": "Be brief"}, *HELLO, answer, {"role": "tool", "content": "9"}]


@pytest.fixture(scope="module")
def sandbox():
    sandbox = Sandbox()
    yield sandbox
    sandbox.close()


def load(folder, sandbox, **settings):
    return ChatTemplate(Tokenizer.load(folder), sandbox, parse_settings({"model": str(folder), **settings}))


@pytest.fixture
def render(sandbox):
    return lambda folder, *chat: load(folder, sandbox).render(Chat(*chat))


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize("place", ["config", "named", "jinja"])
def test_rendering_is_that_of_transformers(render, tmp_path, place, tools):
    named = [
        {"name": "default", "template": TEMPLATE},
        {"name": "tool_use", "template": "Tools! " + TEMPLATE},
    ]
    write_byte_level(
        tmp_path, chat_template={"config": TEMPLATE, "named": named, "jinja": "outranked"}[place]
    )
    if place == "jinja":
        (tmp_path / "chat_template.jinja").write_bytes(TEMPLATE.replace("\n", "\r\n").encode())
    messages = conversation({"z": "Zürich", "a": 1})
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False)
    assert render(tmp_path, messages, tools) == expected
    assert render(tmp_path, conversation('{"z": "Zürich", "a": 1}'), tools) == expected


@pytest.mark.parametrize("real", [True, False])
def test_a_chat_has_the_ids_of_transformers_and_one_start_token(tmp_path, real):
    if real:
        folder = hub.fetch_tokenizer(Settings(model="HuggingFaceTB/SmolLM2-135M-Instruct"))
    else:
        folder = write_sentencepiece(tmp_path, chat_template=TEMPLATE, add_bos_token=True)
    preprocessor, _ = open_preprocessor(folder, 512)
    ids = prepare(preprocessor, Chat(HELLO), SamplingParams()).prompt_ids
    preprocessor.close()
    theirs = AutoTokenizer.from_pretrained(folder)
    assert ids == theirs.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)


def test_text_parts_are_joined_and_a_processors_file_serves(render, tmp_path):
    write_json(
        write_byte_level(tmp_path) / "chat_template.json", {"chat_template": "{{ messages[0].content }}"}
    )
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert render(tmp_path, [{"role": "user", "content": parts}]) == "a\nb"


def test_a_model_with_no_template_says_so(render, tmp_path):
    with pytest.raises(Unsupported, match="no chat template"):
        render(write_byte_level(tmp_path), HELLO)


def test_bad_messages_are_refused_with_their_cause(render, tmp_path):
    write_byte_level(tmp_path, chat_template=TEMPLATE)
    for chat, cause in [
        (([],), "messages must be"),
        (("hello",), "messages must be"),
        ((["hello"],), r"messages\[0\] must be"),
        (([{"content": "a"}],), r"messages\[0\]\.role"),
        (([*HELLO, {"role": "user"}],), r"messages\[1\]\.content"),
        (([{"role": "user", "content": [{"type": "input_audio"}]}],), "only text"),
        (([{"role": "user", "content": "\udc80"}],), "surrogate"),
        (([{"role": "user", "content": "a", "name": object()}],), "not JSON"),
        (([{"role": "robot", "content": "a"}],), "refuses these messages: No robots"),
        ((HELLO, None, {"messages": []}), "cannot set messages"),
        ((HELLO * (limits.MAX_MESSAGES + 1),), "limit"),
        ((conversation('{"a": [' + "[]," * 60_000 + "1]}") * 2,), "the chat has more than"),
        ((HELLO, ["tool"]), "tools must be"),
    ]:
        with pytest.raises(BulkheadError, match=cause):
            render(tmp_path, *chat)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% if %}", "failed"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'tokenizer_config.json' %}", "failed"),
        ("{% for _ in range(100000) %}{{ 'a' * 1000 }}{% endfor %}", "more than 8,388,608 bytes"),
        ("{{ 'a' * (messages | length * 2000000000) }}", "memory"),
    ],
)
def test_a_faulty_template_fails_its_request_alone(render, tmp_path, template, cause):
    with pytest.raises(InvalidArgument, match=f"the chat template .*{cause}"):
        render(write_byte_level(tmp_path, chat_template=template), HELLO)
    assert render(write_byte_level(tmp_path, chat_template="fine"), HELLO) == "fine"


def test_variables_reach_the_template(render, tmp_path):
    write_byte_level(tmp_path, chat_template="{{ enable_thinking }}")
    assert render(tmp_path, HELLO, None, {"enable_thinking": False}) == "False"


@pytest.mark.parametrize("blank", [{"content": None}, {}], ids=["null", "absent"])
def test_a_turn_with_no_content_reads_as_an_empty_one(render, tmp_path, blank):
    template = "{% for m in messages %}{{ '[' + m.content + ']' }}{{ 'tool_calls' in m }}{% endfor %}"
    write_byte_level(tmp_path, chat_template=template)
    calls = conversation("{}")[2]["tool_calls"]
    turns = [
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool"},
        {"role": "assistant", "tool_calls": []},
    ]
    assert render(tmp_path, [turn | blank for turn in turns]) == "[]True[]False[]False"


def test_arguments_that_hold_no_object_read_as_an_empty_one(render, tmp_path):
    loop = "{% for key, value in messages[2].tool_calls[0].function.arguments.items() %}"
    write_byte_level(tmp_path, chat_template="(" + loop + "{{ key }}={{ value }}{% endfor %})")
    whole = '{"a": [1], "b": "é"}'
    assert render(tmp_path, conversation(whole)) == "(a=[1]b=é)"
    for arguments in [*(whole[:end] for end in range(len(whole))), None, "null", "[1]", '"a"', "[" * 5000]:
        assert render(tmp_path, conversation(arguments)) == "()"


TURNS = "{% for m in messages %}{{ m.content }}{% endfor %}"
LISTED = "{% for tool in tools %}{{ tool.function.name + tool.function.description }}{% endfor %}"
SYSTEM = "messages[0].role == 'system'"


@pytest.mark.parametrize(
    ("template", "tool_format"),
    [
        (TURNS, None),
        ("{% for m in messages %}{{ m.content }}{{ m['tools'] | default('') }}{% endfor %}", None),
        ("{# no tools, and no <tool_call> #}" + TURNS, None),
        ("{% if tools %}You have tools. <tool_call>{% endif %}" + TURNS, None),
        ("{% if " + SYSTEM + " %}" + LISTED + "{% endif %}<tool_call>", None),
        (LISTED + "<tool_call>", "hermes"),
        ("{% if " + SYSTEM + " %}{{ raise_exception('No') }}{% endif %}" + LISTED + "<tool_call>", "hermes"),
        (LISTED + 'ipython "parameters"', "llama3"),
        (LISTED + "<tool_call><function=", "qwen3_xml"),
        (LISTED + "<call>", "other"),
    ],
)
def test_a_template_has_a_tool_format_only_if_it_shows_tools(
    sandbox, tmp_path, caplog, template, tool_format
):
    found = load(write_byte_level(tmp_path, chat_template=template), sandbox)
    assert found.tool_format == tool_format
    for _ in range(2):
        assert ("météo" in found.render(Chat(HELLO, TOOLS))) == (tool_format is not None)
    assert caplog.text.count("chat template leaves out") == (tool_format is None)


@pytest.mark.parametrize("trim", ["", " | trim"])
@pytest.mark.parametrize("prefill", ["The answer is ", "H", ""])
def test_a_final_message_is_continued_as_in_transformers(sandbox, tmp_path, trim, prefill):
    write_byte_level(tmp_path, chat_template=TEMPLATE.replace("message.content", f"message.content{trim}"))
    messages = [*HELLO, {"role": "assistant", "content": prefill}]
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs.apply_chat_template(messages, continue_final_message=True, tokenize=False)
    assert load(tmp_path, sandbox).render(Chat(messages, continue_final_message=True)) == expected


@pytest.mark.parametrize(
    ("last", "reason"),
    [(conversation("{}")[2], "ends with text"), ({"role": "system", "content": "a"}, "leaves out the last")],
)
def test_a_message_that_cannot_be_continued_is_refused(sandbox, tmp_path, last, reason):
    template = load(write_byte_level(tmp_path, chat_template=TEMPLATE), sandbox)
    with pytest.raises(InvalidArgument, match=reason):
        template.render(Chat([*HELLO, last], continue_final_message=True))


def test_the_setting_replaces_the_template_with_a_text_or_a_file(sandbox, tmp_path):
    write_byte_level(tmp_path, chat_template="theirs")
    (tmp_path / "ours.jinja").write_text("file {{ messages | length }}")
    for setting, text in (("text {{ 1 }}", "text 1"), (str(tmp_path / "ours.jinja"), "file 1")):
        assert load(tmp_path, sandbox, chat_template=setting).render(Chat(HELLO)) == text
    with pytest.raises(InvalidArgument, match="neither a file nor a Jinja template"):
        load(tmp_path, sandbox, chat_template="missing.jinja")
    with pytest.raises(InvalidArgument, match=r"chat_template is not valid Jinja in line 2: .*'endfor'"):
        load(tmp_path, sandbox, chat_template="\n{% for m in messages %}{{ m.content }}")


@pytest.mark.parametrize(
    ("markup", "parser", "tool_format"),
    [
        ("<tool_call>", "qwen3_coder", "qwen3_xml"),
        ("[TOOL_CALLS]", "mistral", "mistral_v3"),
        ("", "mistral", "mistral"),
        ("<tool_call>", "granite", "hermes"),
    ],
)
def test_tool_call_parser_overrides_the_template(sandbox, tmp_path, caplog, markup, parser, tool_format):
    write_byte_level(tmp_path, chat_template=LISTED + markup)
    assert load(tmp_path, sandbox, tool_call_parser=parser).tool_format == tool_format
    assert ("The template decides" in caplog.text) == (parser == "granite")
