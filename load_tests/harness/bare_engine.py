"""An `Engine` with no server, whose listeners only note the time. Requests on stdin, results on stdout."""

import json
import sys
import threading
import time
from functools import partial

import msgspec

from bulkhead import Engine, SamplingParams
from bulkhead.bench.result import LoadResult, summarize
from bulkhead.bench.target import BenchRequest, Reply
from bulkhead.errors import BulkheadError
from bulkhead.outputs import RequestOutput

_TIMEOUT_S = 600


def measure(engine: Engine, requests: list[BenchRequest], streams: int) -> LoadResult:
    free = threading.Semaphore(streams)
    answered: list[tuple[float, Reply]] = []
    errors: list[str] = []

    def listen(sent: float, reply: Reply, item: RequestOutput | BulkheadError) -> None:
        if isinstance(item, BulkheadError):
            errors.append(str(item))
        else:
            reply.add(time.perf_counter(), len(item.outputs[0].token_ids))
            if not item.finished:
                return
            answered.append((sent, reply))
        free.release()

    def await_stream() -> None:
        if not free.acquire(timeout=_TIMEOUT_S):
            raise TimeoutError(f"no request ended within {_TIMEOUT_S} s")

    started = time.perf_counter()
    for request in requests:
        await_stream()
        params = SamplingParams(**request.sampling())
        engine.submit(request.prompt, params, partial(listen, time.perf_counter(), Reply()))
    for _ in range(streams):
        await_stream()
    return summarize(f"{streams} streams", answered, errors, time.perf_counter() - started, 0.0)


def main() -> None:
    with Engine(**json.loads(sys.argv[1])) as engine:
        deadline = time.monotonic() + _TIMEOUT_S
        while engine.settings.standby and not engine.stats().standby_pids and time.monotonic() < deadline:
            time.sleep(0.05)
        for line in sys.stdin:
            requests, streams = msgspec.json.decode(line, type=tuple[list[BenchRequest], int])
            print(msgspec.json.encode(measure(engine, requests, streams)).decode(), flush=True)


if __name__ == "__main__":
    main()
