"""The table: what each row compares, under which load, and its target."""

from dataclasses import dataclass, replace
from typing import Literal

from .results import Goal


@dataclass(frozen=True)
class Workload:
    streams: int
    requests: int
    prompt_tokens: int = 128
    answer_tokens: int = 128
    kind: Literal["random", "chat", "rewrite", "start"] = "random"
    temperature: float = 0
    top_p: float = 1


@dataclass(frozen=True)
class Row:
    """Systems are named in `factory.py`. Rows with one load and one system share their runs."""

    title: str
    load: Workload
    system: str
    baselines: list[str]
    """The result is against the fastest of them."""
    goal: Goal
    figure: str = "tokens_per_s"


UNITS = {"tokens_per_s": "tokens/s", "first_token_ms": "ms", "resident_mb": "MB", "start_s": "s"}
_LOADS = {"1": Workload(1, 2), "8": Workload(8, 8), "32": Workload(32, 32)}
_NO_LOSS = Goal("no loss beyond the noise")


def _at_least(bound: float) -> Goal:
    return Goal("at least", bound)


def _each(name: str, title: str, system: str, baselines: list[str], *goals: Goal) -> dict[str, Row]:
    """Rows for 1, 8 and 32 streams, as far as there are goals."""
    return {
        f"{name}-{n}": Row(f"{title}, {n} stream{'s' * (n != '1')}", _LOADS[n], system, baselines, goal)
        for n, goal in zip(_LOADS, goals, strict=False)
    }


_OVER_LLAMA = [_at_least(1.5), _at_least(2.5), _at_least(2.5)]
_OVER_OPENVINO = [_at_least(2), _at_least(1.8), _at_least(1.5)]
_SLIGHT_LEAD, _SERVED = _at_least(1.2), _at_least(0.92)
_CHATS = Workload(8, 8, kind="chat")
_BOTH_PEERS = ["peer", "openvino"]

ROWS = {
    **_each("streams", "Against llama-server", "ours", ["peer"], *_OVER_LLAMA),
    **_each("openvino", "No servers, 16-bit", "engine", ["openvino"], *_OVER_OPENVINO),
    **_each("fastest", "Against the faster peer", "ours", _BOTH_PEERS, *[_at_least(1.5)] * 3),
    **_each("openvino-int8", "No servers, int8", "engine-int8", ["openvino-int8"], *_OVER_OPENVINO),
    "sampled-8": Row(
        "Sampled chats, 8 streams",
        replace(_CHATS, temperature=0.7, top_p=0.9),
        "ours",
        _BOTH_PEERS,
        _at_least(1.3),
    ),
    "draft-1": Row(
        "The largest model with a draft model against without, 1 stream",
        Workload(1, 1, kind="chat"),
        "drafted-largest",
        ["largest"],
        _at_least(1.8),
    ),
    "draft-8": Row(
        "The largest model with a draft model against without, 8 streams",
        _CHATS,
        "drafted-largest",
        ["largest"],
        _NO_LOSS,
    ),
    "largest-8": Row(
        "The largest model, 8 streams",
        _CHATS,
        "largest",
        ["peer-largest", "openvino-largest"],
        _at_least(1.3),
    ),
    **_each("triton", "Through Triton against the bare `Engine`", "ours", ["engine"], _SERVED, _SERVED),
    "triton": Row(
        "Through Triton against the bare `Engine`, 32 streams", _LOADS["32"], "ours", ["engine"], _SERVED
    ),
    "first-token": Row(
        "Time to first token, 1 stream", _LOADS["1"], "ours", ["peer"], Goal("at most", 0.8), "first_token_ms"
    ),
    **_each("int16", "int16 against llama-server", "int16", ["peer"], *_OVER_LLAMA),
    **_each("int8", "int8 against Q8_0", "int8", ["peer-q8"], *[_SLIGHT_LEAD] * 3),
    "larger-1": Row("The larger model, 1 stream", Workload(1, 1), "larger", ["peer-larger"], _SLIGHT_LEAD),
    "larger-8": Row("The larger model, 8 streams", _LOADS["8"], "larger", ["peer-larger"], _SLIGHT_LEAD),
    "larger-32": Row("The larger model, 32 streams", _LOADS["32"], "larger", ["peer-larger"], _SLIGHT_LEAD),
    "long-prompt": Row(
        "A 2,048-token prompt, 1 stream", Workload(1, 1, 2048), "ours", ["peer"], _SLIGHT_LEAD
    ),
    "rewrite": Row(
        "Speculation, rewriting a text",
        Workload(1, 2, kind="rewrite"),
        "speculating",
        ["ours"],
        _at_least(1.5),
    ),
    **_each("speculation", "Speculation, random prompts", "speculating", ["ours"], _NO_LOSS),
    **_each("ranks", "Two ranks against one", "two-ranks", ["ours"], *[_at_least(0.8)] * 2),
    "stages": Row(
        "Two pipeline stages against one, 32 streams",
        _LOADS["32"],
        "two-stages",
        ["one-stage"],
        _at_least(1.6),
    ),
    "gateway": Row("Through the gateway against gRPC", _LOADS["32"], "gateway", ["ours"], _at_least(0.9)),
    "front-end": Row(
        "Front end, 256 streams at 10 ms a step", Workload(256, 768), "paced", [], _at_least(20_000)
    ),
    **_each("watchdog", "Watchdog and standbys on against off", "ours", ["unwatched"], _NO_LOSS),
    "start": Row(
        "Start to first token", Workload(1, 1, 128, 1, "start"), "fresh", [], Goal("under", 6), "start_s"
    ),
    "memory": Row(
        "Stub, fork server and rank, apart from weights and KV cache",
        _LOADS["32"],
        "ours",
        [],
        Goal("under", 700),
        "resident_mb",
    ),
}
ON_REQUEST = ("int16-*", "larger-32")
"""Left out unless named: the default computes in int16, and the other takes long."""
HEADLINE = (
    "streams-*",
    "openvino-*",
    "fastest-*",
    "sampled-8",
    "draft-*",
    "largest-8",
    "triton*",
    "first-token",
)
"""What the name `headline` stands for."""
