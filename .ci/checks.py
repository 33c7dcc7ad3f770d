"""The parts of .ci/run. Only the standard library is used, so that they see nothing but what they install."""

import argparse
import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, QUESTION, ANSWER = "The capital of France is", "What is the capital of France?", "Paris"
TIMEOUT_S = 900
INTERRUPTED = threading.Event()
"""The server is in a process group of its own, which a Ctrl-C does not reach."""


class Failure(Exception):
    pass


def readme_commands() -> list[str]:
    """Those of its first shell block, without their comments: one serves, and one tests."""
    block = (ROOT / "README.md").read_text().partition("```sh\n")[2].partition("```")[0]
    return [line.partition(" #")[0].strip() for line in block.splitlines()]


class User:
    """Someone with a new clone of the work tree, no environment and no compiled kernels."""

    def __init__(self, home: Path) -> None:
        self.home, self.clone = home, home / "clone"
        self.clone.mkdir(parents=True)
        # Git's variables, which a hook sets, would turn the commit below on the developer's own repository.
        unset = re.compile(r"VENV|VIRTUAL_ENV|PYTHONPATH|GIT_(DIR|INDEX_FILE|WORK_TREE)|BULKHEAD_.*")
        self.environment = {name: value for name, value in os.environ.items() if not unset.fullmatch(name)}
        self.environment |= {
            "BULKHEAD_CACHE_DIR": str(home / "kernels"),
            "XDG_STATE_HOME": str(home / "state"),
        }
        listing = self.run("git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        for name in listing.split("\0"):
            if (ROOT / name).is_file():
                (self.clone / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, self.clone / name)
        git = ("git", "-C", self.clone, "-c", "user.name=CI", "-c", "user.email=ci@example.invalid")
        for step in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "--no-verify", "-m", "Sources")):
            self.run(*git, *step)

    def run(self, *command: str | Path, typed: str = "") -> str:
        done = subprocess.run(
            command,
            cwd=self.home,
            env=self.environment,
            input=typed,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_S,
        )
        if done.returncode:
            words = " ".join(map(str, command))
            raise Failure(f"{words} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stdout

    @contextlib.contextmanager
    def serving(self, command: str) -> Iterator[dict[str, str]]:
        """Yields the addresses in the server's summary, and ends it as Ctrl-C does."""
        log = self.home / "serve.log"
        with log.open("w") as output:
            shell = subprocess.Popen(
                ["bash", "-c", command],
                cwd=self.clone,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        try:
            deadline = time.monotonic() + TIMEOUT_S
            while "  curl " not in (summary := log.read_text()):
                if shell.poll() is not None or time.monotonic() > deadline or INTERRUPTED.is_set():
                    raise Failure("no server became ready")
                time.sleep(0.2)
            yield dict(re.findall(r"^  (HTTP|gRPC|OpenAI) +(?:http://)?([^/\s]+)", summary, re.MULTILINE))
        except Exception as error:
            raise Failure(f"{error}\n$ {command}\n{log.read_text()}") from error
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGINT)
            shell.wait(60)


def post(address: str, path: str, body: dict[str, Any]) -> Any:
    with contextlib.closing(http.client.HTTPConnection(address, timeout=120)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        text = response.read().decode()
    if response.status != 200:
        raise Failure(f"{path} answered {response.status}: {text}")
    return json.loads(text)


def expect(what: str, text: str, pattern: str = f".*{ANSWER}.*") -> None:
    if not re.fullmatch(pattern, text, re.DOTALL):
        raise Failure(f"{what} gave {text!r}, which does not match {pattern!r}")
    print(f"{what}: {text.strip()[:70]!r}\n", end="", flush=True)


def check_serve(user: User) -> None:
    """The README's first command, on free ports, and with the OpenAI port that it goes on to describe."""
    ports = " ".join(f"--{name}-port 0" for name in ("http", "grpc", "metrics", "openai"))
    programs = user.clone / ".venv/bin"
    with user.serving(f"{readme_commands()[0]} {ports}") as at:
        if "transformers" in user.run(programs / "pip", "freeze"):
            raise Failure("the command installed transformers, which hides what users get without it")

        body = {"text_input": PROMPT, "max_tokens": 20, "temperature": 0}
        expect("HTTP", post(at["HTTP"], "/v2/models/llm/generate", body)["text_output"])

        stream = (programs / "python", user.clone / "examples/stream.py", f"--address={at['gRPC']}")
        expect("gRPC", user.run(*stream, "--max-tokens=20", PROMPT))
        chat = (programs / "bulkhead", "chat", f"--grpc-port={at['gRPC'].rpartition(':')[2]}")
        expect("gRPC chat", user.run(*chat, "--temperature=0", "--max-tokens=20", typed=f"{QUESTION}\n"))

        def ask(**fields: Any) -> Any:
            body = {"model": "llm", "messages": [{"role": "user", "content": QUESTION}], "temperature": 0}
            reply = post(at["OpenAI"], "/v1/chat/completions", body | {"max_tokens": 20} | fields)
            return reply["choices"][0]["message"]["content"]

        expect("OpenAI chat", ask())
        grammar = 'root ::= "city=" ("Paris" | "Rome") ";"'
        expect("OpenAI grammar", ask(structured_outputs={"grammar": grammar}), "city=(Paris|Rome);")


def check_package(user: User) -> None:
    """With no extras, and with the newest libraries that the ranges allow; only torch is held."""
    venv, wheels = user.home / "venv", user.home / "wheels"
    pip = (venv / "bin/pip", "--disable-pip-version-check", "--quiet")

    def generate(what: str) -> None:
        flags = ("--temperature=0", "--max-tokens=20")
        expect(what, user.run(venv / "bin/bulkhead", "generate", MODEL, PROMPT, *flags))

    user.run(sys.executable, "-m", "venv", venv)
    user.run(user.clone / "scripts/install-cpu-torch", venv)
    user.run(*pip, "wheel", "--no-deps", "--wheel-dir", wheels, user.clone)
    user.run(*pip, "install", *wheels.glob("*.whl"))
    generate("wheel")
    user.run(*pip, "uninstall", "--yes", "triton-bulkhead")
    user.run(*pip, "install", f"git+{user.clone.as_uri()}")
    generate("git URL")


INSTALLS: dict[str, Callable[[User], None]] = {"serve": check_serve, "package": check_package}


def passes(name: str, scratch: Path) -> bool:
    start = time.monotonic()
    try:
        INSTALLS[name](User(scratch / name))
    except Failure as failure:
        print(f"{name}: FAILED: {failure}", flush=True)
        return False
    print(f"{name}: passed in {time.monotonic() - start:.0f} s", flush=True)
    return True


def main() -> int:
    every = [*INSTALLS, "tests"]
    parser = argparse.ArgumentParser(prog=".ci/run", usage="%(prog)s [serve] [package] [tests]")
    parser.add_argument("scratch", type=Path)
    parser.add_argument("parts", nargs="*", default=every)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(every):
        parser.error(f"there is no part named {unknown.pop()}")

    # pip and mypy use one core each, so the parts run side by side.
    with ThreadPoolExecutor() as pool:
        checks = {
            name: pool.submit(passes, name, options.scratch) for name in INSTALLS if name in options.parts
        }
        try:
            tests = ["bash", "-c", f"{readme_commands()[1]} --durations=15"]
            status = subprocess.call(tests, cwd=ROOT) if "tests" in options.parts else 0
            failed = [name for name, check in checks.items() if not check.result()]
        finally:
            INTERRUPTED.set()
    if failed:
        print(f"Failed, as told above: {', '.join(failed)}")
    return status or int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
