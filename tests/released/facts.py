"""The public surface as lines of text, so that what a release had can be looked for in what there is now.

Each line is a fact that stays true when something is added. Only public calls are used to find them.
"""

import argparse
import dis
import inspect
import json
import runpy
import sys
from contextlib import suppress
from importlib import import_module, metadata
from types import ModuleType
from typing import is_typeddict
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

import bulkhead
import bulkhead.client
from tests.servers import http_call

_WHOLE_MODULES = ("bulkhead.errors", "bulkhead.prompts", "bulkhead.values")
_SINGLE_NAMES = (
    "bulkhead.launch.access.is_loopback",
    "bulkhead.models.config.Config",
    "bulkhead.models.families.llama.llama",
    "bulkhead.models.families.llama.with_window",
    "bulkhead.server.TritonPythonModel",
)
# How the engine hands packed logprobs to the server.
_INTERNAL_PREFIXES = ("_", "flat_", "held_")
_OPEN_LABELS = ("model", "version", "rank")


def run_command(*arguments):
    """The installed `bulkhead` command, in this process."""
    (script,) = metadata.entry_points(group="console_scripts", name="bulkhead")
    return script.load()([str(argument) for argument in arguments])


def python_facts(engine):
    """`engine` has served a request."""
    found = {}
    for module in (bulkhead, bulkhead.client):
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    for module in map(import_module, _WHOLE_MODULES):
        for name, value in vars(module).items():
            if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__:
                found[f"{module.__name__}.{name}"] = value
    # Triton provides this module only inside its stub.
    sys.modules["triton_python_backend_utils"] = ModuleType("triton_python_backend_utils")
    try:
        found |= {path: _resolve(path) for path in _SINGLE_NAMES}
    finally:
        del sys.modules["triton_python_backend_utils"]
    params = bulkhead.SamplingParams(structured_outputs={"regex": "a"})
    found["SamplingParams.structured_outputs"] = type(params.structured_outputs)
    found["Engine.info"] = type(engine.info)
    found["Engine.stats()"] = type(engine.stats())
    found["Engine.take_records()"] = type(engine.take_records()[0])

    for path, value in found.items():
        yield from _class_facts(path, value) if inspect.isclass(value) else _call_facts(path, value)
    # Only the engine calls the methods of these two classes.
    classes = ("bulkhead.models.description.Description", "bulkhead.worker.worker.Worker")
    for path in (*classes, "bulkhead.prompts.Prompt"):
        yield f"{path} is a {type(_resolve(path)).__name__}"


def _resolve(path):
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)


def _class_facts(path, cls):
    if is_typeddict(cls):
        yield from (f"{path}[{key!r}]" for key in cls.__annotations__)
        return
    yield from _call_facts(path, cls)
    for base in cls.__mro__[1:]:
        if base.__module__ in ("builtins", "bulkhead.errors") and base is not object:
            yield f"{path} is a {base.__name__}"
    ours = [each for each in cls.__mro__ if each.__module__.startswith("bulkhead")]
    members = {name for each in ours for name in vars(each)}
    stored = set(getattr(cls, "__dataclass_fields__", ()))
    if inspect.isfunction(cls.__init__):
        stored |= {each.argval for each in dis.get_instructions(cls.__init__) if each.opname == "STORE_ATTR"}
    protocols = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__contains__"}
    for name in members | stored:
        if name.startswith(_INTERNAL_PREFIXES) and name not in protocols:
            continue
        yield f"{path}.{name}"
        value = getattr(cls, name, None)
        if name == "code":
            yield f"{path}.{name} = {value!r}"
        elif callable(value) and name not in protocols:
            yield from _call_facts(f"{path}.{name}", value)


def _call_facts(path, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    required = []
    for position, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path}({'*' if each.kind is each.VAR_POSITIONAL else '**'})"
            continue
        if each.default is each.empty:
            required.append(each.name)
        plain = each.default is not each.empty and not callable(each.default)
        yield f"{path}({each.name}={each.default!r})" if plain else f"{path}({each.name})"
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{path}({each.name}) at position {position}"
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    yield f"{path} {'is async and ' if is_async else ''}requires ({', '.join(required)})"


def flag_facts(command):
    """They come from the parser and not from its help, which leaves out vLLM's flags."""
    parsers = []

    def note(parser, *arguments, **options):
        parsers.append(parser)
        raise SystemExit

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", note), suppress(SystemExit):
        if command == "gpu_check":
            runpy.run_module("bulkhead.gpu_check", run_name="__main__")
        else:
            run_command(command, "--help")
    (parser,) = parsers
    required = []
    for position, action in enumerate(each for each in parser._actions if not each.option_strings):
        yield f"{command} takes argument {position}"
        required += [str(position)] if action.required else []
    for action in parser._actions:
        required += action.option_strings[:1] if action.required else []
        for flag in action.option_strings:
            if action.nargs != 0:
                yield f"{command} {flag} VALUE"
            if action.nargs in (0, "?", "*"):
                yield f"{command} {flag}"
            # The default of --jobs follows the machine's cores.
            if action.default not in (None, False, [], argparse.SUPPRESS) and flag not in (
                "--jobs",
                "--parts",
            ):
                yield f"{command} {flag} defaults to {action.default}"
            yield from (f"{command} {flag} {choice}" for choice in action.choices or ())
    yield f"{command} requires ({', '.join(required)})"


def tensor_facts(http_address):
    config = json.loads(http_call(http_address, "GET", "/v2/models/llm/config")[1])
    for side in ("input", "output"):
        for tensor in config[side]:
            yield f"{side} {tensor['name']} {tensor['data_type']} {tensor['dims']}"
    yield f"requires ({', '.join(each['name'] for each in config['input'] if not each['optional'])})"
    yield f"decoupled = {config['model_transaction_policy']['decoupled']}"
    yield f"max_batch_size = {config['max_batch_size']}"


def metric_facts(metrics_address):
    page = http_call(metrics_address, "GET", "/metrics")[1]
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            if sample.name.startswith("nv_"):
                continue
            yield f"{sample.name} {family.type}"
            for label, value in sample.labels.items():
                yield f"{sample.name}{{{label}{'' if label in _OPEN_LABELS else '=' + value}}}"
