"""`bulkhead load`: have a running server load a model of its repository."""

from bulkhead.cli.model_commands import find, parse
from bulkhead.cli.terminal import show


def main(arguments: list[str]) -> None:
    for model in find(parse("load", arguments, timeout_s=3600)):
        was_loaded = model.is_in("READY")
        model.load_with(model.control.load)
        if was_loaded:
            show(
                f"{model} was loaded already, and is replaced only if its files changed; see bulkhead reload"
            )
        else:
            show(f"{model} is loaded")
