"""The table of adapters' names, and the threads that read their files into the cache.

No call here needs the engine's loop or a rank, so a listener may make any of them.
"""

import logging
import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from bulkhead import values
from bulkhead.engine.executors import guarded
from bulkhead.engine.lora.cache import AdapterSource, LoraCache
from bulkhead.engine.lora.peft_files import AdapterFile, largest_size, read_adapter
from bulkhead.errors import BulkheadError, InvalidArgument, NotFound, Unavailable
from bulkhead.ipc.messages import ModelSizes
from bulkhead.settings import Settings

log = logging.getLogger("bulkhead")
_MIN_DEFAULT_CACHE_BYTES = 512 << 20


class LoraManager:
    def __init__(self, settings: Settings, sizes: ModelSizes, model_name: str) -> None:
        self._settings, self._sizes, self._model_name = settings, sizes, model_name
        self._lock = threading.Lock()
        self._by_name: dict[str, AdapterSource] = {}
        count = max(settings.max_loras, settings.max_cpu_loras or 0)
        default = max(_MIN_DEFAULT_CACHE_BYTES, count * largest_size(sizes, settings.max_lora_rank))
        self._cache = LoraCache(settings.max_cpu_lora_bytes or default, self._start_reread)
        # One thread each bounds the bytes being read, and a long list of new adapters delays no older one.
        self._reader = ThreadPoolExecutor(1, "bulkhead-adapters")
        self._rereader = ThreadPoolExecutor(1, "bulkhead-evicted-adapters")

    def add(self, name: str, folder: Path, wait: bool) -> None:
        """Without `wait` the name is known at once, and its requests wait for the read."""
        self._check_enabled()
        if not isinstance(name, str) or not name:
            raise values.wrong("an adapter's name", "a string that is not empty", name)
        source = AdapterSource(name, folder)
        try:
            reading = self._reader.submit(self._read_first, source, wait)
            if wait:
                reading.result(self._settings.startup_timeout_s)
        except (RuntimeError, CancelledError):
            raise Unavailable("the engine is closed") from None
        except TimeoutError:
            raise Unavailable(
                f"the adapter {values.show(name)} was not read within startup_timeout_s"
            ) from None
        if wait and source.error:
            raise source.error
        with self._lock:
            replaced, self._by_name[name] = self._by_name.get(name), source
        if replaced:
            self._cache.retire(replaced)

    def remove(self, name: str) -> None:
        with self._lock:
            source = self._by_name.pop(name, None)
        if source is None:
            raise NotFound(f"there is no adapter named {values.show(name)}")
        self._cache.retire(source)

    def names(self) -> list[str]:
        """Without those that could not be read or whose files have changed: they must be added again."""
        with self._lock:
            return sorted(
                name for name, source in self._by_name.items() if not (source.error or source.changed)
            )

    def find(self, name: str) -> AdapterSource:
        """A request keeps the result, even if the name is then removed or given to another adapter."""
        self._check_enabled()
        if source := self._by_name.get(name):
            return source
        known = ", ".join(map(values.show, self.names()[:10])) or "none"
        raise NotFound(f"lora_name {values.show(name)} names no adapter of this model, which has {known}")

    def acquire(self, source: AdapterSource, number: int, priority: int) -> Future[AdapterFile]:
        """The weights, which stay in memory until the request with this number is released."""
        return self._cache.acquire(source, number, priority)

    def release(self, number: int) -> None:
        self._cache.release(number)

    def close(self) -> None:
        for pool in (self._reader, self._rereader):
            pool.shutdown(wait=False, cancel_futures=True)

    def _check_enabled(self) -> None:
        if not self._settings.enable_lora:
            raise InvalidArgument("LoRA is off for this model; set enable_lora in its settings")

    def _read(self, source: AdapterSource, failure: str) -> AdapterFile | BulkheadError:
        result = guarded(lambda: read_adapter(source.folder, self._sizes, self._settings.max_lora_rank))
        if isinstance(result, BulkheadError):
            # A new error, since the first holds the file's bytes in the frames of its cause.
            return type(result)(f"the adapter {values.show(source.name)} {failure}: {result.reason}")
        return result

    def _read_first(self, source: AdapterSource, caller_waits: bool) -> None:
        result = self._read(source, "cannot be loaded")
        if isinstance(result, BulkheadError) and not caller_waits:
            log.warning("%s: %s", self._model_name, result.reason)
        if isinstance(result, AdapterFile) and result.vision_tensors:
            line = "%s: the adapter %s has %d tensors of a vision tower, which are passed over"
            log.warning(line, self._model_name, values.show(source.name), result.vision_tensors)
        self._cache.finish_first_read(source, result)

    def _start_reread(self, source: AdapterSource) -> None:
        # An engine that closes ends its requests itself.
        with suppress(RuntimeError):
            self._rereader.submit(self._reread, source)

    def _reread(self, source: AdapterSource) -> None:
        failure = "had left memory (max_cpu_lora_bytes) and cannot be read again"
        self._cache.finish_reread(source, self._read(source, failure))
