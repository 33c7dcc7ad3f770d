"""The engine's statistics as metrics, reported a few times a second."""

import time
from collections.abc import Iterable, Mapping
from typing import get_args

from bulkhead.engine.core.stats import RequestRecord, State, Stats
from bulkhead.server.instance_lease import InstanceLease
from bulkhead.server.metric_series import CumulativeSeries, GaugeSeries, SeriesKey

HELP = {
    "vllm:prompt_tokens_total": "Prompt tokens taken in.",
    "vllm:generation_tokens_total": "Tokens generated.",
    "vllm:time_to_first_token_seconds": "From a request's arrival to its first token.",
    "vllm:time_per_output_token_seconds": "A request's mean time between tokens.",
    "vllm:e2e_request_latency_seconds": "From a request's arrival to its last token.",
    "vllm:request_prompt_tokens": "Tokens in a request's prompt.",
    "vllm:request_generation_tokens": "Tokens generated for a request.",
    "vllm:request_params_n": "Samples that a request asked for.",
    "vllm:num_requests_running": "Requests in the running batch.",
    "vllm:num_requests_waiting": "Requests in the queue.",
    "vllm:kv_cache_usage_perc": "Share of the KV cache's blocks in use, from 0 to 1.",
    "vllm:gpu_cache_usage_perc": "The older name of vllm:kv_cache_usage_perc.",
    "vllm:cache_config_info": "Always 1. The labels give the KV cache's size.",
    "bulkhead_queue_time_seconds": "From a request's arrival to its first step.",
    "bulkhead_longest_pause_seconds": "A request's longest wait for its next token.",
    "bulkhead_requests_finished_total": "Requests that have ended, by reason.",
    "bulkhead_steps_total": "Steps committed.",
    "bulkhead_prefix_cache_queried_tokens_total": "Prompt tokens looked up in the prefix cache.",
    "bulkhead_prefix_cache_hit_tokens_total": "Prompt tokens found in the prefix cache.",
    "bulkhead_image_tiles_encoded_total": "Tiles of images that the vision tower has encoded.",
    "bulkhead_preemptions_total": "Sequences set back for want of KV blocks.",
    "bulkhead_speculation_guessed_tokens_total": "Draft tokens that were verified.",
    "bulkhead_speculation_accepted_tokens_total": "Draft tokens that were accepted.",
    "bulkhead_restarts_total": "Times that the ranks were replaced, by cause.",
    "bulkhead_recovery_seconds_total": "Time from noticing faults until ranks were ready again.",
    "bulkhead_last_recovery_seconds": "That time for the latest fault.",
    "bulkhead_heals": "Times that serve has reloaded the model or restarted its server after a fault.",
    "bulkhead_state": "1 for the engine's present state, 0 for the others.",
    "bulkhead_heartbeat_timestamp_seconds": "When these metrics were last updated, in Unix time, to 5 s.",
    "bulkhead_requests_running": "Requests in the running batch.",
    "bulkhead_requests_waiting": "Requests in the queue.",
    "bulkhead_kv_cache_usage": "Share of the KV cache's blocks in use, from 0 to 1.",
    "bulkhead_kv_cache_blocks": "Blocks in the KV cache.",
    "bulkhead_recurrent_state_usage": "Share of the slots of recurrent state in use, from 0 to 1.",
    "bulkhead_recurrent_state_slots": "Slots of recurrent state.",
    "bulkhead_tensor_parallel_size": "Ranks that share each layer now.",
    "bulkhead_missing_ranks": "How many fewer ranks run than the settings ask for. Above 0 is degraded.",
    "bulkhead_retired_devices": "Devices given up since the load, whether or not a spare took their place.",
    "bulkhead_draining_copies": "Older copies of the model that open streams still hold after a reload.",
    "bulkhead_rank_pid": "Process id of each active and standby rank.",
}
_VLLM_GAUGES = {
    "vllm:num_requests_running": "bulkhead_requests_running",
    "vllm:num_requests_waiting": "bulkhead_requests_waiting",
    "vllm:kv_cache_usage_perc": "bulkhead_kv_cache_usage",
    "vllm:gpu_cache_usage_perc": "bulkhead_kv_cache_usage",
}
"""The names under which routers, such as the Kubernetes inference gateway, look for our gauges."""
_REASONS = ("stop", "length", "cancelled", "timeout", "error", "refused", "invalid")

# Every bound that the vLLM backend has is among these, so a query for one `le` still finds it.
_SHORT_S = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_TOKEN_S = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5)
_PAUSE_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 20, 30, 60, 120, 300, 600)
_WHOLE_S = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
# The same for every length of model: a series that outlives a reload cannot change its bounds.
_TOKENS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))


