"""The commands of docs/retrieval.md, with the three real models."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.servers import Serve

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/retrieval.md").read_text()


def test_the_recipe_finds_a_paragraph_and_a_picture_and_answers_from_each():
    repository = re.search(r"^bulkhead serve (\S+)", PAGE, re.MULTILINE)[1]
    commands = re.findall(r"^\$ python (.+)\n(From \S+)", PAGE, re.MULTILINE)
    with Serve(repository, "--openai-port=0", "--no-standby", cwd=ROOT) as serve:
        api = re.search(r"OpenAI +(\S+)", serve.output)[1]
        for (command, source), fact in zip(commands, ["8", "stop"], strict=True):
            arguments = [sys.executable, *shlex.split(command), "--api", api]
            ran = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, timeout=200)
            found, _, answer = ran.stdout.partition("\n")
            assert found.startswith(source) and fact in answer.lower(), ran.stdout + ran.stderr
