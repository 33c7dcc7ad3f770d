"""The kernels' cases at the sizes of real models."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bulkhead.gpu_check import real_mixers, real_rowwise
from bulkhead.gpu_check.repeated_trial import RepeatedTrial, Results
from bulkhead.gpu_check.sizes import Sizes
from bulkhead_kernels.checks.cases.encoder import packed
from bulkhead_kernels.checks.cases.experts import uneven_choices
from bulkhead_kernels.interface.experts import Clamp, Experts
from bulkhead_kernels.operands import Adapters, Encoding, KVCache
from bulkhead_kernels.reference.fp8 import quantize

_FP8_TOLERANCE = 0.05
"""Where a kernel rounds its own result to fp8, a last bit can move a number by a step of 6 to 12%."""
_STORED_TOKENS = 4096


def _linear(trial: RepeatedTrial, sizes: Sizes, encoding: Encoding | None, group: int, fp8: bool) -> Results:
    for name, (widths, inputs) in sizes.layer.items():
        matrix = trial.matrix(sum(widths), inputs, encoding, group)
        for tokens in sizes.tokens:
            out, x = trial.blank(tokens, sum(widths)), trial.rows(tokens, inputs)
            call = (
                partial(trial.fp8.linear, out, quantize(x)) if fp8 else partial(trial.kernels.linear, out, x)
            )
            yield from trial.repeat(f"{name}, {tokens} tokens", partial(call, matrix), out)


def _experts(
    trial: RepeatedTrial,
    sizes: Sizes,
    encoding: Encoding | None,
    group: int,
    fp8: bool,
    clamp: Clamp | None = None,
) -> Results:
    hidden, inner = sizes.expert_hidden, sizes.expert_inner
    gate_up = trial.matrix(2 * inner, hidden, encoding, group, sizes.experts)
    down = trial.matrix(hidden, inner, encoding, group, sizes.experts)
    experts = Experts(gate_up, down, "silu")
    if clamp:
        up_bias, down_bias = (trial.rows(sizes.experts, width, 0.3) for width in (2 * inner, hidden))
        experts = Experts(gate_up, down, clamp, up_bias, down_bias)
    for tokens in sizes.tokens:
        out, x = trial.blank(tokens, hidden), trial.rows(tokens, hidden)
        choices = uneven_choices(trial, tokens, sizes.experts, sizes.top_k)
        call = partial(trial.fp8.experts, out, quantize(x)) if fp8 else partial(trial.kernels.experts, out, x)
        work = partial(call, *choices, experts)
        yield from trial.repeat(f"{tokens} tokens", work, out)


def _filled_cache(
    trial: RepeatedTrial, sizes: Sizes, spans: Sequence[range], storage: torch.dtype
) -> tuple[KVCache, Tensor]:
    """With all that comes before `spans`, and its block tables."""
    trial.storage = storage
    tables, blocks = trial.scattered_tables([span.stop for span in spans], 16)
    cache = trial.stale_cache(blocks, 16, sizes.kv_heads, sizes.head_size)
    if storage == torch.float8_e4m3fn:
        cache = replace(cache, scales=trial.put([2**-4, 2**-6], torch.float32))
    piece = _STORED_TOKENS // len(spans)
    for first in range(0, max(span.start for span in spans), piece):
        batch = trial.batch(tables, [range(span.start)[first : first + piece] for span in spans])
        qkv = trial.rows(len(batch.positions), sum(sizes.layer["qkv"][0]))
        trial.kernels.rope_and_store(qkv, cache, batch, None)
    return cache, tables


def _attention(
    trial: RepeatedTrial,
    sizes: Sizes,
    fp8: bool = False,
    window: int = 0,
    chunked: bool = False,
    sinks: bool = False,
) -> Results:
    kernels, widths = trial.kernels, sizes.layer["qkv"][0]
    longest = max(span.stop for spans in sizes.steps.values() for span in spans)
    angles = 3 * trial.normal(longest, sizes.head_size // 2)
    rope = torch.cat([angles.cos(), angles.sin()], 1)
    # Turning by 0, 1 and -1 is exact, so two right kernels round the keys to the same fp8.
    rope = trial.put(rope.round() if fp8 else rope, torch.float32)
    for name, spans in sizes.steps.items():
        cache, tables = _filled_cache(trial, sizes, spans, torch.float8_e4m3fn if fp8 else kernels.dtype)
        batch = trial.batch(tables, spans)
        qkv = trial.rows(len(batch.positions), sum(widths))
        queries, out = qkv[:, : widths[0]], trial.blank(len(qkv), widths[0])
        store = partial(kernels.rope_and_store, qkv, cache, batch, rope)
        yield from trial.repeat(f"rope, {name}", store, queries)
        scale = 1.5 / math.sqrt(sizes.head_size)
        attend = partial(kernels.attention, out, queries, cache, batch, scale, window, chunked=chunked)
        if sinks:
            attend = partial(attend, sinks=trial.put(3 + 4 * trial.normal(sizes.heads), torch.float32))
        # By head, so that one wrong head is not lost among 32.
        yield from trial.repeat(name, attend, out.unflatten(1, (sizes.heads, -1)))


def _gemma4_attention(trial: RepeatedTrial, sizes: Sizes) -> Results:
    return _attention(
        trial, sizes._replace(heads=16 // sizes.shrink, kv_heads=2, head_size=4 * sizes.head_size)
    )


def _gpt_oss_attention(trial: RepeatedTrial, sizes: Sizes) -> Results:
    """On one of two ranks."""
    heads = sizes._replace(kv_heads=sizes.kv_heads // 2, head_size=sizes.head_size // 2)
    for window in (0, 128 // sizes.shrink):
        yield from _attention(trial, heads, window=window, sinks=True)


def _llama4_attention(trial: RepeatedTrial, sizes: Sizes) -> Results:
    """Its chunks are shorter than the model's 8,192, so that their edges fall within most steps."""
    heads = sizes._replace(heads=5 * sizes.kv_heads)
    return _attention(trial, heads, window=1096 // sizes.shrink**2, chunked=True)


def _encoder_attention(trial: RepeatedTrial, sizes: Sizes) -> Results:
    heads = 16 // sizes.shrink
    for name, size, lengths, reach in (
        ("ModernBERT's local layers", 64, [2000, 9, 512, 77, 300], 64),
        ("a tile of Gemma 3", 72, [4096], None),
    ):
        runs = packed([-(-length // sizes.shrink**2) for length in lengths], reach)
        firsts, ends = (trial.put(each, torch.int32) for each in runs)
        qkv, out = trial.rows(len(ends), 3 * heads * size), trial.blank(len(ends), heads * size)
        attend = partial(
            trial.kernels.encoder_attention, out, qkv, heads, heads, firsts, ends, 1.5 / size**0.5
        )
        yield from trial.repeat(name, attend, out.unflatten(1, (heads, -1)))


def _gpt_oss_experts(trial: RepeatedTrial, sizes: Sizes) -> Results:
    """Those of the 20B model, whose width is no multiple of a tile."""
    width = 32 * (90 // sizes.shrink**2)
    sizes = sizes._replace(experts=32 // sizes.shrink, top_k=4, expert_hidden=width, expert_inner=width)
    return _experts(trial, sizes, "mxfp4", 32, fp8=False, clamp=Clamp(1.5, 1.702))


def _lora(trial: RepeatedTrial, sizes: Sizes) -> Results:
    """Four adapters and none: token by token as in decoding, and in runs as in prompts."""
    for name, (widths, inputs) in sizes.layer.items():
        down = trial.put(trial.normal(len(widths), 4, 16, inputs) / math.sqrt(inputs))
        ranks = trial.put(torch.tensor([[16, 8, 16, 5]] * len(widths)), torch.int32)
        adapters = Adapters(down, trial.put(trial.normal(4, 16, sum(widths)) / 4), ranks, widths)
        for tokens in sizes.tokens:
            run = 1 if tokens <= 256 else 100
            slots = trial.put((torch.arange(tokens) // run + 1) % 5 - 1, torch.int32)
            out, x = trial.rows(tokens, sum(widths)), trial.rows(tokens, inputs)
            work = partial(trial.kernels.lora, out, x, adapters, slots)
            yield from trial.repeat(f"{name}, {tokens} tokens", work, out)


class SizedCase(NamedTuple):
    name: str
    run: Callable[..., Results]
    """Takes a trial and the sizes."""
    needs_fp8: bool = False
    """Arithmetic in fp8, which older chips lack."""
    least_tolerance: float = 0.0


def _product(experts: bool, encoding: Encoding | None, group: int = 0, fp8: bool = False) -> SizedCase:
    name = "experts" if experts else "linear"
    name += f" {encoding or 'plain'}" + f"/{group}" * bool(group) + " x fp8" * fp8
    run = partial(_experts if experts else _linear, encoding=encoding, group=group, fp8=fp8)
    return SizedCase(name, run, fp8, _FP8_TOLERANCE if experts and fp8 else 0.0)


_dense, _mixture = partial(_product, False), partial(_product, True)
CASES: dict[str, list[SizedCase]] = {
    "attention": [
        SizedCase("attention", partial(_attention, fp8=False)),
        SizedCase("attention, fp8 cache", partial(_attention, fp8=True)),
    ],
    "int8": [_dense("int8"), _dense("int8", 128)],
    "int4": [_dense("int4", 128), _dense("int4", 32)],
    "fp8": [_dense("fp8"), _dense("fp8", 128)],
    "fp8-arithmetic": [
        _dense("fp8", fp8=True),
        _dense("fp8", 128, fp8=True),
        SizedCase(
            "norm and activation to fp8",
            partial(real_rowwise.norm_and_activation, fp8=True),
            True,
            _FP8_TOLERANCE,
        ),
    ],
    "experts": [_mixture(None), _mixture("int8"), _mixture("int4", 128)],
    "fp8-experts": [_mixture("fp8"), _mixture("fp8", 128, fp8=True)],
    "float4": [_dense("mxfp4", 32), _dense("nvfp4", 16)],
    "float4-experts": [SizedCase("gpt-oss's experts in mxfp4", _gpt_oss_experts), _mixture("nvfp4", 16)],
    "recurrent": [
        SizedCase("Qwen3.5's convolution", partial(real_mixers.convolution, gated=False)),
        SizedCase("LFM2's convolution", partial(real_mixers.convolution, gated=True)),
        SizedCase("Qwen3.5's delta rule", partial(real_mixers.scan, mamba=False)),
        SizedCase("Nemotron's Mamba-2", partial(real_mixers.scan, mamba=True)),
    ],
    "latent": [
        SizedCase("DeepSeek's latent attention", real_mixers.latent_attention),
        SizedCase("DeepSeek's indexer", real_mixers.indexer),
        SizedCase("DeepSeek's products by head", real_mixers.products_by_head),
    ],
    "other-heads": [
        SizedCase("Gemma 4's heads of 512", _gemma4_attention),
        SizedCase("gpt-oss's sinks and window", _gpt_oss_attention),
        SizedCase("Llama 4's chunks", _llama4_attention),
        SizedCase("encoders", _encoder_attention),
    ],
    "others": [
        SizedCase("routing", real_rowwise.routing),
        SizedCase("gates and head norms", real_rowwise.gates_and_head_norms),
        SizedCase("LoRA", _lora),
        SizedCase("norm and activation", partial(real_rowwise.norm_and_activation, fp8=False)),
        SizedCase("sampling", real_rowwise.sampling),
        _dense(None),
    ],
}
"""By job."""
