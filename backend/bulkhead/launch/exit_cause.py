"""Why a tritonserver has ended, from its exit status and its log."""

import re
import signal
from collections.abc import Iterable

_ERROR = re.compile(r"^E\d{4} |^error: |error while loading|unrecognized option|^Error|^Invalid")
# A machine with no GPU always logs these errors, and they are never the cause.
_NO_GPU = re.compile(r"CudaDriverHelper has not been initialized|Failed to initialize NVML")
_CAUGHT = re.compile(r"Signal \((\d+)\) received")
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_NAMES = {each.value: each.name for each in signal.Signals}


def describe_status(status: int) -> str:
    return f"was killed by {_name(-status)}" if status < 0 else f"exited with status {status}"


def caught_stop_signal(line: str) -> bool:
    """Whether this line of Triton's log says that somebody has told it to stop."""
    return bool((caught := _CAUGHT.match(line)) and int(caught[1]) in STOP_SIGNALS)


def describe_exit(status: int, log: Iterable[str]) -> str:
    lines = [line.strip() for line in log if line.strip() and not _NO_GPU.search(line)]
    if status < 0:
        return f"it {describe_status(status)}" + (
            "; if nobody sent that, look in the kernel's log for a lack of memory"
            if -status == signal.SIGKILL
            else ""
        )
    # Triton catches SIGINT and SIGTERM, and then exits by itself.
    if caught := next(filter(None, map(_CAUGHT.match, lines)), None):
        return f"it was stopped by {_name(int(caught[1]))}"
    cause = next(filter(_ERROR.search, lines), lines[-1] if lines else "it wrote nothing")
    return re.sub(r"^E\d{4} [^\]]*\] ", "", cause)


def _name(number: int) -> str:
    return _NAMES.get(number, f"signal {number}")
