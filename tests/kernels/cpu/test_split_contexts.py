"""Threads share a long context, and a token gets the bits that one thread gives it in any batch."""

from dataclasses import replace

import pytest
import torch

from bulkhead_kernels.checks.trial import Trial, freed_behind_window
from bulkhead_kernels.cpu import CpuKernels
from bulkhead_kernels.cpu.attention_plan import Task
from bulkhead_kernels.reference import ReferenceKernels

LENGTH = 4400
"""So long that the first parts have a second stripe."""
ENDS = (258, 1030, 4099, LENGTH)
"""Of runs of tokens. Most lie across the start of a stripe."""
RUN = 8

OPTIONS = {
    "causal": {},
    "window": {"window": 770},
    # The last run begins to see in one stripe for some tokens, and in the next for others.
    "window-of-every-part": {"window": 4130, "sinks": torch.linspace(-3, 12, 6)},
    "chunked": {"window": 1025, "chunked": True, "sinks": torch.linspace(-3, 12, 6)},
}


class Context:
    """One sequence's cache, full of the same random numbers for any set of kernels."""

    def __init__(self, kernels, storage=torch.float32, heads=6, kv_heads=2):
        self.trial = trial = Trial(kernels, storage)
        self.tables, blocks = trial.scattered_tables([LENGTH], 16)
        self.cache = trial.stale_cache(blocks, 16, kv_heads, 64)
        qkv = trial.normal(LENGTH, (heads + 2 * kv_heads) * 64)
        kernels.rope_and_store(qkv, self.cache, trial.batch(self.tables, [range(LENGTH)]), None)
        self.queries = qkv[:, : heads * 64]

    def attend(self, kernels, start, stop, **options):
        spans, queries = [range(start, stop)], self.queries[start:stop]
        batch, out = self.trial.batch(self.tables, spans), torch.full_like(queries, torch.nan)
        if window := options.get("window"):
            batch = freed_behind_window(batch, spans, 16, window)
        kernels.attention(out, queries, self.cache, batch, 0.3, **options)
        return out


@pytest.fixture(scope="module")
def context(kernels):
    return Context(kernels)


def require_same_bits(context, many_threads, one_thread, **options):
    for end in ENDS:
        prompt = context.attend(one_thread, end - 40, end, **options)
        assert torch.equal(prompt, context.attend(many_threads, end - 40, end, **options))
        for run in range(1, RUN + 1):
            steps = [context.attend(many_threads, at - run, at, **options) for at in (end - run, end)]
            assert torch.equal(prompt[-2 * run :], torch.cat(steps))


@pytest.mark.parametrize("name", OPTIONS)
def test_prompts_drafts_and_single_tokens_agree_with_one_thread(context, kernels, one_thread, name):
    require_same_bits(context, kernels, one_thread, **OPTIONS[name])


def test_so_do_unshared_heads_with_a_soft_cap_and_an_fp8_cache(kernels, one_thread):
    context = Context(kernels, torch.float8_e4m3fn, heads=3, kv_heads=3)
    require_same_bits(context, kernels, one_thread, soft_cap=4.0)


def test_merged_parts_match_the_reference(context, kernels):
    reference = Context(ReferenceKernels())
    for options in OPTIONS.values():
        expected = reference.attend(reference.trial.kernels, LENGTH - 3, LENGTH, **options)
        torch.testing.assert_close(context.attend(kernels, LENGTH - 3, LENGTH, **options), expected)


def test_a_recording_follows_a_context_as_it_grows_and_gives_every_thread_a_task(context, one_thread):
    kernels, out = CpuKernels(5), torch.empty(1, 6 * 64)
    batch = context.trial.batch(context.tables, [range(1)])
    batch, queries = replace(batch, positions=batch.positions.clone()), torch.empty_like(out)
    replay = kernels.record(lambda: kernels.attention(out, queries, context.cache, batch, 0.3), 1)
    plan, tasks = kernels._buffer("attention plan", 1, len(Task._fields), dtype=torch.int32), []
    for position in (100, 1000, LENGTH - 1, 100):
        batch.positions[0], queries[0] = position, context.queries[position]
        replay(1)
        assert torch.equal(out, context.attend(one_thread, position, position + 1))
        tasks.append(int(plan[0, 0]))
    assert tasks == [2, 8, 32, 2]


@pytest.mark.parametrize("top_k", [0, 700])
def test_latent_attention_agrees_with_one_thread_and_with_the_reference(kernels, one_thread, top_k):
    def attend(kernels, replays):
        trial, spans = Trial(kernels, torch.float32), [range(LENGTH - 2, LENGTH), range(300, 301), range(1)]
        tables, blocks = trial.scattered_tables([span.stop for span in spans], 16)
        cache = kernels.latent_cache(blocks, 16, 8, 24, torch.float32, trial.allocate)
        for stored in (cache.keys, cache.values):
            stored.copy_(trial.normal(stored.numel()).view_as(stored))
        queries = trial.normal(4, 5 * 24), trial.normal(4, 5, 8)
        batch, out = trial.batch(tables, spans), torch.empty(4, 5 * 24)
        selection = torch.arange(top_k).int().repeat(4, 1) if top_k else None

        def work():
            kernels.latent_attention(out, *queries, cache, batch, 0.4, selection)

        replay = kernels.record(work, 4) or (lambda tokens: work())
        for _ in range(replays):
            out.fill_(torch.nan)
            replay(4)
        return out

    shared = attend(kernels, replays=2)
    assert torch.equal(shared, attend(one_thread, replays=1))
    torch.testing.assert_close(shared, attend(ReferenceKernels(), replays=1))
