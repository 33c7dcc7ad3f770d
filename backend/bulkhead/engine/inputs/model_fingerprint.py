"""What a model computes with, in digests that are equal for its copies on any host, device or ranks."""

import json
import os
from collections.abc import Iterable
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from bulkhead.engine.inputs.preprocessor import InputPreprocessor
from bulkhead.engine.inputs.tokenizer import Tokenizer
from bulkhead.errors import BulkheadError
from bulkhead.files import read_bytes
from bulkhead.settings import Settings
from bulkhead.settings.overrides import overridden
from bulkhead.weight_files import MAX_HEADER_BYTES, find_weight_files

DIGEST_BYTES = 8
_SAMPLE_BYTES = 1024
_SAMPLES_PER_TENSOR = 4
_MANY_TENSORS = 4096
"""Past this, as in a mixture of experts, each tensor gives one sample."""
_SAMPLES_PER_PYTORCH_FILE = 1024
_SAVED_WITH = ("_name_or_path", "transformers_version")


class ModelFingerprint(msgspec.Struct, array_like=True):
    weights: bytes = b""
    config: bytes = b""
    tokenizer: bytes = b""

    def __str__(self) -> str:
        return "-".join(part.hex() for part in msgspec.structs.astuple(self))

    def differences(self, other: "ModelFingerprint") -> list[str]:
        return [part for part in self.__struct_fields__ if getattr(self, part) != getattr(other, part)]


class _Span(NamedTuple):
    label: str
    start: int
    end: int


def digest_of(value: object) -> bytes:
    return blake2b(msgspec.msgpack.encode(value, order="sorted"), digest_size=DIGEST_BYTES).digest()


def weights_digest(folder: Path, load_format: str) -> bytes:
    """Of samples, since reading all would double the time to load. How files divide tensors is left out."""
    if load_format == "dummy":
        return digest_of(load_format)
    digests = []
    try:
        files = {path: _spans(path) for path in find_weight_files(folder, load_format)[1]}
        each = _SAMPLES_PER_TENSOR if sum(map(len, files.values())) <= _MANY_TENSORS else 1
        for path, spans in files.items():
            count = each if path.suffix == ".safetensors" else _SAMPLES_PER_PYTORCH_FILE
            with path.open("rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
                digests += [digest_of([span.label, *_samples(file.fileno(), span, count)]) for span in spans]
    except (BulkheadError, OSError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError):
        # The ranks say what is wrong with the files. Should they load them, no copy is known to be equal.
        return os.urandom(DIGEST_BYTES)
    return digest_of(sorted(digests))


def _spans(path: Path) -> list[_Span]:
    """Of each tensor. Only torch can tell where they lie in its own format, so such a file is one span."""
    if not path.is_file():
        raise FileNotFoundError
    if path.suffix != ".safetensors":
        return [_Span("", 0, path.stat().st_size)]
    with path.open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)
        header = dict(json.loads(file.read(length)))
    header.pop("__metadata__", None)
    return [
        _Span(f"{name} {of['dtype']} {of['shape']}", *(8 + length + at for at in of["data_offsets"]))
        for name, of in header.items()
    ]


def _samples(file: int, span: _Span, count: int) -> Iterable[bytes]:
    """From the middles of equal parts. The ends of a tensor are often padding."""
    size = span.end - span.start
    if size <= count * _SAMPLE_BYTES:
        return [os.pread(file, size, span.start)]
    middles = (span.start + size * (2 * part + 1) // (2 * count) for part in range(count))
    return (os.pread(file, _SAMPLE_BYTES, middle - _SAMPLE_BYTES // 2) for middle in middles)


def config_digest(
    config_json: str, settings: Settings, folder: Path, preprocessor: InputPreprocessor, max_model_len: int
) -> bytes:
    config = _without_origin(overridden(json.loads(config_json), settings.config_changes))
    text, traits = json.dumps(config, sort_keys=True), preprocessor.chat_traits
    images = [folder / "preprocessor_config.json", folder / "processor_config.json"]
    return digest_of(
        [
            text,
            None if "quantization_config" in config else settings.quantization,
            # The length decides which of LongRoPE's two sets of factors applies.
            max_model_len if "short_factor" in text else None,
            sorted(preprocessor.eos_ids),
            traits.reasoning_format,
            traits.separates_reasoning,
            json.dumps(settings.mm_processor_kwargs or {}, sort_keys=True),
            [read_bytes(path) for path in images if preprocessor.images and path.is_file()],
        ]
    )


def _without_origin(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in _SAVED_WITH}
    return {key: _without_origin(value) if isinstance(value, dict) else value for key, value in kept.items()}


def tokenizer_digest(tokenizer: Tokenizer | None, preprocessor: InputPreprocessor) -> bytes:
    if not tokenizer:
        return digest_of(None)
    return digest_of(
        [
            tokenizer.files.vocabulary_digest,
            sorted(tokenizer.added.items()),
            sorted(tokenizer.special_ids),
            tokenizer.files.named_tokens,
            tokenizer.encode(""),
            preprocessor.chat_templates,
        ]
    )
