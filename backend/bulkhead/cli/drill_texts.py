"""A drill's streams for a model that does not generate: each sends texts, one after the other."""

import threading
import time
from collections.abc import Iterable

from bulkhead.client import Answer, Chunk, Client, Request, Sample
from bulkhead.errors import BulkheadError, Unavailable


class TextStream:
    """It looks like a `Call` that has a token for each answer, with that answer as its text."""

    def __init__(self, client: Client, requests: Iterable[Request], retry_s: float) -> None:
        """A client refuses new requests while no replica serves. Such a text is tried again for `retry_s`."""
        self._retry_s = retry_s
        self.answer = Answer()
        self.error: BulkheadError | None = None
        self.done = False
        threading.Thread(target=self._send, args=(client, requests), daemon=True).start()

    def result(self) -> Answer:
        """Once it is done."""
        if self.error:
            raise self.error
        return self.answer

    def _send(self, client: Client, requests: Iterable[Request]) -> None:
        try:
            for request in requests:
                answer = self._generate(client, request)
                moves = self.answer.moves + answer.moves
                self.answer.add(Chunk([Sample(answer.text, num_tokens=1)], moves=moves))
        except BulkheadError as error:
            self.error = error
        finally:
            self.done = True

    def _generate(self, client: Client, request: Request) -> Answer:
        deadline, refused = time.monotonic() + self._retry_s, False
        while True:
            try:
                answer = client.generate(request)
            except Unavailable:
                if time.monotonic() >= deadline:
                    raise
                refused = True
                time.sleep(0.1)
            else:
                answer.moves += refused
                return answer
