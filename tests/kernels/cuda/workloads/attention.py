from dataclasses import replace
from functools import partial

import torch

from bulkhead_kernels.interface.attention import HeadOptions
from bulkhead_kernels.operands import Batch, Norm
from tests.kernels.cuda.workloads.operands import allocate, empty, floats, integers


def attention(
    kernels, counts, heads=32, kv_heads=8, size=128, normed=False, fp8=False, extra=None, **options
):
    tokens = sum(counts)
    cache = kernels.kv_cache(4, 16, kv_heads, size, torch.float8_e4m3fn if fp8 else torch.bfloat16, allocate)
    cache = replace(cache, scales=floats(2) if fp8 else None)
    # The runner cuts its inputs from one buffer, so their alignment varies with the batch.
    inputs = integers(2 * tokens + len(counts) + 1).split([tokens, tokens, len(counts) + 1])
    batch = Batch(inputs[0], inputs[1], integers(4, max(counts)), inputs[2], max(counts))
    extra = extra or HeadOptions()
    qkv = empty(tokens, (heads + (len(extra.parts) - 1) * kv_heads) * size)
    norms = (Norm(floats(size), 1e-6),) * 2 if normed else None
    kernels.rope_and_store(qkv, cache, batch, floats(9, size), norms, extra)
    kernels.attention(empty(tokens, heads * size), qkv[:, : heads * size], cache, batch, 0.1, **options)


def with_images(kernels, counts):
    attention(kernels, counts, heads=16, size=256, window=1024, last_seen=integers(sum(counts)))


def split_norm(kernels, counts):
    x, sums = empty(sum(counts), 2048)[:, :1536], floats(sum(counts), 2)
    kernels.sum_squares(sums[:, 1:], x, 1 / 6144)
    kernels.finish_norm(x, sums[:, 1:], Norm(floats(1536), 1e-6))


_KEYS_AS_VALUES = HeadOptions("qk", value_norm=Norm(floats(512), 1e-6))
_size_512 = partial(attention, kv_heads=4, size=512, normed=True, extra=_KEYS_AS_VALUES)
WORK = {
    "attention-128": attention,
    "attention-64": partial(attention, heads=14, kv_heads=2, size=64, normed=True),
    "attention-96-window": partial(attention, kv_heads=32, size=96, window=2047),
    "attention-256-capped": partial(attention, heads=16, size=256, window=4096, soft_cap=50.0),
    "attention-128-fp8": partial(attention, fp8=True),
    "attention-512": _size_512,
    "attention-512-fp8": partial(_size_512, fp8=True),
    "attention-64-sinks-chunked": partial(
        attention,
        heads=64,
        size=64,
        window=8192,
        chunked=True,
        sinks=floats(64),
        extra=HeadOptions("q", interleaved=True, query_scales=floats(9, 1)),
    ),
    "attention-256-images": with_images,
    "split-norm": split_norm,
}
CAPABILITIES = {
    "attention-64": (90,),
    "attention-96-window": (90,),
    "attention-128-fp8": (80, 90),
    "attention-512": (89, 90),
    "attention-512-fp8": (90,),
    "attention-64-sinks-chunked": (90,),
    "attention-256-images": (90,),
    "split-norm": (90,),
}


def require_what_the_grids_assume(capability, variants):
    """A processor holds as many narrow programs as a grid has for it."""
    from bulkhead_kernels.cuda.attention.launch import resident_programs
    from tests.kernels.cuda.absent_gpu import CHIPS

    chip = CHIPS[capability]
    wide, *narrow = [variant for variant in variants if variant.name == "_attend"]
    assert [variant.constants["wide"] for variant in (wide, *narrow)] == [True, False, False]
    for variant in narrow:
        programs = resident_programs(chip, variant.constants["pairs"], variant.constants["across"])
        # The driver keeps 1 kB for each program, which a chip's limit for one leaves out.
        assert programs * (variant.shared_bytes + 1024) <= chip.shared_bytes + 1024
        assert programs * variant.registers * 128 <= 1 << 16
    if capability == 90:
        # A thread has 64 sums to fade and 32 scores, whose scale must cost no multiply of its own.
        assert wide.main_loop["FFMA"] >= 32
        assert wide.main_loop["FMUL"] < 64 + 32