class MetricsReporter:
    """For one thread at a time."""

    def __init__(
        self, labels: Mapping[str, str], instance: str | None, lease: InstanceLease, heals: int
    ) -> None:
        """`instance` tells the gauges of a model's instances apart, if it has several."""
        self._totals = totals = CumulativeSeries(labels, HELP)
        self._gauges = GaugeSeries(
            {**labels, "model_instance": instance} if instance else labels, HELP, lease
        )
        self._lease, self._heals = lease, heals
        self._counted: dict[SeriesKey, float] = {}
        self._queue = totals.histogram("bulkhead_queue_time_seconds", _SHORT_S)
        self._first_token = totals.histogram("vllm:time_to_first_token_seconds", _SHORT_S)
        self._per_token = totals.histogram("vllm:time_per_output_token_seconds", _TOKEN_S)
        self._pause = totals.histogram("bulkhead_longest_pause_seconds", _PAUSE_S)
        self._whole = totals.histogram("vllm:e2e_request_latency_seconds", _WHOLE_S)
        self._prompt = totals.histogram("vllm:request_prompt_tokens", _TOKENS)
        self._generated = totals.histogram("vllm:request_generation_tokens", _TOKENS)
        self._samples = totals.histogram("vllm:request_params_n", (1, 2, 5, 10, 20))

    def report(self, stats: Stats, invalid: int) -> None:
        """`invalid` counts the requests refused before they reached the engine."""
        for key, value in _counters(stats, invalid).items():
            counter = self._totals.counter(key)
            if (more := value - self._counted.get(key, 0)) > 0:
                counter.increment(more)
                self._counted[key] = value
        of_this_copy = {
            SeriesKey("bulkhead_draining_copies"): self._lease.count_older(),
            SeriesKey("bulkhead_heals"): self._heals,
        }
        self._gauges.update(_gauges(stats) | of_this_copy)

    def observe(self, records: Iterable[RequestRecord]) -> None:
        for count, record in enumerate(records, 1):
            for histogram, seconds in (
                (self._queue, record.queue_s),
                (self._first_token, record.first_token_s),
                (self._per_token, record.per_token_s),
                (self._pause, record.longest_pause_s),
            ):
                if seconds is not None:
                    histogram.observe(seconds)
            if record.reason in ("stop", "length"):
                self._whole.observe(record.total_s)
                self._prompt.observe(record.prompt_tokens)
                self._generated.observe(record.generated_tokens)
                self._samples.observe(record.n)
            # Triton keeps the GIL during these calls, and the engine's loop may be waiting for it. Getting
            # it back takes long, so giving it up for every record would fall behind a busy engine.
            if count % 32 == 0:
                time.sleep(0)

    def reset(self) -> None:
        """A new engine counts from zero."""
        self._counted.clear()

    def close(self) -> None:
        self._gauges.close()


def _counters(stats: Stats, invalid: int) -> dict[SeriesKey, float]:
    found: dict[SeriesKey, float] = {
        SeriesKey("vllm:prompt_tokens_total"): stats.prompt_tokens,
        SeriesKey("vllm:generation_tokens_total"): stats.generated_tokens,
        SeriesKey("bulkhead_steps_total"): stats.steps,
        SeriesKey("bulkhead_prefix_cache_queried_tokens_total"): stats.prefix_queried_tokens,
        SeriesKey("bulkhead_prefix_cache_hit_tokens_total"): stats.prefix_hit_tokens,
        SeriesKey("bulkhead_image_tiles_encoded_total"): stats.encoded_tiles,
        SeriesKey("bulkhead_preemptions_total"): stats.preemptions,
        SeriesKey("bulkhead_speculation_guessed_tokens_total"): stats.guessed_tokens,
        SeriesKey("bulkhead_speculation_accepted_tokens_total"): stats.accepted_guesses,
        SeriesKey("bulkhead_recovery_seconds_total"): stats.recovery_s,
    }
    for reason, count in (dict.fromkeys(_REASONS, 0) | stats.finishes | {"invalid": invalid}).items():
        found[SeriesKey("bulkhead_requests_finished_total", (("reason", reason),))] = count
    for cause, count in stats.restarts.items():
        found[SeriesKey("bulkhead_restarts_total", (("cause", cause),))] = count
    return found


def _gauges(stats: Stats) -> dict[SeriesKey, float]:
    found: dict[SeriesKey, float] = {
        SeriesKey("bulkhead_requests_running"): stats.running,
        SeriesKey("bulkhead_requests_waiting"): stats.waiting,
        SeriesKey("bulkhead_kv_cache_usage"): stats.kv_cache_usage,
        SeriesKey("bulkhead_kv_cache_blocks"): stats.kv_blocks,
        SeriesKey("bulkhead_recurrent_state_usage"): stats.state_slot_usage,
        SeriesKey("bulkhead_recurrent_state_slots"): stats.state_slots,
        SeriesKey("bulkhead_last_recovery_seconds"): stats.last_recovery_s,
        SeriesKey("bulkhead_tensor_parallel_size"): stats.tensor_parallel_size,
        SeriesKey("bulkhead_missing_ranks"): stats.missing_ranks,
        SeriesKey("bulkhead_retired_devices"): stats.retired_devices,
        # Rounded, as each change is a round trip to Triton.
        SeriesKey("bulkhead_heartbeat_timestamp_seconds"): time.time() // 5 * 5,
    }
    found |= {SeriesKey(name): found[SeriesKey(ours)] for name, ours in _VLLM_GAUGES.items()}
    cache = (("block_size", str(stats.block_size)), ("num_gpu_blocks", str(stats.kv_blocks)))
    found[SeriesKey("vllm:cache_config_info", cache)] = 1
    for role, pids in (("active", stats.active_pids), ("standby", stats.standby_pids)):
        for rank, pid in enumerate(pids):
            found[SeriesKey("bulkhead_rank_pid", (("rank", str(rank)), ("role", role)))] = pid
    for state in get_args(State):
        found[SeriesKey("bulkhead_state", (("state", state),))] = state == stats.state
    return found
