"""The `bulkhead` logger, written to Triton's log."""

import logging

import triton_python_backend_utils as pb_utils

from bulkhead.server.launcher_channel import LOG_MARK
from bulkhead.server.triton_text import to_triton_text


class TritonHandler(logging.Handler):
    def __init__(self, model: str) -> None:
        super().__init__()
        self._model = model

    def attach(self) -> None:
        logger = logging.getLogger("bulkhead")
        logger.setLevel(logging.INFO)
        logger.propagate = False
        logger.addHandler(self)

    def detach(self) -> None:
        logging.getLogger("bulkhead").removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        write = pb_utils.Logger.log_info
        if record.levelno >= logging.WARNING:
            write = pb_utils.Logger.log_error if record.levelno >= logging.ERROR else pb_utils.Logger.log_warn
        try:
            # The engine names the model itself in some of its lines.
            text = self.format(record).removeprefix(f"{self._model}: ")
            write(to_triton_text(f"{LOG_MARK} {self._model}: {text}"))
        except Exception:
            self.handleError(record)
