"""`bulkhead tritonserver`: this process becomes the real server, with the flags that it was given."""

import os
from itertools import pairwise

from bulkhead.errors import InvalidArgument
from bulkhead.launch import find_tritonserver
from bulkhead.launch.layout import cached_backend_directory


def main(arguments: list[str]) -> None:
    for flag, value in pairwise(word for argument in arguments for word in argument.split("=", 1)):
        # Triton passes the path to its Python stub through a shell, unquoted, and then waits for ever.
        if flag in ("--model-repository", "--model-store") and any(map(str.isspace, value)):
            raise InvalidArgument(
                f"Triton cannot start a Python model under {value!r}, which has a blank; "
                "give it a link to that folder, or use `bulkhead serve`"
            )
    installation = find_tritonserver()
    if not any(argument.startswith("--backend-dir") for argument in arguments):
        arguments = [f"--backend-directory={cached_backend_directory(installation)}", *arguments]
    os.execve(installation.binary, [str(installation.binary), *arguments], installation.environment())
