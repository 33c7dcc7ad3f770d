"""Where weights come from: a folder's files, held strictly to the model, or a random stand-in."""

import functools
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from bulkhead import files
from bulkhead.errors import InvalidArgument
from bulkhead.models.loader.manifest import read_manifest, write_manifest
from bulkhead.models.loader.tensor_files import StoredTensor, list_tensors, type_name
from bulkhead.weight_files import find_weight_files

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class Checkpoint(ABC):
    @abstractmethod
    def find(self, name: str) -> StoredTensor | None:
        """Look at a tensor without taking it."""

    def __contains__(self, name: str) -> bool:
        return self.find(name) is not None

    @abstractmethod
    def has_prefix(self, prefix: str) -> bool:
        """Whether any tensor's name starts so."""

    @abstractmethod
    def take(
        self, name: str, *shapes: tuple[int, ...], dtypes: Collection[torch.dtype] = FLOATS
    ) -> StoredTensor:
        """The tensor, which must be there with one of these shapes and types."""

    @abstractmethod
    def refuse_surplus(self, unused: str) -> None:
        """Raise if a tensor was not taken, unless its name matches this pattern."""

    def manifest(self) -> bytes:
        return b""

    def add_folder(self, folder: str) -> None:  # noqa: B027
        """Take in the weights in a subfolder, as `folder/name`. None of them counts as surplus."""


class StoredCheckpoint(Checkpoint):
    def __init__(self, folder: Path, load_format: str, manifest: bytes = b"") -> None:
        self._entries: dict[str, StoredTensor] = {}
        self._taken: set[str] = set()
        self._folder = None if manifest else folder
        if manifest:
            self._listing, self._entries = folder, read_manifest(manifest, folder)
            return
        self._listing, paths = find_weight_files(folder, load_format)
        for path in paths:
            for entry in map(_in_new_spelling, list_tensors(path)):
                if (other := self._entries.setdefault(entry.name, entry)) is not entry:
                    raise InvalidArgument(
                        f"{files.path_text(path)}: the weight {entry.name[:200]!r} is also in "
                        f"{files.path_text(other.path.name)}; fetch the checkpoint again"
                    )

    def add_folder(self, folder: str) -> None:
        for path in (
            find_weight_files(self._folder / files.to_path(folder), "auto")[1] if self._folder else ()
        ):
            for entry in list_tensors(path):
                self._entries[f"{folder}/{entry.name}"] = replace(entry, name=f"{folder}/{entry.name}")
        self._taken.update(name for name in self._entries if name.startswith(f"{folder}/"))

    def find(self, name: str) -> StoredTensor | None:
        return self._entries.get(name)

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._entries)

    def manifest(self) -> bytes:
        return write_manifest(self._entries.values())

    def take(
        self, name: str, *shapes: tuple[int, ...], dtypes: Collection[torch.dtype] = FLOATS
    ) -> StoredTensor:
        if name not in self._entries:
            raise InvalidArgument(
                f"{files.path_text(self._listing)}: the weight {name} is missing; config.json calls for it"
            )
        entry = self._entries[name]
        subject = f"{files.path_text(entry.path)}: the weight {name}"
        if entry.shape not in shapes:
            raise InvalidArgument(
                f"{subject} has shape {list(entry.shape[:8])}, and config.json calls for {list(shapes[0])}"
            )
        if entry.dtype not in dtypes:
            raise InvalidArgument(
                f"{subject} is {type_name(entry.dtype)}, and config.json calls for "
                + " or ".join(map(type_name, dtypes))
            )
        self._taken.add(name)
        return entry

    def refuse_surplus(self, unused: str) -> None:
        surplus = [
            name for name in self._entries if name not in self._taken and not re.fullmatch(unused, name)
        ]
        if surplus:
            others = f" (nor for {len(surplus) - 1:,} more)" if len(surplus) > 1 else ""
            raise InvalidArgument(
                f"{files.path_text(self._entries[surplus[0]].path)}: the weight {surplus[0][:200]!r} is "
                f"surplus; the model in config.json has no place for it{others}"
            )


def _in_new_spelling(entry: StoredTensor) -> StoredTensor:
    """Checkpoints that came from TensorFlow call a norm's weight gamma, and its bias beta."""
    for old, new in (("LayerNorm.gamma", "LayerNorm.weight"), ("LayerNorm.beta", "LayerNorm.bias")):
        if entry.name.endswith(old):
            return replace(entry, name=entry.name.removesuffix(old) + new)
    return entry


_NOISE_OFFSETS = 1_000_003


@functools.cache
def _noise(width: int) -> Tensor:
    return torch.randn(_NOISE_OFFSETS + width, generator=torch.Generator().manual_seed(0))


def release_noise() -> None:
    _noise.cache_clear()


@dataclass(frozen=True)
class _Random(StoredTensor):
    """Each row is a window on one run of noise: quick to make, and the same however ranks divide it."""

    def read(self, rows: range, columns: range) -> Tensor:
        if len(self.shape) == 1:
            return torch.full((1, len(columns)), float(self.name.endswith((".weight", "scale", "scalar"))))
        row = torch.arange(rows.start, rows.stop)
        starts = (zlib.crc32(self.name.encode()) + row * 618_041) % _NOISE_OFFSETS + columns.start
        windows = _noise(self.width).unfold(0, len(columns), 1)
        return windows.index_select(0, starts).mul_(self.width**-0.5).to(self.dtype)


class RandomCheckpoint(Checkpoint):
    """Has every plain weight that is asked of it, and lists none."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def find(self, name: str) -> StoredTensor | None:
        return None

    def has_prefix(self, prefix: str) -> bool:
        return False

    def take(
        self, name: str, *shapes: tuple[int, ...], dtypes: Collection[torch.dtype] = FLOATS
    ) -> StoredTensor:
        return _Random(name, Path(), self._dtype, shapes[0])

    def refuse_surplus(self, unused: str) -> None:
        return
