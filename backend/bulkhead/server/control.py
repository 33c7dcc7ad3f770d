"""Whether Triton lets a model unload itself."""

from collections.abc import Sequence

import psutil


def control_mode(arguments: Sequence[str]) -> str:
    """The value of `--model-control-mode` on a tritonserver's command line, where it may be abbreviated."""
    mode = "none"
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, equals, value = argument.partition("=")
        if flag.startswith("--model-cont") and "--model-control-mode".startswith(flag):
            mode = (value if equals else following).lower()
    return mode


def may_unload() -> bool:
    """Triton has no call that says so, and an unload that it refuses can kill the stub."""
    try:
        arguments = psutil.Process(psutil.Process().ppid()).cmdline()
    except psutil.Error:
        return True
    # A program that embeds Triton sets the mode in its code, so all we can do is try.
    is_tritonserver = any(argument.startswith("--model-") for argument in arguments) and any(
        "tritonserver" in argument for argument in arguments[:1]
    )
    return not is_tritonserver or control_mode(arguments) == "explicit"
