"""Each stated limit at its maximum, and how two of them make one request."""

import json
import random
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import cycle, islice
from typing import Any

from bulkhead import limits
from bulkhead.client import Request
from bulkhead.prompts import Chat, Prompt

ENDLESS_TEMPLATE = "{% for _ in range(laps | default(0)) %}{% for _ in range(laps) %}{% endfor %}{% endfor %}"
"""Goes before the model's own template, whose cost no client decides."""
_TOKENS = 4
_KEPT_TOKENS = 32
_TOO_LONG = "tokens and this model takes"
_SANDBOX = f"takes more than {limits.SANDBOX_CPU_S} s"


@dataclass(frozen=True)
class Shape:
    """Of the model."""

    length: int
    vocabulary: int


@dataclass(frozen=True)
class Costly:
    prompt: Prompt | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
    refusals: tuple[str, ...] = ()
    """Parts of the errors that it may rightly end with."""
    fills_context: bool = False
    stream: bool = True
    alone: bool = False
    """It would void another limit in the same request."""
    embed: bool = False

    def request(self, shape: Shape) -> Request:
        sampling = {"max_tokens": _TOKENS, "ignore_eos": True, "seed": 1} | self.sampling
        prompt = self.prompt
        if self.fills_context and prompt is None:
            # Room for the answer's tokens, so that the steps after the prompt are seen too.
            prompt = _ids(shape.length - sampling["max_tokens"], shape)
        elif self.fills_context and "truncate_prompt_tokens" in sampling:
            sampling["truncate_prompt_tokens"] = -1
        returns = [name for name in ("logprobs", "prompt_logprobs") if name in sampling]
        return Request(prompt or "Once upon a time", sampling, self.stream, returns, embed=self.embed)


def combine(parts: Sequence[Costly]) -> list[Costly]:
    """One request with all the limits, or one for each if they exclude one another."""
    prompts = [part.prompt for part in parts if part.prompt is not None]
    grammars = sum("structured_outputs" in part.sampling for part in parts)
    # A prompt that is not truncated has the length that it has.
    lengths = sum(
        part.fills_context or (part.prompt is not None and "truncate_prompt_tokens" not in part.sampling)
        for part in parts
    )
    if max(len(prompts), grammars, lengths) > 1 or any(part.alone for part in parts):
        return list(parts)
    both = Costly(
        next(iter(prompts), None),
        {key: value for part in parts for key, value in part.sampling.items()},
        tuple(refusal for part in parts for refusal in part.refusals),
        any(part.fills_context for part in parts),
        all(part.stream for part in parts),
    )
    if len(parts) > 1 and both.sampling.keys() & {"logprobs", "prompt_logprobs"}:
        both = replace(both, refusals=(*both.refusals, "the answer"))
    return [both]


