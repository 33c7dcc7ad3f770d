"""The adapters that requests may name. No call here needs the loop or a rank, so none can deadlock.

An adapter is a snapshot in memory, and a request keeps the one that it named when it arrived. The
scheduler sends it to the ranks, in order with the steps, when a sequence first needs it.
"""

import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from bulkhead import values
from bulkhead.engine.adapter_files import AdapterFile, read_adapter
from bulkhead.errors import BulkheadError, InvalidArgument, NotFound, Unavailable
from bulkhead.messages import ModelFacts
from bulkhead.settings import Settings

log = logging.getLogger("bulkhead")
AdapterSource = Future[AdapterFile]


class Adapters:
    def __init__(self, settings: Settings, facts: ModelFacts, model: str) -> None:
        self._settings, self._facts, self._model = settings, facts, model
        self._lock = threading.Lock()
        self._named: dict[str, Future[AdapterFile]] = {}
        self._users: dict[int, AdapterSource] = {}
        self._reader = ThreadPoolExecutor(2, "bulkhead-adapters")

    def _check_enabled(self) -> None:
        if not self._settings.enable_lora:
            raise InvalidArgument("LoRA is off for this model; set enable_lora in its settings")

    def _read(self, name: str, folder: Path, quiet: bool) -> AdapterFile:
        try:
            return read_adapter(folder, self._facts, self._settings.max_lora_rank)
        except BulkheadError as error:
            failure = type(error)(f"the adapter {values.show(name)} cannot be loaded: {error.reason}")
            if not quiet:
                log.warning("%s: %s", self._model, failure.reason)
            raise failure from None

    def add(self, name: str, folder: Path, wait: bool) -> None:
        self._check_enabled()
        if not isinstance(name, str) or not name:
            raise values.wrong("an adapter's name", "a string that is not empty", name)
        try:
            reading = self._reader.submit(self._read, name, folder, wait)
        except RuntimeError:
            raise Unavailable("the engine is closed") from None
        if wait:
            try:
                reading.result(self._settings.startup_timeout_s)
            except TimeoutError:
                raise Unavailable(
                    f"the adapter {values.show(name)} was not read within startup_timeout_s"
                ) from None
        with self._lock:
            self._named[name] = reading

    def remove(self, name: str) -> None:
        with self._lock:
            if self._named.pop(name, None) is None:
                raise NotFound(f"there is no adapter named {values.show(name)}")

    def names(self) -> list[str]:
        """Those that are read, or still being read."""
        with self._lock:
            named = list(self._named.items())
        return sorted(name for name, f in named if not f.done() or not (f.cancelled() or f.exception()))

    def find(self, name: str) -> Future[AdapterFile]:
        self._check_enabled()
        if reading := self._named.get(name):
            return reading
        known = ", ".join(map(values.show, self.names()[:10])) or "none"
        raise NotFound(f"lora_name {values.show(name)} names no adapter of this model, which has {known}")

    def acquire(self, source: AdapterSource, number: int, priority: int) -> Future[AdapterFile]:
        """The weights, which stay in memory until the request with this number is released."""
        self._users[number] = source
        return source

    def release(self, number: int) -> None:
        self._users.pop(number, None)

    def close(self) -> None:
        self._reader.shutdown(wait=False, cancel_futures=True)
