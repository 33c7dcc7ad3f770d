"""The real table and policy, driven as a client drives them, with a virtual clock and scripted servers."""

import json
from dataclasses import dataclass, field

from tritonclient.grpc import service_pb2

from bulkhead.client import Answer, Chunk, Request, Sample
from bulkhead.client.cards import PROBE_TIMEOUT_S, ModelCard
from bulkhead.client.failover import Failover
from bulkhead.client.replicas import TICK_S, ReplicaTable
from bulkhead.errors import BulkheadError, Cancelled, DeadlineExceeded, InvalidArgument, NotFound, Unavailable

STEP_S = TICK_S / 4
REFUSED = Unavailable("the call to x:1 failed: failed to connect to all addresses")
BROKEN = Unavailable("the call to x:1 failed: Socket closed")
DEAD = Unavailable("Failed to process the request(s), message: Stub process 'llm_0_0' is not healthy.")
UNLOADED = NotFound("Request for unknown model: 'llm' is not found")
STOPPING = Unavailable("the server is shutting down; try another replica")
SHUT_DOWN = Unavailable("the model shut down before the request had finished")
FULL = Unavailable("the queue is full, with 2 requests; try again later")


@dataclass
class Server:
    """Its answer to any request is the tokens 0, 1, 2 and so on, one a step."""

    fingerprint: str = "weights"
    adapters: list = field(default_factory=list)
    resumes: bool = True
    state: str = "ready"
    error: BulkheadError | None = None
    """For probes and new requests."""
    refusal: BulkheadError | None = None
    """For new requests only."""
    probe_error: BulkheadError | None = None
    frozen: bool = False
    answers_probes: bool = True
    computes: bool = True
    started: float = -100.0
    calls: list = field(default_factory=list)
    received: int = 0
    probes: int = 0

    def card(self, now):
        names = frozenset(["resumable", "resume", "hand_over", "resume_token"] * self.resumes)
        known = {"fingerprint": self.fingerprint, "uptime_s": now - self.started} if self.resumes else {}
        return ModelCard(self.state, adapters=self.adapters, inputs=names, outputs=names, **known)

    def end_calls(self, error):
        for call in self.calls:
            call.error = error
        self.calls = []

    def kill(self):
        self.error = REFUSED
        self.end_calls(BROKEN)

    def kill_stub(self):
        """Its calls hang."""
        self.error, self.calls = DEAD, []

    def restart(self, now):
        self.error, self.started = None, now


@dataclass(eq=False)
class _Call:
    server: Server
    position: int
    resumable: bool
    error: BulkheadError | None = None
    first: bool = True

    def cancel(self):
        self.error = self.error or Cancelled()
        if self in self.server.calls:
            self.server.calls.remove(self)


@dataclass
class Stream:
    request: Request
    failover: Failover
    answer: Answer = field(default_factory=Answer)
    visited: list = field(default_factory=list)
    call: _Call | None = None
    done: bool = False
    error: BulkheadError | None = None

    @property
    def is_whole(self):
        expected = "".join(f"{token} " for token in range(self.request.sampling["max_tokens"]))
        return self.done and self.error is None and self.answer.text == expected


class World:
    def __init__(self, addresses="a", targets=None, **options):
        self.servers = {f"unix:{name}": Server() for name in addresses}
        self.table = ReplicaTable(targets or list(self.servers), **options)
        self.dns = {}
        self.now, self.streams, self._steps, self._probes = 0.0, [], 0, []

    def __getitem__(self, name):
        return self.servers[f"unix:{name}"]

    def submit(self, prompt="Hello", stream=True, timeout=600.0, returns=(), **sampling):
        request = Request(prompt, {"max_tokens": 100} | sampling, stream, returns)
        self.streams.append(Stream(request, Failover(self.table, request, "llm", timeout, self.now)))
        self._advance(self.streams[-1])
        return self.streams[-1]

    def under_way(self, **options):
        """A stream that has run for a second, and its server."""
        stream = self.submit(**options)
        self.run(1)
        return stream, self[stream.visited[-1]]

    def run(self, seconds):
        for _ in range(round(seconds / STEP_S)):
            self.now, self._steps = self.now + STEP_S, self._steps + 1
            if self._steps % 4 == 0 and self.table.is_busy:
                self.table.tick(self.now)
            if self.table.start_lookup():
                found = {name: [f"unix:{each}" for each in names] for name, names in self.dns.items()}
                self.table.report_lookup(found, self.now)
            self._probe()
            for stream in self.streams:
                if not stream.done:
                    self._advance(stream)

    def _probe(self):
        for replica in self.table.start_probes(self.now):
            self.servers[replica.address].probes += 1
            self._probes.append(replica)
        for replica in self._probes.copy():
            server = self.servers[replica.address]
            if server.answers_probes and not server.frozen:
                self.table.report(
                    replica, server.error or server.probe_error or server.card(self.now), self.now
                )
            elif self.now - replica.asked_at >= PROBE_TIMEOUT_S:
                self.table.report(replica, DeadlineExceeded(""), self.now)
            else:
                continue
            self._probes.remove(replica)

    def _advance(self, stream):
        call = stream.call
        try:
            if call is None:
                if attempt := stream.failover.next_attempt(self.now):
                    stream.visited.append(attempt.replica.address.removeprefix("unix:"))
                    stream.call = self._accept(attempt)
            elif call.error:
                stream.call = None
                stream.done = not stream.failover.fail(call.error, self.now)
            elif call in call.server.calls and call.server.computes and not call.server.frozen:
                self._compute(stream, call)
        except BulkheadError as error:
            stream.done, stream.error = True, error
        if stream.done:
            stream.failover.close()

    def _accept(self, attempt):
        server = self.servers[attempt.replica.address]
        more = service_pb2.ModelInferRequest.FromString(attempt.payload[1])
        inputs = dict(zip([each.name for each in more.inputs], more.raw_input_contents, strict=True))
        call = _Call(server, 0, "resumable" in inputs, server.error or server.refusal)
        if inputs and not server.resumes:
            call.error = InvalidArgument("unexpected inference input 'resumable' for model 'llm'")
        if "resume" in inputs:
            record = json.loads(inputs["resume"][4:])
            call.position = len(record["samples"][0]["token_ids"])
            if record["token"] != server.fingerprint:
                call.error = call.error or InvalidArgument("cannot resume here: the weights differ")
        server.received += 1
        if not call.error:
            server.calls.append(call)
        attempt.cancel = call.cancel
        return call

    def _compute(self, stream, call):
        call.position += 1
        stream.done = call.position == stream.request.sampling["max_tokens"]
        if stream.request.stream or stream.done:
            ids = [call.position - 1] if stream.request.stream else list(range(call.position))
            text, reason = "".join(f"{each} " for each in ids), "length" if stream.done else None
            chunk = Chunk([Sample(text, len(ids), ids if call.resumable else [], reason)], time=self.now)
            if call.first:
                chunk.input_token_ids, chunk.num_cached_tokens, call.first = [7], 1, False
                chunk.resume_token = call.server.fingerprint if call.resumable else None
            stream.answer.add(stream.failover.take(chunk))
