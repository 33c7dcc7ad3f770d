"""The real `EngineLoop` against a fake supervisor, with no thread and no clock.

Nothing happens by itself. A test says when the loop takes a turn, a thread's job runs, the ranks reply or
fail, and a client comes or goes. A seed therefore repeats a run exactly.
"""

import asyncio
from collections import Counter, deque
from contextlib import closing, contextmanager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import tokenizers
from msgspec import msgpack, structs

from bulkhead import BulkheadError, SamplingParams
from bulkhead.engine import executors
from bulkhead.engine.core.scheduler import SchedulerConfig
from bulkhead.engine.core.stats import ModelInfo
from bulkhead.engine.engine_loop import EngineLoop
from bulkhead.engine.inputs.admission import AdmissionControl
from bulkhead.engine.inputs.preprocessor import InputPreprocessor
from bulkhead.engine.inputs.sequences import _sampling_key
from bulkhead.engine.inputs.tokenizer import Tokenizer
from bulkhead.engine.loading import LoadedModel
from bulkhead.engine.lora.cache import AdapterSource, LoraCache
from bulkhead.engine.lora.peft_files import AdapterFile
from bulkhead.engine.request import RequestState
from bulkhead.engine.structured_output import bitmasks, constraint, grammars
from bulkhead.errors import Cancelled
from bulkhead.ipc.messages import LAST_SAMPLED, NOT_FINITE, AdapterModule, AdapterTensor, ModelSizes, Step
from bulkhead.ipc.pooling import PoolingSpec
from bulkhead.settings import Settings, parse_settings
from bulkhead.tasks import PoolingParams
from tests.cache_layouts import layouts_of
from tests.simulated_runner import SimulatedRunner, digests, score
from tests.simulated_speculation import SimulatedSpeculation

BLOCK, MAX_LENGTH = 4, 256
LETTERS = "abcdefgh"
"""The vocabulary. Only the first three are sampled as a rule, so that drafts and prefixes often match."""
ADAPTERS = [None, "1", "2", "3"]
GRAMMAR = "(ab|ad|ba|ca|ce){6}"
_SECOND_LETTERS, _GRAMMAR_LENGTH = {0: [1, 3], 1: [0], 2: [0, 4]}, 12
"""The same grammar, for the reference."""


