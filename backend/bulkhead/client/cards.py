"""What a probe asks a model, and what its answer says."""

from collections.abc import Sequence
from typing import Any

import msgspec
from tritonclient.grpc import service_pb2

from bulkhead.chat_formats.traits import ChatTraits
from bulkhead.client.failures import Failure, failure_of
from bulkhead.client.wire import error_in
from bulkhead.errors import BulkheadError, DeadlineExceeded, Unavailable
from bulkhead.settings.generation import SamplingDefaults

PROBE_TIMEOUT_S = 5.0
_STATES = {
    Failure.UNLOADED: "unloaded",
    Failure.STUB_DEAD: "dead",
    Failure.NO_CONNECTION: "unreachable",
    Failure.CONNECTION_LOST: "unreachable",
}


class ModelCard(msgspec.Struct):
    state: str
    """The engine's; or `unavailable`, `unloaded`, `dead`, `unresponsive` or `unreachable`."""
    max_model_len: int = 0
    adapters: list[str] = []
    tool_format: str | None = None
    reason: str = ""
    special_markers: dict[str, int] = {}
    chat: ChatTraits = ChatTraits()
    sampling_defaults: SamplingDefaults = msgspec.field(default_factory=SamplingDefaults)
    tasks: list[str] = msgspec.field(default_factory=lambda: ["generate", "embed"])
    labels: list[str] = []
    max_images: int = 0
    fingerprint: str = ""
    uptime_s: float | None = None
    inputs: frozenset[str] = frozenset()
    outputs: frozenset[str] = frozenset()
    """From Triton's metadata. An older server has fewer, as may a `config.pbtxt` that is not completed."""

    def offered(self, *outputs: str) -> list[str]:
        return [name for name in outputs if name in self.outputs]

    @property
    def is_serving(self) -> bool:
        """True during a recovery too, as requests then only wait."""
        return self.state in ("ready", "recovering")

    @property
    def can_resume(self) -> bool:
        return {"resumable", "resume", "hand_over"} <= self.inputs and "resume_token" in self.outputs


def describe_request(model: str) -> Any:
    message = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[b"\1"])
    message.inputs.add(name="describe", datatype="BOOL", shape=[1])
    return message


def shows_no_model(responses: Sequence[Any]) -> bool:
    errors = (error_in(each.error_message) for each in responses if each.error_message)
    return Failure.UNLOADED in map(failure_of, errors)


def read_card(responses: Sequence[Any]) -> ModelCard:
    """Decode the answer to `describe_request`, or raise the error that it carries."""
    try:
        (response,) = responses
        if response.error_message:
            raise error_in(response.error_message)
        # A string tensor starts with its length.
        return msgspec.json.decode(response.infer_response.raw_output_contents[0][4:], type=ModelCard)
    except BulkheadError:
        raise
    except (ValueError, IndexError):
        raise Unavailable("its answer is not that of a Bulkhead model") from None


def with_tensors(card: ModelCard, metadata: Any) -> ModelCard:
    card.inputs = frozenset(tensor.name for tensor in metadata.inputs)
    card.outputs = frozenset(tensor.name for tensor in metadata.outputs)
    return card


def card_for(error: BulkheadError) -> ModelCard:
    """Of a model whose probe has failed."""
    if isinstance(error, DeadlineExceeded):
        return ModelCard("unresponsive", reason="it does not answer")
    return ModelCard(_STATES.get(failure_of(error), "unavailable"), reason=error.reason)
