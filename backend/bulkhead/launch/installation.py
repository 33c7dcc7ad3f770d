"""Finding a tritonserver, and what it needs in order to run this environment's Python."""

import os
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from importlib import metadata, util
from pathlib import Path

from bulkhead.errors import NotFound, Unsupported

NVIDIA_IMAGE_BINARY = Path("/opt/tritonserver/bin/tritonserver")
_STUB = "triton_python_backend_stub"


@dataclass(frozen=True)
class Installation:
    binary: Path
    backends: Path
    stub: Path
    """The program in which Triton runs a Python model."""
    libraries: Path | None = None

    def copy_backends(self, target: Path) -> None:
        """Fill a new backend directory with the server's own backends."""
        # Copies, since Triton refuses a Python-based backend whose library lies outside the directory.
        shutil.copytree(self.backends / "python", target / "python")
        shutil.copy(self.stub, target / "python" / _STUB)
        for backend in self.backends.iterdir():
            if backend.name != "python":
                (target / backend.name).symlink_to(backend)

    def environment(self) -> dict[str, str]:
        """The stub takes its packages from the first Python on PATH, and needs a shared libpython."""
        return {
            **os.environ,
            "PATH": _prepend("PATH", Path(sys.executable).parent),
            "LD_LIBRARY_PATH": _prepend("LD_LIBRARY_PATH", self.libraries, _libpython_folder()),
        }


def find_tritonserver() -> Installation:
    """The one on PATH, else the one in NVIDIA's image, else the one from the `server` extra."""
    for candidate in (shutil.which("tritonserver"), NVIDIA_IMAGE_BINARY):
        if candidate and Path(candidate).is_file():
            binary = Path(candidate).resolve()
            backends = binary.parent.parent / "backends"
            if (backends / "python" / _STUB).is_file():
                return Installation(binary, backends, backends / "python" / _STUB)
    return _from_wheel()


def _from_wheel() -> Installation:
    package = util.find_spec("pytriton")
    if package is None or not package.submodule_search_locations:
        raise NotFound(
            "found no tritonserver with a Python backend on PATH or in /opt/tritonserver; "
            "get one with: pip install 'triton-bulkhead[server]'"
        )
    root = Path(package.submodule_search_locations[0]) / "tritonserver"
    python = sysconfig.get_python_version()
    stub = root / "python_backend_stubs" / python / _STUB
    if not stub.is_file():
        raise Unsupported(
            f"the tritonserver of the server extra cannot run Python {python}; use 3.11 to 3.13"
        )
    if not (numpy := metadata.version("numpy")).startswith("1."):
        raise Unsupported(
            f"the tritonserver of the server extra crashes under numpy {numpy}; run: pip install 'numpy<2'"
        )
    libraries = root.parent.parent / "nvidia_pytriton.libs"
    return Installation(root / "bin" / "tritonserver", root / "backends", stub, libraries)


def _libpython_folder() -> Path | None:
    # A relocated interpreter still reports the LIBDIR that it was built for.
    name = f"libpython{sysconfig.get_python_version()}.so.1.0"
    folders = (Path(sysconfig.get_config_var("LIBDIR") or "/"), Path(sys.base_prefix) / "lib")
    return next((folder for folder in folders if (folder / name).exists()), None)


def _prepend(variable: str, *folders: Path | None) -> str:
    return os.pathsep.join(str(part) for part in (*folders, os.environ.get(variable)) if part)
