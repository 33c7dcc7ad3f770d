import re
import time
from pathlib import Path

import psutil

from tests.servers import wait_until

HISTOGRAMS = {
    "vllm:time_to_first_token_seconds": None,
    "vllm:time_per_output_token_seconds": None,
    "vllm:e2e_request_latency_seconds": None,
    "bulkhead_queue_time_seconds": None,
    "bulkhead_longest_pause_seconds": None,
    "vllm:request_prompt_tokens": 20,
    "vllm:request_generation_tokens": 14,
    "vllm:request_params_n": 2,
}


def settled(triton):
    """A page on which every request that has ended is in the histograms."""

    def page_if_settled():
        page = triton.metrics()
        ended = [
            page.total("bulkhead_requests_finished_total", model="small", reason=r)
            for r in ("stop", "length")
        ]
        return page.total("vllm:request_params_n_count", model="small") == sum(ended) and page

    return wait_until(page_if_settled)


def test_a_request_shows_in_every_counter_and_histogram(triton):
    before = settled(triton)
    triton.generate(list(range(20, 40)), model="small", n=2, max_tokens=7, ignore_eos=True)

    def grown(name, **labels):
        labels |= {"model": "small", "version": "1"}
        return triton.metrics().total(name, **labels) - before.total(name, **labels)

    wait_until(lambda: grown("vllm:request_params_n_count") and grown("bulkhead_requests_finished_total"))
    assert grown("bulkhead_requests_finished_total", reason="length") == 1
    assert (grown("vllm:prompt_tokens_total"), grown("vllm:generation_tokens_total")) == (20, 14)
    for name, amount in HISTOGRAMS.items():
        assert grown(f"{name}_count") == grown(f"{name}_bucket", le="+Inf") == 1
        assert grown(f"{name}_sum") == amount if amount else grown(f"{name}_sum") >= 0


def test_prefix_hits_and_invalid_requests_are_counted(triton):
    hits = triton.metric("bulkhead_prefix_cache_hit_tokens_total")
    invalid = triton.metric("bulkhead_requests_finished_total", reason="invalid")
    for _ in range(2):
        triton.generate(list(range(100, 170)), max_tokens=1)
    triton.submit("Hello", n=0).wait()
    wait_until(lambda: triton.metric("bulkhead_prefix_cache_hit_tokens_total") >= hits + 64)
    wait_until(lambda: triton.metric("bulkhead_requests_finished_total", reason="invalid") > invalid)


def test_gauges_follow_a_running_request(triton):
    call = triton.submit("Hello", max_tokens=60_000, ignore_eos=True)
    wait_until(lambda: triton.metric("bulkhead_requests_running") == 1)
    wait_until(lambda: 0 < triton.metric("bulkhead_kv_cache_usage") < 1)
    page = wait_until(lambda: (page := triton.metrics()).total("vllm:kv_cache_usage_perc") and page)
    assert page.total("vllm:num_requests_running", model="llm") == 1
    blocks = f"{page.total('bulkhead_kv_cache_blocks', model='llm'):.0f}"
    assert page.total("vllm:cache_config_info", model="llm", block_size="16", num_gpu_blocks=blocks) == 1
    call.cancel()
    assert triton.metrics().state("llm") == "ready"
    assert psutil.Process(triton.rank_pids()[0]) in triton.stub().children(recursive=True)


def test_the_heartbeat_keeps_up_with_the_clock(triton):
    asked = time.time()
    wait_until(lambda: asked - 5 < triton.metric("bulkhead_heartbeat_timestamp_seconds") <= time.time())


def test_the_manual_lists_exactly_the_metrics_on_the_page(triton):
    manual = (Path(__file__).parents[2] / "docs" / "metrics.md").read_text()
    listed = set(re.findall(r"^\| `((?:vllm:|bulkhead_)\w+)", manual, re.MULTILINE))
    ours = [name for name in triton.metrics().names if name.startswith(("vllm:", "bulkhead_"))]
    assert listed == {re.sub(r"_(bucket|sum|count)$", "", name) for name in ours}
