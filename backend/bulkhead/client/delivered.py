"""What a request's caller has been given so far, over all attempts."""

from bulkhead import limits
from bulkhead.client.answer import Chunk
from bulkhead.resume import ResumeRecord

_BYTES_PER_ID = 8


class Delivered:
    def __init__(self, shows_ids: bool) -> None:
        self._shows_ids, self._record = shows_ids, ResumeRecord()
        self.last: Chunk | None = None
        self.moves = 0
        self.fingerprint = ""
        """Of the model that it came from."""

    def add(self, chunk: Chunk, resumable: bool) -> Chunk:
        """Note a response, and make it fit the stream so far."""
        if resumable:
            self._record.add_samples(chunk.resume_token, chunk.samples)
            if not self._shows_ids:
                for sample in chunk.samples:
                    sample.token_ids = []
        if self.moves:
            chunk.moves = self.moves
            if self.last:
                chunk.drop_first_only()
        self.last = chunk
        return chunk

    @property
    def num_tokens(self) -> int:
        return sum(len(sample.token_ids) for sample in self._record.samples)

    @property
    def can_go_on(self) -> bool:
        """Whether a new attempt could start where the last one ended."""
        return not self.last or bool(self._record.token)

    @property
    def fits_a_request(self) -> bool:
        return self.num_tokens * _BYTES_PER_ID < limits.MAX_RESUME_BYTES

    def record_json(self) -> bytes | None:
        return self._record.to_json() if self.last else None
