"""Installed libraries against the ranges in this package's metadata.

A version outside its range may well work, so it is never refused: it gets a warning, and explains a failure.
"""

import re
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from bulkhead.errors import BulkheadError, Unsupported

EXTRAS = ("bench", "client", "openai", "otel", "ray", "server", "transformers")
_DISTRIBUTION = "triton-bulkhead"
_MODULES = {"grpcio": "grpc", "pillow": "PIL"}
_CHANGED_API = (AttributeError, ImportError, TypeError)


class VersionMismatch(NamedTuple):
    name: str
    version: str
    needed: str

    @property
    def detail(self) -> str:
        return f"{self.name} {self.version} is installed, but Bulkhead needs {self.needed}"

    @property
    def remedy(self) -> str:
        return f"run: pip install '{self.name}{self.needed}'"

    def __str__(self) -> str:
        return f"{self.detail}; {self.remedy}"


def find_mismatches(extras: Collection[str] = ()) -> list[VersionMismatch]:
    """Among the base libraries and those of `extras`. A source tree that is not installed has no ranges."""
    # Every process imports this module, and most never come here.
    from importlib import metadata

    try:
        declared = metadata.requires(_DISTRIBUTION) or []
    except metadata.PackageNotFoundError:
        return []

    from packaging.requirements import Requirement
    from packaging.version import InvalidVersion, Version

    found = {}
    for wanted in map(Requirement, declared):
        if wanted.marker and not any(wanted.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            continue
        try:
            version = metadata.version(wanted.name)
            # A vendor's build, such as NVIDIA's torch 2.11.0a0+1234, counts as its release.
            release = Version(version or "").base_version
        except (metadata.PackageNotFoundError, InvalidVersion):
            continue
        if release not in wanted.specifier:
            lowest_first = sorted(map(str, wanted.specifier), reverse=True)
            found[wanted.name] = VersionMismatch(wanted.name, version, ",".join(lowest_first))
    return list(found.values())


def blame_library(error: BaseException) -> Unsupported | None:
    """The error to report in place of one that comes from the API of a library of the wrong version.

    Code that reads a file takes whatever its library raises for a fault of the file, so the causes count too.
    """
    for cause in _causes(error):
        if isinstance(cause, _CHANGED_API):
            trace = "".join(traceback.format_exception(cause, chain=False))
            for mismatch in find_mismatches(EXTRAS):
                if re.search(rf"\b{re.escape(_MODULES.get(mismatch.name, mismatch.name))}\b", trace):
                    summary = str(cause).partition("\n")[0][:200]
                    return Unsupported(f"{mismatch} ({type(cause).__name__}: {summary})")
    return None


@contextmanager
def explaining_failure() -> Iterator[None]:
    """Around a load. A failure that is not traced to a library keeps its type, and lists the mismatches."""
    try:
        yield
    except Exception as error:
        if blamed := blame_library(error):
            raise blamed from error
        for mismatch in find_mismatches():
            hint = f"This may be why: {mismatch}"
            if not isinstance(error, BulkheadError):
                error.add_note(hint)
            elif str(mismatch) not in error.reason:
                error.reason = f"{error.reason.rstrip('.')}. {hint}"
                error.args = (error.reason,)
        raise


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those during whose handling it was raised."""
    while error is not None:
        yield error
        error = error.__context__
