import json
import os
import shutil
import warnings

import pytest
import tokenizers

from bulkhead.launch import write_model
from tests.checkpoints import CHAT_TEMPLATE, write_adapter, write_checkpoint
from tests.gateway.helpers import ADMIN_KEY, API_KEY, LIGHT_SETTINGS, MARKERS, GatewayServer
from tests.servers import Serve, write_foreign_model

# These show tools, calls and results to the model as the two families' own templates do.
HERMES = """{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}
{% for message in messages %}<|start|>{{ message.role + " " + message.content }}
{% for call in message.tool_calls %}<tool_call>{{ call.function.name }}
{% for key, value in call.function.arguments.items() %}{{ key }}={{ value }}{% endfor %}</tool_call>
{% endfor %}<|end|>{% endfor %}<|start|>assistant
"""
LLAMA3 = """{% if tools %}ipython {"name": ..., "parameters": ...} {{ tools | tojson }}{% endif %}
{% for message in messages %}<|start|>{{ message.role }} {{ message.content }}<|end|>{% endfor %}<|start|>
{% if enable_thinking is false %}Be quick.{% endif %}
"""
# It opens the think block itself, and shows earlier reasoning.
THINKER = """{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}
{% for message in messages %}<|start|>{{ message.role + " " }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{ message.content }}
{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>
{% endfor %}{% if add_generation_prompt %}<|start|>assistant <think>
{% if enable_thinking is false %}</think>{% endif %}{% endif %}
"""


@pytest.fixture(autouse=True)
def _ignore_deprecated_routes():
    """The official client warns of /v1/completions."""
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    """Its chat template reads tools only as a key of a message, and a request to it can run for minutes."""
    folder = write_checkpoint(tmp_path_factory.mktemp("gateway"), max_position_embeddings=65_536)
    template = CHAT_TEMPLATE.replace("<|end|>", "{{ message.tools }}<|end|>")
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.fixture(scope="package")
def adapter(tmp_path_factory, checkpoint):
    return write_adapter(tmp_path_factory.mktemp("adapter"), checkpoint, seed=1)


@pytest.fixture(scope="package")
def server(tmp_path_factory, checkpoint, adapter):
    """`llm` has a large cache and an adapter. `llama` has a short queue, and unloads at its first fault."""
    root = tmp_path_factory.mktemp("gateway-site")
    for name, template in (("hermes", HERMES), ("llama", LLAMA3), ("thinker", THINKER)):
        (shutil.copytree(checkpoint, root / name) / "chat_template.jinja").write_text(template)
        tokenizer = tokenizers.Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
        tokenizer.add_special_tokens(list(MARKERS))
        tokenizer.save(str(root / name / "tokenizer.json"))
    models = {
        "llm": {"model": checkpoint, "enable_lora": True, "num_kv_blocks": 8192},
        "hermes": {"model": root / "hermes", "num_kv_blocks": 4200},
        "llama": {"model": root / "llama", "max_model_len": 2048, "num_kv_blocks": 200},
    }
    (root / "thinker" / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 5}')
    models["thinker"] = {"model": root / "thinker", "max_model_len": 2048, "num_kv_blocks": 200}
    models["thinker"] |= {"generation_config": "auto", "override_generation_config": {"max_new_tokens": 200}}
    models["llama"] |= {"max_restarts": 0, "max_num_seqs": 2, "max_queued_requests": 2}
    folders = {
        name: write_model(root / "repository", name, LIGHT_SETTINGS | each) for name, each in models.items()
    }
    (folders["llm"] / "multi_lora.json").write_text(json.dumps({"poet": str(adapter)}))
    write_foreign_model(root / "repository")

    keys = {"BULKHEAD_API_KEY": API_KEY, "BULKHEAD_ADMIN_KEY": ADMIN_KEY}
    with Serve(root / "repository", "--openai-port=0", "--restrict", env=os.environ | keys) as serve:
        server = GatewayServer(serve)
        with server.client, server.anthropic:
            yield server
        assert "failed in the gateway" not in serve.output and "Traceback" not in serve.output


@pytest.fixture
def client(server):
    return server.client