def open_preprocessor(folder):
    vocabulary = {letter: token for token, letter in enumerate(LETTERS)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.save(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer.load(folder)
    preprocessor = InputPreprocessor(Settings(model=str(folder)), folder, tokenizer, len(LETTERS), MAX_LENGTH)
    # Every position then counts toward an embedding.
    preprocessor.pooling = PoolingSpec(mode="mean", normalize=False)
    return preprocessor, tokenizer


def _draw(digest, key, history, allowed):
    return allowed[hash((digest, key, *history)) % len(allowed)]


@cache
def _tokens_in(mask):
    return [token for token in range(len(LETTERS)) if int.from_bytes(mask, "little") >> token & 1]


def _sample(token, digest, sampling, mask, history):
    allowed = _tokens_in(mask or sampling.allowed_token_ids or b"\x07")
    return _draw(digest, sampling.key if sampling.temperature else 0, history, allowed)


class Client:
    """One request: what it has received, and what it should receive."""

    def __init__(self, windows, prompt, params, on_end):
        self.prompt, self.params, self._windows, self._on_end = prompt, params, windows, on_end
        self.output = self.error = self.request = None
        self.ended = self.cancelled = False

    @property
    def sequence(self):
        return self.request.samples[0].sequence

    @property
    def tokens(self):
        """By sample."""
        return [sample.token_ids for sample in self.output.outputs] if self.output else []

    @property
    def expected_tokens(self):
        return [self._expected(index)[0] for index in range(self.params.n)]

    def listen(self, item):
        assert not self.ended, "an item came after the last"
        if isinstance(item, BulkheadError):
            self.error = item
        elif self.output:
            self.output.extend(item)
        else:
            self.output = item
        if self.error or item.finished:
            self.ended = True
            self._on_end(self)

    def check(self):
        """It has the reference's results, or after an error the start of them."""
        assert self.ended
        if not self.output:
            return
        scores = list(map(score, self._digests(self.prompt), self.prompt[1:]))
        if self.request.pooling:
            total = sum(score(digest, 0) for digest in self._digests(self.prompt))
            assert self.output.embedding == [total, len(self.prompt)]
            return
        if self.params.prompt_logprobs is not None:
            assert _chosen(self.output.prompt_logprobs[1:]) == scores
        assert [sample.index for sample in self.output.outputs] == list(range(self.params.n))
        for sample in self.output.outputs:
            tokens, logprobs = self._expected(sample.index)
            length = len(sample.token_ids) if self.error else len(tokens)
            assert sample.token_ids == tokens[:length]
            if self.params.logprobs is not None:
                assert _chosen(sample.logprobs) == logprobs[:length]

    def _digests(self, tokens, cells=None):
        return list(digests(self._windows, tokens, int(self.params.lora_name or 0), cells))

    def _expected(self, index):
        params, tokens, logprobs = self.params, [], []
        cells = [[] for stage in self._windows for _ in stage]
        key = _sampling_key(params.seed, index) if params.temperature else 0
        length = min(params.max_tokens, _GRAMMAR_LENGTH) if params.structured_outputs else params.max_tokens
        while len(tokens) < length and not (tokens and tokens[-1] in params.stop_token_ids):
            digest = self._digests(tokens[-1:] or self.prompt, cells)[-1]
            allowed = params.allowed_token_ids or [0, 1, 2]
            if params.structured_outputs and len(tokens) % 2:
                allowed = _SECOND_LETTERS[tokens[-1]]
            tokens.append(
                _draw(digest, key, self.prompt + tokens if params.presence_penalty else [], allowed)
            )
            logprobs.append(score(digest, tokens[-1]))
        return tokens, logprobs


def _chosen(logprobs):
    return [entry.logprob for position in logprobs for entry in position.values()]


class FakeSupervisor:
    """Keeps the engine's commands until the test has the ranks run them. It never gives up on the host."""

    def __init__(self, config, windows, chunk, step_s, speculation):
        self._config, self._commands, self._cache = config, deque(), {}
        sizes = (config.rows, BLOCK, config.step_tokens, MAX_LENGTH)
        self._new_runner = partial(SimulatedRunner, windows, *sizes, _sample)
        self._speculation = speculation
        self._start_ranks()
        self.step_timeout = SimpleNamespace(chunk_tokens=lambda position: chunk, predict_s=step_s)
        self.sent, self.attributions = [], Counter()
        self.in_flight, self.recovering, self.timeout_scale = 0, False, 1

    def _start_ranks(self):
        self._runner = self._new_runner(self._cache)
        self._run = self._compute
        if self._speculation:
            self._run = self._speculation.start(self._runner, self._cache, self._config.stages, self._compute)

    def _compute(self, step):
        return self._runner.run(step)

    def send_step(self, step, timeout_scale, on_commit):
        config = self._config
        assert not self.recovering and self.in_flight <= config.stages
        assert len(step.tokens) == sum(step.num_scheduled_tokens) <= config.step_tokens
        assert len(set(step.rows)) == len(step.rows) and max(step.rows) < config.rows
        assert max(step.state_targets.values(), default=0) <= config.state_slots
        # The first stage never sees what the last has sampled.
        assert config.stages == 1 or LAST_SAMPLED not in step.tokens
        self.sent.append(step)
        self.in_flight, self.timeout_scale = self.in_flight + 1, timeout_scale
        self._commands.append((msgpack.decode(msgpack.encode(step), type=Step), on_commit))

    def load_adapter(self, command, timeout_scale):
        assert not self.recovering and command.slot < self._config.adapter_slots
        self._commands.append((command, None))

    def attribute_fault(self, attribution):
        self.attributions[attribution.source] += 1

    def _next_step(self):
        while not isinstance(self._commands[0][0], Step):
            self._runner.load_adapter(self._commands.popleft()[0])
        self.in_flight -= 1
        return self._commands.popleft()

    def reply(self, not_finite):
        step, on_commit = self._next_step()
        _, output = self._run(step)
        if not_finite and output.tokens:
            output.tokens[0] = NOT_FINITE
        on_commit(output, 0.0)

    def fail(self, num_begun):
        for _ in range(num_begun):
            step, _ = self._next_step()
            if self._speculation:
                self._run(step)  # Where a step writes is known only once it is resolved.
            self._runner.begin(step)
        self._commands.clear()
        self.in_flight, self.recovering = 0, True

    def recover(self, keep_cache):
        if not keep_cache:
            self._cache.clear()
        self._start_ranks()
        self.recovering = False


class _Pool(deque):
    """In place of a thread pool: its jobs wait for the test."""

    submit = deque.append


class _Threads(asyncio.SelectorEventLoop):
    """The engine's loop, and the pools and the CPU clock of the threads beside it."""

    def reset(self):
        self.pools, self.mask_cost_s, self._cpu_s = {}, 0.0, 0.0

    def new_pool(self, threads, name):
        return self.pools.setdefault(name, _Pool())

    def thread_time(self):
        self._cpu_s += self.mask_cost_s
        return self._cpu_s

    def monotonic(self):
        return self._cpu_s

    @property
    def has_callbacks(self):
        return bool(self._ready)

    def turn(self):
        errors = []
        self.set_exception_handler(lambda loop, context: errors.append(context["exception"]))
        self.stop()
        self.run_forever()
        if errors:
            raise errors[0]


@contextmanager
def simulated_threads():
    with (
        closing(_Threads()) as threads,
        mock.patch.object(executors, "ThreadPoolExecutor", threads.new_pool),
        mock.patch.object(bitmasks, "time", threads),
        mock.patch.object(constraint, "time", threads),
        # Compiled grammars outlive a run, and must bring no cost of one run into the next.
        mock.patch.object(grammars, "time", SimpleNamespace(thread_time=float)),
    ):
        yield threads


@cache
def _settings(stages, prefix_caching):
    given = {"pipeline_parallel_size": stages, "enable_prefix_caching": prefix_caching, "seed": 0}
    return parse_settings({"model": "simulated", **given})


def _add_adapter(adapters, name):
    source, tensor = AdapterSource(name, Path(name)), AdapterTensor("float32", (0, 0), b"")
    adapters.finish_first_read(
        source, AdapterFile(name.encode(), [AdapterModule("", tensor, tensor, int(name))])
    )
    return source


class Simulation:
    """`chunk` is a request's share of a step, and `step_s` predicts a step's seconds."""

    supervisor_class = FakeSupervisor

    def __init__(
        self,
        preprocessor,
        tokenizer,
        threads,
        *,
        rows=4,
        step_tokens=8,
        blocks=8,
        adapter_slots=2,
        state_slots=0,
        stages=1,
        windows=None,
        speculation: SimulatedSpeculation | None = None,
        prefix_caching=True,
        chunk=MAX_LENGTH,
        step_s=lambda step: 0.0,
        **config,
    ):
        self._windows = windows = windows or [[0]] * stages
        self.config = SchedulerConfig(
            rows=rows,
            step_tokens=step_tokens,
            blocks=blocks + 1,
            block_size=BLOCK,
            cache_groups=layouts_of(windows)[0].groups,
            adapter_slots=adapter_slots,
            stages=stages,
            state_slots=state_slots,
            **config,
        )
        settings, adapters = _settings(stages, prefix_caching), LoraCache(1 << 20, None)
        if speculation:
            settings = structs.replace(settings, speculative_config=speculation.settings)
        self.adapters = {name: _add_adapter(adapters, name) for name in ADAPTERS[1:]}
        info = ModelInfo("cpu", stages, len(LETTERS), blocks * BLOCK, blocks * BLOCK, 0, 0)
        sizes = ModelSizes(len(LETTERS), 1, 1, blocks * BLOCK, {})
        model = LoadedModel(info, sizes, self.config, tokenizer, preprocessor, adapters)
        self._preprocessor, self.threads, self.admission = preprocessor, threads, AdmissionControl(settings)
        self.supervisor = self.supervisor_class(self.config, windows, chunk, step_s, speculation)

        async def make_engine():
            return EngineLoop(settings, model, self.supervisor, self.admission, limit_memory=False)

        threads.reset()
        self.engine = threads.run_until_complete(make_engine())
        self.scheduler, self.sent = self.engine.scheduler, self.supervisor.sent
        self.clients, self.finished = [], []

    def arrive(self, prompt, max_tokens, *, stream=True, embeds=False, **rules):
        params = SamplingParams(**{"max_tokens": max_tokens, "temperature": 0, **rules})
        client, number = Client(self._windows, prompt, params, self.finished.append), len(self.clients)
        packed, size = self._preprocessor.pack(prompt)
        request = RequestState(
            str(number),
            number,
            packed,
            params,
            client.listen,
            stream,
            size,
            PoolingParams() if embeds else None,
        )
        adapter = self.adapters.get(params.lora_name)
        self.admission.enter(
            request, lambda: self.threads.call_soon(self.engine.add_request, request, adapter)
        )
        client.request = request
        self.clients.append(client)
        return client

    def cancel(self, client):
        client.cancelled = True
        self.threads.call_soon(self.engine.end_request, client.request, Cancelled())

    @property
    def busy_pools(self):
        return [name for name, pool in self.threads.pools.items() if pool]

    def run_job(self, pool):
        self.threads.pools[pool].popleft()()

    def reply(self, not_finite=False):
        """The ranks answer the oldest step."""
        self.supervisor.reply(not_finite)

    def fail(self, num_begun=None):
        """The ranks are lost. So many of the steps in flight, or else all, have written to the cache."""
        self.supervisor.fail(self.supervisor.in_flight if num_begun is None else num_begun)
        self.engine.on_fault(0.0)

    def recover(self, keep_cache=True):
        self.supervisor.recover(keep_cache)
        self.engine.on_recovered(keep_cache)

    def settle(self):
        """Let the loop and the threads do all that they can without the ranks."""
        while self.threads.has_callbacks or self.busy_pools:
            self.threads.turn()
            for pool in self.busy_pools:
                while self.threads.pools[pool]:
                    self.run_job(pool)

    def run_out(self, until=lambda: False):
        for _ in range(5000):
            self.settle()
            if until() or not self.supervisor.in_flight:
                return
            self.reply()
        raise AssertionError("the requests do not finish")
