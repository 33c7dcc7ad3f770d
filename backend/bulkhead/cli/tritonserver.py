"""`bulkhead tritonserver`: this process becomes the real server, with the flags that it was given."""

import os

from bulkhead.launch import find_tritonserver
from bulkhead.launch.layout import cached_backend_directory


def main(arguments: list[str]) -> None:
    installation = find_tritonserver()
    if not any(argument.startswith("--backend-dir") for argument in arguments):
        arguments = [f"--backend-directory={cached_backend_directory(installation)}", *arguments]
    os.execve(installation.binary, [str(installation.binary), *arguments], installation.environment())
