"""Keeps the answers that the engine builds within the limits on their size."""

from collections.abc import Callable

from bulkhead import limits
from bulkhead.answer_size import AnswerSize, held_answers, out_of_memory, too_large
from bulkhead.engine.request import RequestState
from bulkhead.errors import BulkheadError

_ADVICE = "stream it, or lower n, logprobs or max_tokens"


class AnswerLimits:
    """For the engine loop. `end` ends a request with an error."""

    def __init__(self, end: Callable[[RequestState, BulkheadError], None], enforced: bool) -> None:
        self._end, self._enforced = end, enforced
        self._held = held_answers()

    def check_new(self, request: RequestState) -> None:
        """Refuse a request whose answer is sure to be too large. One that may stop early gets its chance."""
        if not self._enforced:
            return
        params, inputs, least = request.params, request.inputs, AnswerSize()
        if params.prompt_logprobs is not None and not request.delivered:
            least.add_tokens(len(inputs.prompt_ids) - 1, params.prompt_logprobs)
            if least.sent_bytes > limits.MAX_ANSWER_BYTES:
                raise too_large("lower prompt_logprobs, or shorten the prompt")
        if not request.stream and not params.structured_outputs:
            may_stop = inputs.stop_ids or params.stop
            tokens = min(params.min_tokens, inputs.max_tokens) if may_stop else inputs.max_tokens
            least.add_tokens(params.n * tokens, params.logprobs)
            if least.sent_bytes > limits.MAX_ANSWER_BYTES:
                raise too_large(_ADVICE)

    def check_grown(self, request: RequestState) -> None:
        """After an unstreamed answer has grown. This may end the request, or another that holds more."""
        if request.ended or not self._enforced:
            return
        if request.undelivered.sent_bytes > limits.MAX_ANSWER_BYTES:
            return self._end(request, too_large(_ADVICE))
        for largest in self._held.hold(request, request.undelivered.held_bytes):
            self._end(largest, out_of_memory())

    def release(self, request: RequestState) -> None:
        self._held.release(request)
