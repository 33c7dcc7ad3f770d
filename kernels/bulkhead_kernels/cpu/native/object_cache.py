"""Object code on disk. The cache only saves time: no fault in it is an error."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = 32


def _folder() -> Path:
    if chosen := os.environ.get("BULKHEAD_CACHE_DIR"):
        return Path(chosen) / "cpu-kernels"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bulkhead" / "cpu-kernels"


def _digest(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def read(name: str) -> bytes | None:
    try:
        with (_folder() / name).open("rb") as file:
            # This will be executed, so another user of a shared folder must not be able to supply it.
            if os.fstat(file.fileno()).st_uid not in (0, os.geteuid()):
                return None
            digest, code = file.read(_DIGEST_BYTES), file.read()
    except (OSError, RuntimeError):
        return None
    return code if digest == _digest(name, code) else None


def write(name: str, code: bytes) -> None:
    # RuntimeError is how Path.home() says that the user has none.
    with contextlib.suppress(OSError, RuntimeError):
        folder = _folder()
        folder.mkdir(parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=folder, suffix=".part")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_digest(name, code) + code)
            os.chmod(draft, 0o644)
            os.replace(draft, folder / name)
        finally:
            Path(draft).unlink(missing_ok=True)
