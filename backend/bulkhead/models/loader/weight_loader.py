"""Gives each of a rank's weights its memory, and notes how to fill it from the checkpoint."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor

from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.files import path_text
from bulkhead.models.loader import kv_scales, stacks, tensor_files
from bulkhead.models.loader.checkpoint import Checkpoint, release_noise
from bulkhead.models.loader.quantization.layouts import quantized_reader
from bulkhead.models.loader.quantization.rounding import RoundingReader
from bulkhead.models.loader.quantization.schemes import INT4, INT8, INT8_HEAD, INT16, Scheme
from bulkhead.models.loader.readers import Columns, MatrixReader, PlainReader
from bulkhead.models.loader.stacks import Member, MemberCheckpoint
from bulkhead.models.protocol import Tick
from bulkhead.settings import Settings
from bulkhead_kernels.interface import ArgmaxIndex, Kernels
from bulkhead_kernels.operands import PLAIN_DTYPES, Allocate, Encoding, Matrix, WeightSpec

# Loading holds a few copies of one piece beside the final weights, and nothing else.
_PIECE_ELEMENTS = 1 << 19
# A piece of a transposed stack is a short run in each stored row, and a system call for each.
_TRANSPOSED_PIECE_ELEMENTS = 1 << 23
_ENCODINGS = {dtype: cast(Encoding, name) for name, dtype in PLAIN_DTYPES.items()}
_QUANTIZED = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv")


class WeightRole(Enum):
    """What a matrix is for, which decides whether it is quantized at load."""

    PLAIN = auto()
    """Embeddings, routers and the like, which never are."""
    LINEAR = auto()
    EXPERT = auto()
    HEAD = auto()


@dataclass(frozen=True)
class WeightSlice:
    """What a rank holds of one stored matrix."""

    module: str
    """Without the checkpoint's prefix."""
    shape: tuple[int, int]
    """The whole module's outputs and inputs."""
    rows: tuple[range, ...]
    """Each may have a step."""
    columns: range
    member: Member | None = None
    """Its place, if the module is a stack of matrices."""

    @classmethod
    def of_rows(cls, module: str, shape: tuple[int, int], rows: range) -> Self:
        return cls(module, shape, (rows,), range(shape[1]))

    @property
    def outputs(self) -> int:
        return sum(map(len, self.rows))


class StoredSlice(NamedTuple):
    piece: WeightSlice
    reader: MatrixReader


@dataclass(frozen=True)
class Gemm:
    """The weights of one call of the `linear` kernel."""

    matrix: Matrix
    bias: Tensor | None = None
    order: Tensor | None = None
    """The input that each of the matrix's columns takes, where quantization has rearranged them."""


def keeps_stored_types(kernels: Kernels) -> bool:
    """On the CPU arithmetic is float32 whatever is stored. Elsewhere everything has the kernels' type."""
    return kernels.device.type == "cpu" and kernels.dtype == torch.float32


