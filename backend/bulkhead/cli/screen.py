"""Text and tables on stdout, with no control codes whatever they hold."""

import sys
from collections.abc import Sequence
from itertools import zip_longest

from bulkhead.cli.terminal import printable


def show(text: str = "", end: str = "\n") -> None:
    encoding = sys.stdout.encoding
    print(printable(text).encode(encoding, "replace").decode(encoding), end=end, flush=True)


def one_line(value: object) -> str:
    """Text from outside must not pass for a line of ours."""
    return " ".join(printable(str(value)).split())


def table(rows: Sequence[Sequence[object]]) -> str:
    """A row may be short. Its last cell runs on, and widens no column."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip_longest(*(row[:-1] for row in cells), fillvalue="")]
    return "\n".join("   ".join([*map(str.ljust, row[:-1], widths), row[-1]]).rstrip() for row in cells)
