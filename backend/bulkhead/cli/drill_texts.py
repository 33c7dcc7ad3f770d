"""A drill's streams for a model that does not generate: each sends texts, one after the other."""

import threading
from collections.abc import Iterable

from bulkhead.client import Answer, Chunk, Client, Request, Sample
from bulkhead.errors import BulkheadError


class TextStream:
    """It looks like a `Call` that has a token for each answer, with that answer as its text."""

    def __init__(self, client: Client, requests: Iterable[Request]) -> None:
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
                answer = client.generate(request)
                moves = self.answer.moves + answer.moves
                self.answer.add(Chunk([Sample(answer.text, num_tokens=1)], moves=moves))
        except BulkheadError as error:
            self.error = error
        finally:
            self.done = True
