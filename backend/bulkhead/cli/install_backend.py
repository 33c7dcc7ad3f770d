"""`bulkhead install-backend`: Bulkhead as a named backend of an existing Triton."""

from pathlib import Path

from bulkhead.cli.arguments import Parser
from bulkhead.cli.terminal import printable
from bulkhead.launch import install_backend


def main(arguments: list[str]) -> None:
    parser = Parser("install-backend")
    parser.add_argument("directory", metavar="DIR", type=Path, help="such as /opt/tritonserver/backends")
    parser.add_argument("--name", default="bulkhead", help="vllm makes it stand in for the vLLM backend")
    parser.add_argument("--force", action="store_true", help="delete another backend of that name")
    options = parser.parse(arguments)
    folder = install_backend(options.directory, options.name, force=options.force)
    print(printable(f'Installed {folder}. Models choose it with backend: "{options.name}"'))
