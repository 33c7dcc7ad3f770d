"""A second model on a drill's server, which must not notice the death of the first one's stub."""

import threading
import time
from pathlib import Path
from typing import Self

from bulkhead.cli.drill_replica import Replica
from bulkhead.client import Client, Request
from bulkhead.errors import BulkheadError
from bulkhead.launch import write_model
from bulkhead.launch.model_control import ModelControl

NAME = "bystander"
_REQUEST = Request("Hello", {"max_tokens": 4, "temperature": 0, "ignore_eos": True}, returns=("token_ids",))
_INTERVAL_S = 0.2
"""It is mostly idle, so that it takes no time from the model that is being measured."""
_TIMEOUT_S = 60.0


def write_bystander(repository: Path, folder: Path) -> None:
    """A tiny random model on the CPU, for which there is always memory. `folder` takes its weights."""
    from bulkhead.gpu_check.random_model import write_random_model

    settings = {"model": write_random_model(folder), "device": "cpu", "threads": 1, "standby": False}
    write_model(repository, NAME, settings | {"num_kv_blocks": 16, "max_model_len": 64})


class Bystander:
    """Inside, it is loaded and gets one short request after another. None is resumed or sent again."""

    def __init__(self, replica: Replica) -> None:
        self._control = ModelControl(replica.grpc_address)
        self._client = Client(replica.grpc_address, NAME, _TIMEOUT_S, resume=False)
        self._leaving = threading.Event()
        self._sender = threading.Thread(target=self._send, daemon=True)
        self.requests = self.failures = 0
        self.slowest_s = 0.0

    def __enter__(self) -> Self:
        self._control.load(NAME)
        self._expected = self._client.generate(_REQUEST).token_ids
        self._sender.start()
        return self

    def __exit__(self, error: object, *rest: object) -> None:
        self._leaving.set()
        if error is None:
            self._sender.join()
            self._control.unload(NAME)
        self._client.close()

    def _send(self) -> None:
        while not self._leaving.wait(_INTERVAL_S):
            sent = time.monotonic()
            try:
                self.failures += self._client.generate(_REQUEST).token_ids != self._expected
            except BulkheadError:
                self.failures += 1
            self.requests += 1
            self.slowest_s = max(self.slowest_s, time.monotonic() - sent)
