"""What `serve` was pointed at, with its weights downloaded where a progress bar can be seen."""

import contextlib
import logging
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from bulkhead import hub
from bulkhead.cli.addresses import MODEL_NAME
from bulkhead.cli.arguments import normalize_settings
from bulkhead.errors import BulkheadError, InvalidArgument
from bulkhead.launch.layout import BACKEND_NAMES, check_name
from bulkhead.settings import Settings, parse_settings, read_settings

_OUR_BACKEND = re.compile(
    rf"""^\s*backend\s*:\s*["']({"|".join(BACKEND_NAMES)})["']""".encode(), re.MULTILINE
)


def prepare_target(
    target: str, name: str | None, settings: Mapping[str, Any], flags: list[str]
) -> Path | dict[str, dict[str, Any]]:
    """A model repository, or one model's settings under its name."""
    folder = Path(target).expanduser()
    if (folder / "config.pbtxt").is_file():
        raise InvalidArgument(f"{target} is one model of a repository; serve {folder.resolve().parent}")
    if (folder / "config.json").is_file() or not any(folder.glob("*/config.pbtxt")):
        name = check_name(MODEL_NAME if name is None else name, "model")
        model = normalize_settings({"model": target, **settings})
        _download(parse_settings(model))
        return {name: model}

    if name is not None:
        raise InvalidArgument(f"{target} is a model repository, whose folders name its models; drop --name")
    if not any(flag.startswith("--load-model") for flag in flags):
        # The load will say all that there is to say about these files, errors included.
        logging.disable(logging.INFO)
        for path in _settings_files(folder):
            with contextlib.suppress(BulkheadError):
                _download(
                    msgspec.convert(msgspec.to_builtins(read_settings(path)) | dict(settings), Settings)
                )
        logging.disable(logging.NOTSET)
    return folder


def _settings_files(repository: Path) -> Iterator[Path]:
    """Of the latest version of each Bulkhead model."""
    for config in sorted(repository.glob("*/config.pbtxt")):
        versions = [entry for entry in config.parent.iterdir() if re.fullmatch(r"[0-9]+", entry.name)]
        if latest := max(versions, key=lambda entry: int(entry.name), default=None):
            code = latest / "model.py"
            imports_us = code.is_file() and b"bulkhead.server" in code.read_bytes()
            if imports_us or _OUR_BACKEND.search(config.read_bytes()):
                yield latest / "model.json"


def _download(settings: Settings) -> None:
    folder = hub.fetch_metadata(settings)
    hub.fetch_tokenizer(settings)
    _download_weights(folder, settings)
    if draft := settings.draft:
        _download_weights(hub.fetch_metadata(draft), draft)


def _download_weights(folder: Path, settings: Settings) -> None:
    # The rest is left to the load. It says why a model is refused, and knows the families of a worker_cls.
    if hub.missing_weights(settings) and is_supported(folder, settings):
        hub.fetch_weights(settings, progress=True)


def is_supported(folder: Path, settings: Settings) -> bool:
    """Asked of a child, since the answer takes torch, which this process would then hold for good."""
    command = [sys.executable, "-P", "-m", "bulkhead.models.precheck", str(folder)]
    try:
        subprocess.run(
            command,
            input=msgspec.json.encode(settings),
            capture_output=True,
            timeout=settings.startup_timeout_s,
            check=True,
        )
    except subprocess.SubprocessError:
        return False
    return True
