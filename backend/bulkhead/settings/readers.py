"""Readers of the values that only settings have. The general ones are in `bulkhead.values`."""

import logging
import os
import re
from fractions import Fraction

from bulkhead import values
from bulkhead.errors import Unsupported
from bulkhead.files import path_text
from bulkhead.limits import MAX_LOGPROBS
from bulkhead.values import INT64_MAX, Reader, integer, number

log = logging.getLogger("bulkhead")

_SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_SHORT_FORM = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?([kKmMgG])")

seconds = number(0, 1e6, above=True)


def name(key: str, value: object) -> str:
    if isinstance(value, str | os.PathLike):
        try:
            value = path_text(value).strip()
        except UnicodeError:
            raise values.wrong(key, "valid Unicode", value) from None
        if "\0" in value:
            raise values.wrong(key, "free of null characters", value)
    return values.text(4096)(key, value)


def lowercase_name(key: str, value: object) -> str:
    return name(key, value).lower()


def token_count(key: str, value: object) -> int:
    return integer(1)(key, _expand_suffix(value))


def byte_count(key: str, value: object) -> int:
    return integer(1, INT64_MAX)(key, _expand_suffix(value))


def _expand_suffix(value: object) -> object:
    """vLLM's short forms of a number: 8k is 8,000 and 8K is 8,192."""
    if isinstance(value, str) and (found := _SHORT_FORM.fullmatch(value.strip())):
        return int(Fraction(found[1]) * _SUFFIXES[found[2]])
    return value


def model_length(key: str, value: object) -> int | None:
    if (value.strip().lower() if isinstance(value, str) else value) in (-1, "-1", "auto"):
        return None
    if (length := token_count(key, value)) < 2:
        raise values.wrong(key, "at least 2, for a prompt and an answer", value)
    return length


def device(key: str, value: object) -> str:
    found = lowercase_name(key, value)
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", found):
        raise values.wrong(key, "auto, cpu, cuda or cuda:N", value)
    return found


def gpu_numbers(key: str, value: object) -> tuple[int, ...]:
    """A list, one number, or text such as 6,7."""
    listed = value.strip("[] ").split(",") if isinstance(value, str) else value
    return tuple(dict.fromkeys(values.several(integer(0, 999), 64)(key, listed)))


def block_size(low: int, high: int) -> Reader:
    """A reader of powers of two. vLLM takes sizes below `low`, so those are raised and not refused."""

    def read(key: str, value: object) -> int:
        size = integer(1, high)(key, value)
        if size.bit_count() != 1:
            raise values.wrong(key, "a power of two", value)
        if size < low:
            log.info("%s is raised to %d, the least that the kernels take", key, low)
        return max(size, low)

    return read


def worker_class(key: str, value: object) -> str | None:
    found = name(key, value)
    if found == "auto":
        return None
    where, _, cls = found.rpartition(":" if ":" in found else ".")
    if where.startswith("vllm."):
        raise Unsupported(f"{key} names one of vLLM's workers; remove it")
    if not where or not cls.isidentifier() or found.endswith(".py"):
        raise values.wrong(key, "module:Class or path/to/file.py:Class", value)
    return f"{where}:{cls}"


def logprob_count(key: str, value: object) -> int:
    found = integer(-1)(key, value)
    return MAX_LOGPROBS if found == -1 else min(found, MAX_LOGPROBS)
