"""Tensors in safetensors and PyTorch files, read a piece at a time.

Pieces are read, not mapped: mapped pages would count against the rank until the whole file was done,
and a file that shrank would kill it with SIGBUS.
"""

import contextlib
import functools
import json
import math
import os
import struct
import zipfile
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from bulkhead import values
from bulkhead.errors import InvalidArgument, NotFound
from bulkhead.files import path_text
from bulkhead.weight_files import MAX_HEADER_BYTES

_ZIP_HEADER = struct.Struct("<26xHH")
"""A member's local header, which ends with the lengths of the two fields that follow it."""
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class StoredTensor(ABC):
    """A stored tensor, seen as a matrix: a vector is one row, and a scalar one element."""

    name: str
    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    @abstractmethod
    def read(self, rows: range, columns: range) -> Tensor: ...

    def whole(self) -> Tensor:
        return self.read(range(math.prod(self.shape[:-1])), range(self.width))

    def reshaped(self, shape: tuple[int, ...]) -> "StoredTensor":
        """The same elements. Only a tensor of more than two dimensions can take another shape."""
        return replace(self, shape=shape)


@dataclass(frozen=True)
class _InFile(StoredTensor):
    offset: int
    strides: tuple[int, int] | None = None
    """None if it is contiguous."""

    def read(self, rows: range, columns: range) -> Tensor:
        down, across = self.strides or (self.width, 1)
        if not rows or not columns:
            return torch.empty(len(rows), len(columns), dtype=self.dtype)
        first, run = rows.start * down + columns.start * across, (len(columns) - 1) * across + 1
        if across == 1 and run < down:
            return self._runs([first + row * down for row in range(len(rows))], run)
        span = self._runs([first], (len(rows) - 1) * down + run)
        return span.as_strided((len(rows), len(columns)), (down, across))

    def _runs(self, starts: list[int], length: int) -> Tensor:
        out = torch.empty(len(starts), length, dtype=self.dtype)
        target, size = out.view(torch.uint8).flatten().numpy().data, self.dtype.itemsize
        try:
            with self.path.open("rb", buffering=0) as file:
                for index, start in enumerate(starts):
                    left = target[index * length * size : (index + 1) * length * size]
                    at = self.offset + start * size
                    while left:
                        if not (count := os.preadv(file.fileno(), [left], at)):
                            raise _broken(self.path, f"it ends within {self.name}")
                        left, at = left[count:], at + count
        except OSError as error:
            raise InvalidArgument(f"{path_text(self.path)} cannot be read: {error.strerror}") from None
        return out


@dataclass(frozen=True)
class _InMemory(StoredTensor):
    """From PyTorch's format of before 2020, or a compressed archive: these load only a file at a time."""

    def read(self, rows: range, columns: range) -> Tensor:
        matrix = _last_loaded(self.path)[self.name].reshape(-1, self.width)
        return matrix[rows.start : rows.stop, columns.start : columns.stop]


def _broken(path: Path, why: str) -> InvalidArgument:
    return InvalidArgument(f"{path_text(path)} is damaged or incomplete: {why}; fetch it again")


def _unpickle(path: Path, mmap: bool) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file:
            # Mapping needs a name, and torch takes none that is not valid UTF-8.
            name = f"/proc/self/fd/{file.fileno()}"
            tensors = torch.load(name, map_location="cpu", mmap=mmap, weights_only=True)
    except Exception as error:
        # The kinds vary with the damage, and torch's own text advises loading the file unsafely.
        raise InvalidArgument(
            f"{path_text(path)} is damaged, or holds more than tensors and is not safe to load "
            f"({type(error).__name__}); fetch it again or convert it to safetensors"
        ) from None
    if not isinstance(tensors, dict) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) and tensor.layout == torch.strided
        for name, tensor in tensors.items()
    ):
        raise InvalidArgument(f"{path_text(path)} must hold tensors by name and nothing else")
    return tensors


@functools.lru_cache(maxsize=1)
def _last_loaded(path: Path) -> dict[str, Tensor]:
    return _unpickle(path, mmap=False)


def release() -> None:
    """Drop the file that had to be loaded whole, if there is one."""
    _last_loaded.cache_clear()


def _list_pytorch(path: Path) -> list[StoredTensor]:
    """The file is mapped only to see where its tensors lie, which touches none of their pages."""
    members = _uncompressed_storages(path)
    tensors = _unpickle(path, mmap=bool(members))
    storages = [tensor.untyped_storage() for tensor in tensors.values() if tensor.numel()]
    mapped = {storage.data_ptr(): storage.nbytes() for storage in storages}
    base = min(mapped, default=0) - min(members, default=0)
    in_file = {address - base: size for address, size in mapped.items()} == members
    entries: list[StoredTensor] = []
    for name, tensor in tensors.items():
        head = (name, path, tensor.dtype, tuple(tensor.shape))
        if in_file and tensor.ndim <= 2:
            down, across = (0, 1, *tensor.stride())[-2:]
            entries.append(_InFile(*head, tensor.data_ptr() - base, (down, across)))
        else:
            entries.append(_InMemory(*head))
    return entries


def _uncompressed_storages(path: Path) -> dict[int, int]:
    """Where each lies in a zip archive, and its size. Empty if any is compressed, or for any other file."""
    members = {}
    with path.open("rb") as file, contextlib.suppress(zipfile.BadZipFile, ValueError, struct.error):
        for member in zipfile.ZipFile(file).infolist():
            if not member.file_size or member.filename.split("/")[1:-1] != ["data"]:
                continue
            if member.compress_type != zipfile.ZIP_STORED:
                return {}
            file.seek(member.header_offset)
            variable = sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
            members[member.header_offset + _ZIP_HEADER.size + variable] = member.file_size
    return members


def _list_safetensors(path: Path) -> list[StoredTensor]:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(8)
        length = int.from_bytes(start, "little")
        if start == b"version ":
            raise InvalidArgument(
                f"{path_text(path)} is a Git LFS pointer, not the weights; run git lfs pull"
            )
        if not 2 <= length <= min(size - 8, MAX_HEADER_BYTES):
            raise _broken(path, "it has no safetensors header")
        text = file.read(length)
    entries: list[StoredTensor] = []
    try:
        for name, about in json.loads(text).items():
            if name == "__metadata__":
                continue
            if about["dtype"] not in _DTYPES:
                raise _broken(path, f"{values.show(name)} has the unknown type {values.show(about['dtype'])}")
            dtype, shape, (first, end) = _DTYPES[about["dtype"]], tuple(about["shape"]), about["data_offsets"]
            if any(type(number) is not int or number < 0 for number in (*shape, first, end)):
                raise ValueError
            if end - first != math.prod(shape) * dtype.itemsize or 8 + length + end > size:
                raise _broken(path, f"the data of {values.show(name)} is not all there")
            entries.append(_InFile(name, path, dtype, shape, 8 + length + first))
    except InvalidArgument:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise _broken(path, "its header is not valid") from None
    return entries


def list_tensors(path: Path) -> list[StoredTensor]:
    if not path.is_file():
        raise NotFound(f"{path_text(path)} does not exist, and the checkpoint's index names it")
    try:
        return _list_safetensors(path) if path.suffix == ".safetensors" else _list_pytorch(path)
    except OSError as error:
        raise InvalidArgument(f"{path_text(path)} cannot be read: {error.strerror}") from None
