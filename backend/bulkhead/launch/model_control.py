"""Triton's calls to load and unload models, over gRPC: a load over HTTP cuts or hangs open HTTP streams."""

import json
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import grpc
from google.protobuf.json_format import MessageToDict  # type: ignore[import-untyped]
from tritonclient.grpc import service_pb2, service_pb2_grpc

from bulkhead.errors import BulkheadError, DeadlineExceeded, InvalidArgument, NotFound, Unavailable
from bulkhead.launch import access

_QUERY_TIMEOUT_S = 10.0
_RELOAD_PARAMETER = "BULKHEAD_RELOAD"
# A pool of its own, or a new channel would inherit the reconnection backoff of one to a server that had died.
_CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


class ModelState(NamedTuple):
    name: str
    version: str
    """Empty for a model that was never loaded, as `state` is."""
    state: str
    """READY, LOADING, UNLOADING or UNAVAILABLE."""
    reason: str


class ModelControl:
    """Each call has a connection of its own, so it is safe on any thread and across a server's restart."""

    def __init__(
        self, address: str, headers: Mapping[str, str] | None = None, timeout_s: float = 3600.0
    ) -> None:
        """`headers` default to the admin key in the environment. `timeout_s` bounds a load or an unload."""
        self._address, self._timeout_s = address, timeout_s
        headers = access.admin_headers() if headers is None else headers
        if not all(key.isascii() and key.isprintable() for key in headers.values()):
            raise InvalidArgument(f"{access.KEY_VARIABLE} holds a line break, or is not printable ASCII")
        self._metadata = [(f"triton-grpc-protocol-{key}".lower(), value) for key, value in headers.items()]

    def index(self) -> list[ModelState]:
        """Every model of the repository, with a row for each version that was ever loaded."""
        models = self._call("RepositoryIndex", _QUERY_TIMEOUT_S).models
        return [ModelState(model.name, model.version, model.state, model.reason) for model in models]

    def load(self, name: str) -> None:
        """Returns once it is loaded. Triton does nothing if it is loaded already and no file has changed."""
        self._call("RepositoryModelLoad", self._timeout_s, model_name=name)

    def unload(self, name: str) -> None:
        """New requests are refused at once. The copy stays until its streams have closed."""
        self._call("RepositoryModelUnload", self._timeout_s, model_name=name)

    def force_load(self, name: str) -> None:
        """Load a new copy beside a loaded one, with that one's configuration, and touch no file."""
        config = MessageToDict(self._config(name), preserving_proto_field_name=True)
        config.setdefault("parameters", {})[_RELOAD_PARAMETER] = {"string_value": str(time.time_ns())}
        parameters = {"config": {"string_param": json.dumps(config)}}
        self._call("RepositoryModelLoad", self._timeout_s, model_name=name, parameters=parameters)

    def reload(self, name: str) -> None:
        """Replace the loaded copy, which serves meanwhile, whether or not its files have changed."""
        if not any(model.name == name and model.state == "READY" for model in self.index()):
            return self.load(name)
        config, counts = self._config(name), self._request_counts(name)
        # First, since only this reads config.pbtxt. Triton does not say whether it did anything.
        self.load(name)
        now = self._request_counts(name)
        counts_go_on = now.keys() == counts.keys() and all(now[each] >= counts[each] for each in now)
        if counts_go_on and self._config(name) == config:
            self.force_load(name)

    def _config(self, name: str) -> Any:
        return self._call("ModelConfig", _QUERY_TIMEOUT_S, name=name).config

    def _request_counts(self, name: str) -> dict[str, int]:
        """By version. A new copy counts from zero."""
        versions = self._call("ModelStatistics", _QUERY_TIMEOUT_S, name=name).model_stats
        return {each.version: each.inference_stats.success.count for each in versions}

    def _call(self, method: str, timeout_s: float, **fields: object) -> Any:
        request = getattr(service_pb2, f"{method}Request")(**fields)
        with grpc.insecure_channel(self._address, _CHANNEL_OPTIONS) as channel:
            call = getattr(service_pb2_grpc.GRPCInferenceServiceStub(channel), method)
            try:
                return call(request, timeout=timeout_s, metadata=self._metadata)
            except grpc.RpcError as error:
                raise self._explain(error.code(), error.details() or "", timeout_s) from None

    def _explain(self, code: grpc.StatusCode, details: str, timeout_s: float) -> BulkheadError:
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return DeadlineExceeded(f"the server at {self._address} did not answer in {timeout_s:g} s")
        if "protocol is restricted" in details:
            problem = "does not take this key" if self._metadata else "restricts model control"
            return InvalidArgument(
                f"the server at {self._address} {problem}; set {access.KEY_VARIABLE} to the server's key"
            )
        if "load / unload is not allowed" in details:
            return InvalidArgument("the server loads and unloads only under --model-control-mode=explicit")
        if "failed to poll from model repository" in details:
            return NotFound(f"{details}: there is no such model, or its config.pbtxt is broken")
        if code == grpc.StatusCode.UNAVAILABLE:
            return Unavailable(f"the server at {self._address} is unavailable: {details}")
        return BulkheadError(details)
