from functools import partial

from tests.kernels.cuda.workloads.operands import empty, floats, integers


def encoder_attention(kernels, counts, heads=12, size=64, rotated=False):
    tokens = sum(counts)
    firsts, ends = integers(2 * tokens).split(tokens)
    qkv, angles = empty(tokens, 3 * heads * size), floats(tokens, size) if rotated else None
    kernels.encoder_attention(empty(tokens, heads * size), qkv, heads, heads, firsts, ends, 0.1, angles)


WORK = {
    "encoder-64": encoder_attention,
    "encoder-72-rotated": partial(encoder_attention, heads=16, size=72, rotated=True),
}
CAPABILITIES = {"encoder-72-rotated": (89, 90)}