@cache
def _words(size: int) -> str:
    draws = random.Random(0)
    some = " ".join(_word(draws, draws.randint(1, 9)) for _ in range(5000)) + " "
    return (some * (size // len(some) + 1))[:size]


@cache
def _ids(count: int, shape: Shape) -> list[int]:
    return random.Random(0).choices(range(shape.vocabulary), k=count)


def _word(draws: random.Random, letters: int) -> str:
    return "".join(draws.choices(string.ascii_lowercase, k=letters))


def _user(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


def _truncated(prompt: Prompt) -> Costly:
    return Costly(prompt, {"truncate_prompt_tokens": _KEPT_TOKENS})


def _characters(shape: Shape, draws: random.Random) -> Costly:
    """Tokens that are as long as can be."""
    most = max(limits.TEXT_CHARS_ANY_MODEL, limits.TEXT_CHARS_PER_TOKEN * shape.length)
    return Costly("-" * most, refusals=(_TOO_LONG,))


@cache
def _nested_chat() -> Chat:
    deep: list[Any] = []
    for _ in range(limits.MAX_JSON_DEPTH - 4):
        deep = [deep]
    lists: list[list[int]] = [[] for _ in range(limits.MAX_JSON_CONTAINERS - 2 * limits.MAX_JSON_DEPTH)]
    count = limits.MAX_JSON_VALUES - limits.MAX_JSON_CONTAINERS
    variables: dict[str, Any] = {"deep": deep, "lists": lists, "numbers": [1 / 3] * count}
    variables["text"] = _words(limits.MAX_JSON_BYTES - len(json.dumps(variables)) - 1000)
    return Chat([_user("Hello")], None, variables)


def _bad_words(shape: Shape, draws: random.Random) -> Costly:
    signs = [chr(code) for code in range(0x1F300, 0x1F500)]
    words = ["".join(draws.choices(signs, k=limits.MAX_BAD_WORD_CHARS)) for _ in range(limits.MAX_BAD_WORDS)]
    return Costly(sampling={"bad_words": words})


def _grammar(*refusals: str, max_tokens: int = _TOKENS, **structure: object) -> Costly:
    return Costly(sampling={"structured_outputs": structure, "max_tokens": max_tokens}, refusals=refusals)


def _schema(shape: Shape, draws: random.Random) -> Costly:
    names = [_word(draws, 8) for _ in range(1000)]
    properties = {name: {"enum": [_word(draws, 19) for _ in range(10)]} for name in names}
    schema = {"type": "object", "properties": properties, "required": names, "description": ""}
    schema["description"] = "a" * (limits.MAX_GRAMMAR_BYTES - len(json.dumps(schema, separators=(",", ":"))))
    return _grammar(json=schema)


def _choices(shape: Shape, draws: random.Random) -> Costly:
    letters = limits.MAX_GRAMMAR_BYTES // limits.MAX_CHOICES
    return _grammar(choice=[_word(draws, letters) for _ in range(limits.MAX_CHOICES)])


def _compiling(shape: Shape, draws: random.Random) -> Costly:
    """Each optional property may be followed by every later one."""
    objects = [
        {"properties": {_word(draws, 8): {"type": "string", "maxLength": at % 50} for at in range(2400)}}
        for _ in range(2)
    ]
    return _grammar(_SANDBOX, json={"anyOf": objects})


def _answer(shape: Shape, draws: random.Random) -> Costly:
    top = min(limits.MAX_LOGPROBS, shape.vocabulary)
    # See "The size of an answer" in docs/protocol.md. A few samples take fewer steps than one.
    tokens = limits.MAX_ANSWER_BYTES // (64 * (top + 1) + 64)
    samples = 64
    sampling = {"n": samples, "logprobs": top, "max_tokens": min(tokens // samples, shape.length // 2)}
    return Costly(sampling=sampling, stream=False)


def _sampling(**make: Callable[[Shape, random.Random], object]) -> Callable[[Shape, random.Random], Costly]:
    return lambda shape, draws: Costly(sampling={key: value(shape, draws) for key, value in make.items()})


def _some_ids(count: int, shape: Shape) -> range:
    """Half of the vocabulary at most."""
    return range(shape.vocabulary - min(count, shape.vocabulary // 2), shape.vocabulary)


_CHAT_BYTES = limits.MAX_PROMPT_BYTES - 1000
_MESSAGE_BYTES = _CHAT_BYTES // limits.MAX_MESSAGES - 40

PROMPTS: dict[str, Callable[[Shape, random.Random], Costly]] = {
    "text": lambda shape, draws: _truncated(_words(limits.MAX_PROMPT_BYTES)),
    "chat": lambda shape, draws: Costly(Chat([_user(_words(_CHAT_BYTES))]), refusals=(_TOO_LONG,)),
    "token-ids": lambda shape, draws: _truncated(_ids(limits.MAX_PROMPT_TOKEN_IDS, shape)),
    "characters": _characters,
    "messages": lambda shape, draws: _truncated(Chat([_user(_words(_MESSAGE_BYTES))] * limits.MAX_MESSAGES)),
    "json": lambda shape, draws: Costly(_nested_chat()),
    "rendering": lambda shape, draws: Costly(
        Chat([_user("Hi")], None, {"laps": 99_999}), refusals=(_SANDBOX,)
    ),
    "embedding": lambda shape, draws: Costly(_ids(shape.length, shape)[::-1], alone=True, embed=True),
    "context": lambda shape, draws: Costly(fills_context=True),
}
LIMITS: dict[str, Callable[[Shape, random.Random], Costly]] = {
    **PROMPTS,
    "answer": _answer,
    "n": _sampling(n=lambda shape, draws: limits.MAX_N),
    "stop": _sampling(
        stop=lambda shape, draws: [
            _word(draws, limits.MAX_STOP_CHARS) for _ in range(limits.MAX_STOP_STRINGS)
        ]
    ),
    "stop-ids": _sampling(
        stop_token_ids=lambda shape, draws: list(_some_ids(limits.MAX_STOP_TOKEN_IDS, shape)),
        min_tokens=lambda shape, draws: _TOKENS,
    ),
    "bad-words": _bad_words,
    "biases": _sampling(
        logit_bias=lambda shape, draws: dict.fromkeys(_some_ids(limits.MAX_LOGIT_BIASES, shape), 0.5)
    ),
    "allowed-ids": _sampling(
        allowed_token_ids=lambda shape, draws: list(
            islice(cycle(range(shape.vocabulary)), limits.MAX_ALLOWED_TOKEN_IDS)
        )
    ),
    "logprobs": _sampling(
        logprobs=lambda shape, draws: min(limits.MAX_LOGPROBS, shape.vocabulary),
        prompt_logprobs=lambda shape, draws: min(limits.MAX_LOGPROBS, shape.vocabulary),
    ),
    "lora-name": lambda shape, draws: Costly(
        sampling={"lora_name": _word(draws, limits.MAX_NAME_CHARS)}, refusals=("LoRA",), alone=True
    ),
    "schema": _schema,
    "choices": _choices,
    "compiling": _compiling,
    "states": lambda shape, draws: _grammar(
        "cannot be followed",
        "the grammars under way",
        regex=f"[a-z ]*[aeiou][a-z ]{{200}}{_word(draws, 8)}",
        max_tokens=24,
    ),
    "ambiguous": lambda shape, draws: _grammar(
        "cannot be followed", grammar=f"root ::= s\ns ::= s s | [a-z ] # {_word(draws, 8)}", max_tokens=24
    ),
}
"""Each call gives a new grammar, so that none is found among those already compiled."""
_LISTS = ("stop", "stop-ids", "bad-words", "biases", "allowed-ids")
LIMITS["lists"] = lambda shape, draws: combine([LIMITS[name](shape, draws) for name in _LISTS])[0]
PAIRED = [name for name in LIMITS if name not in (*_LISTS, "characters", "lora-name", "embedding")]
"""The five lists go together, which halves the pairs. Two of the others are refused before any work,
and an embedding's work is that of `context`."""
