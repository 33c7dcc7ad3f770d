"""`bulkhead reload`: replace a model with a new copy, while the old one serves."""

import contextlib

from bulkhead.cli.model_commands import ModelOnReplica, find, parse
from bulkhead.cli.terminal import show
from bulkhead.client import Client, Request
from bulkhead.errors import BulkheadError


def main(arguments: list[str]) -> None:
    for model in find(parse("reload", arguments, timeout_s=3600)):
        _count_a_request(model)
        model.load_with(model.control.reload)
        show(f"{model} serves from a new copy")


def _count_a_request(model: ModelOnReplica) -> None:
    """A new copy shows by its count of requests. If the old one's were 0 too, the model would load twice."""
    with Client(model.address, model.name, 5, resume=False) as client, contextlib.suppress(BulkheadError):
        client.generate(Request("a", tokenize={}))