def _pieces(rows: range, width: int, member: Member | None = None) -> Iterator[range]:
    elements = _TRANSPOSED_PIECE_ELEMENTS if member and member.transposed else _PIECE_ELEMENTS
    step = max(64, elements // width // 64 * 64)
    return (rows[first : first + step] for first in range(0, len(rows), step))


def _kind(stored: StoredSlice) -> tuple[Encoding, Columns]:
    return stored.reader.encoding, stored.reader.columns


class WeightLoader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        stored_name: Callable[[str], str],
        kernels: Kernels,
        allocate: Allocate,
        settings: Settings,
        stored_scheme: Scheme | None,
        load_scheme: Scheme | None,
    ) -> None:
        # int16 errs less than float16 does, so it is the default wherever it is faster.
        if not load_scheme and settings.dtype == "auto" and kernels.int16_is_faster:
            load_scheme = INT16
        self.kernels = kernels
        self._checkpoint, self._stored_name, self._allocate = checkpoint, stored_name, allocate
        self._settings, self._stored_scheme, self._load_scheme = settings, stored_scheme, load_scheme
        schemes = (stored_scheme, *(stored_scheme.others if stored_scheme else ()), load_scheme)
        self.fp8_activations = any(each and each.fp8_activations for each in schemes)
        """Whether the inputs of fp8 matrices may be rounded to fp8 too."""
        self._rounds_inputs = settings.dtype != "float32" and kernels.int16_is_faster
        self.is_dummy = settings.load_format == "dummy"
        self._loads: list[Callable[[Tick], None]] = []

    def fill(self, tick: Tick) -> None:
        """Read all that has been placed, and tick after each piece."""
        try:
            for load in self._loads:
                load(tick)
        finally:
            tensor_files.release()
            release_noise()

    def has(self, module: str) -> bool:
        return f"{self._stored_name(module)}.weight" in self._checkpoint or self.has_quantized(module)

    def has_quantized(self, module: str) -> bool:
        return any(f"{self._stored_name(module)}.{kind}" in self._checkpoint for kind in _QUANTIZED)

    def stack_shape(self, module: str) -> tuple[int, ...] | None:
        """The shape of a module's stored weights, if it is a stack of matrices."""
        return stacks.stored_shape(self._checkpoint, self._stored_name(module))

    def open(
        self, piece: WeightSlice, role: WeightRole = WeightRole.PLAIN, transposed: bool = False
    ) -> StoredSlice:
        """Find a matrix in the checkpoint, and check its shape. `gemms` or `stack` then places it."""
        reader = self._as_stored(piece, role, transposed)
        if not (isinstance(reader, PlainReader) and (rounding := self._rounding(role))):
            return StoredSlice(piece, reader)
        if rounding.encoding != "int16":
            return StoredSlice(piece, RoundingReader(reader, rounding))
        # The kernels round to int16 as they pack. Asked for by name, it spares a large batch the unpacking.
        is_packed = reader.encoding == "bfloat16" and self._settings.quantization != "int16"
        return StoredSlice(piece, replace(reader, encoding="int12" if is_packed else "int16"))

    def open_convolution(self, module: str, shape: tuple[int, ...]) -> StoredSlice:
        """All of a convolution's weights, as a matrix with a row for each output."""
        outputs, inputs = shape[0], math.prod(shape[1:])
        entry = self._checkpoint.take(f"{self._stored_name(module)}.weight", shape).reshaped(
            (outputs, inputs)
        )
        reader = PlainReader(entry, range(inputs), self.plain_encoding(entry.dtype))
        return StoredSlice(WeightSlice.of_rows(module, (outputs, inputs), range(outputs)), reader)

    def open_parameter(self, name: str, shape: tuple[int, ...], transposed: bool = False) -> StoredSlice:
        """All of a tensor that belongs to no module, as a matrix with a row for each of its last vectors."""
        flat = (math.prod(shape[:-1]), shape[-1])
        entry = self._checkpoint.take(self._stored_name(name), shape).reshaped(flat)
        outputs, inputs = flat[::-1] if transposed else flat
        reader = PlainReader(entry, range(inputs), self.plain_encoding(entry.dtype), transposed)
        return StoredSlice(WeightSlice.of_rows(name, (outputs, inputs), range(outputs)), reader)

    def _source(self, piece: WeightSlice) -> Checkpoint:
        return MemberCheckpoint(self._checkpoint, piece.member) if piece.member else self._checkpoint

    def _as_stored(self, piece: WeightSlice, role: WeightRole, transposed: bool = False) -> MatrixReader:
        checkpoint, name, scheme = self._source(piece), self._stored_name(piece.module), self._stored_scheme
        if scheme and (found := quantized_reader(checkpoint, name, piece.shape, piece.columns, scheme)):
            return found
        entry = checkpoint.take(f"{name}.weight", piece.shape[::-1] if transposed else piece.shape)
        plain = PlainReader(entry, piece.columns, self.plain_encoding(entry.dtype), transposed)
        # Dummy weights stand for the quantized checkpoint.
        if scheme and self.is_dummy and role is not WeightRole.PLAIN:
            declared = scheme.declared_for(name, is_head=role is WeightRole.HEAD)
            return RoundingReader(plain, declared) if declared else plain
        return plain

    def plain_encoding(self, stored: torch.dtype) -> Encoding:
        if not keeps_stored_types(self.kernels):
            return _ENCODINGS[self.kernels.dtype]
        if stored.itemsize == 2:
            return _ENCODINGS[stored]
        return "float32" if self._settings.dtype == "auto" else self._settings.dtype

    def _rounding(self, role: WeightRole) -> Scheme | None:
        if role is WeightRole.PLAIN:
            return None
        scheme = self._load_scheme
        if role is WeightRole.HEAD and (scheme is INT4 or (scheme is INT8 and self._rounds_inputs)):
            return INT8_HEAD
        # As in vLLM: an fp8 head costs much perplexity, and does not speed up prefill.
        if (
            scheme
            and scheme.encoding == "fp8"
            and role is WeightRole.HEAD
            and not keeps_stored_types(self.kernels)
        ):
            return None
        return scheme

    def vector(self, module: str, parameter: str, size: int, offset: float = 0.0) -> Tensor:
        """All of a stored vector, plus `offset`, in float32."""
        entry = self._checkpoint.take(f"{self._stored_name(module)}.{parameter}", (size,))
        out = self._allocate((size,), torch.float32)
        self._copy(out, lambda: entry.whole()[0].float() + offset)
        return out

    def parameter(
        self, name: str, shape: tuple[int, ...], convert: Callable[[Tensor], Tensor] = lambda whole: whole
    ) -> Tensor:
        """What `convert` makes of a small stored tensor in float32, such as this rank's part of it."""
        entry = self._checkpoint.take(self._stored_name(name), shape)
        # Not on the meta device, where arithmetic imports torch's compiler and so takes seconds.
        out = self._allocate(tuple(convert(torch.zeros(shape, device="cpu")).shape), torch.float32)
        self._copy(out, lambda: convert(entry.whole().float().reshape(shape)))
        return out

    def constant(self, values: Tensor) -> Tensor:
        """Numbers that no checkpoint holds, in float32."""
        out = self._allocate(tuple(values.shape), torch.float32)
        self._copy(out, lambda: values)
        return out

    def kv_scales(self, projections: Sequence[str], kv_heads: int) -> Tensor | None:
        """`KVCache.scales` for the layer with these modules, where the checkpoint has them."""
        if self._settings.kv_cache_dtype != "fp8":
            return None
        entries = kv_scales.find(self._checkpoint, list(map(self._stored_name, projections)), kv_heads)
        if not entries:
            return None
        out = self._allocate((2,), torch.float32)
        self._copy(out, lambda: torch.tensor(list(map(kv_scales.read, entries))))
        return out

    def gemms(self, parts: Sequence[StoredSlice], bias: bool = False, adds_bias: bool = True) -> list[Gemm]:
        """Slices side by side are one GEMM, unless they are quantized differently.

        Where ranks sum their results, only one `adds_bias`.
        """
        gemms = []
        for (_, columns), alike in itertools.groupby(parts, _kind):
            members = list(alike)
            matrix, order = self.stack_of(1, [members].__getitem__), None
            if columns.order:
                order = self._allocate((columns.count,), torch.int32)
                self._copy(order, functools.partial(torch.tensor, columns.order))
            gemms.append(Gemm(matrix, self.bias(members, bias, adds_bias), order))
        return gemms

    def bias(self, parts: Sequence[StoredSlice], expected: bool, wanted: bool) -> Tensor | None:
        """The slices' biases, one after the other. Those that are not `wanted` are only checked."""
        if not expected:
            for piece, _ in parts:
                self.expect_no_bias(piece)
            return None
        entries = [
            (self._source(piece).take(f"{self._stored_name(piece.module)}.bias", piece.shape[:1]), rows)
            for piece, _ in parts
            for rows in piece.rows
        ]
        if not wanted:
            return None

        def read() -> Tensor:
            spans = ((entry.read(range(1), range(at.start, at[-1] + 1)), at) for entry, at in entries if at)
            return torch.cat([span[0, :: at.step].float() for span, at in spans])

        out = self._allocate((sum(len(rows) for _, rows in entries),), self.kernels.dtype)
        self._copy(out, read)
        return out

    def expect_no_bias(self, piece: WeightSlice) -> None:
        """Some quantizers give every module a bias of zeros."""
        checkpoint, name = self._source(piece), f"{self._stored_name(piece.module)}.bias"
        if not self._stored_scheme or name not in checkpoint:
            return
        entry = checkpoint.take(name, piece.shape[:1])

        def check(tick: Tick) -> None:
            if entry.whole().any():
                raise InvalidArgument(
                    f"{path_text(entry.path)}: the weight {entry.name} is surplus; the model in config.json "
                    "has no bias there, and this one is not zero"
                )

        self._loads.append(check)

    def stack(self, members: Sequence[Sequence[StoredSlice]]) -> Matrix:
        """Experts, or one embedding: their kernels take one encoding, with the inputs in their own order."""
        for stored in itertools.chain(*members):
            if _kind(stored) != _kind(members[0][0]) or stored.reader.columns.order:
                name = self._stored_name(stored.piece.module)
                raise Unsupported(
                    f"the quantization of {name} is not supported; a layer's "
                    "experts must be quantized alike, and neither they nor tables in activation order"
                )
        return self.stack_of(len(members), members.__getitem__)

    def stack_of(self, count: int, parts_of: Callable[[int], Sequence[StoredSlice]]) -> Matrix:
        """A matrix for each member, whose slices lie one below the other. All must be like the first."""
        model = parts_of(0)
        encoding, columns = _kind(model[0])
        outputs = sum(piece.outputs for piece, _ in model)
        spec = WeightSpec(
            outputs, columns.count, encoding, columns.group, count, self._rounds_inputs, columns.short_scales
        )
        matrix = self.kernels.matrix(spec, self._allocate)

        def load(tick: Tick) -> None:
            for member in range(count):
                first = 0
                for piece, reader in parts_of(member):
                    for span in piece.rows:
                        for rows in _pieces(span, columns.count, piece.member):
                            self.kernels.pack(matrix, reader.read_strided(rows), first, member)
                            first += len(rows)
                            tick()

        self._loads.append(load)
        return matrix

    def dequantized_stack(self, piece: WeightSlice, transposed: bool = False) -> Matrix:
        """A plain matrix for each of the slice's ranges of rows, or with `transposed` its transpose.

        A transposed matrix cannot stay quantized, since its groups would lie along its outputs.
        """
        reader = self._as_stored(piece, WeightRole.LINEAR)
        is_plain = reader.encoding in PLAIN_DTYPES
        encoding = reader.encoding if is_plain else self.plain_encoding(torch.float32)
        outputs, inputs = (len(piece.rows[0]), len(piece.columns))[:: -1 if transposed else 1]
        spec = WeightSpec(outputs, inputs, encoding, stack=len(piece.rows))
        matrix = self.kernels.matrix(spec, self._allocate)
        self.expect_no_bias(piece)

        def load(tick: Tick) -> None:
            for member, rows in enumerate(piece.rows):
                block = reader.columns.expand(reader.read_strided(rows), len(piece.columns))
                self.kernels.pack(matrix, block.T if transposed else block, 0, member)
                tick()

        self._loads.append(load)
        return matrix

    def argmax_index(self, matrix: Matrix) -> ArgmaxIndex | None:
        argmax_index = self.kernels.argmax_index(matrix, self._allocate)
        if argmax_index:
            self._loads.append(lambda tick: argmax_index.fill())
        return argmax_index

    def expect_copy(self, original: WeightSlice, module: str) -> None:
        """A tied head that is stored all the same must equal the embedding."""
        first, second = (
            self._checkpoint.take(f"{self._stored_name(name)}.weight", original.shape)
            for name in (original.module, module)
        )

        def check(tick: Tick) -> None:
            for rows in _pieces(original.rows[0], len(original.columns)):
                values = first.read(rows, original.columns)
                if not torch.equal(values, second.read(rows, original.columns).to(values.dtype)):
                    raise InvalidArgument(
                        f"{path_text(second.path)}: {second.name} differs from {first.name}, but config.json "
                        "ties them; set tie_word_embeddings to false"
                    )
                tick()

        self._loads.append(check)

    def _copy(self, out: Tensor, read: Callable[[], Tensor]) -> None:
        def load(tick: Tick) -> None:
            out.copy_(read())
            tick()

        self._loads.append(load)
