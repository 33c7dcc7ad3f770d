"""What a model can be asked for, in the same words on every surface."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from bulkhead import values
from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.prompts import TextPair

Task = Literal["generate", "embed", "score", "classify"]
"""A model that can `score` can also rerank."""
PoolingTask = Literal["embed", "score", "classify"]

_IN_WORDS: dict[str, str] = {
    "generate": "generate text",
    "embed": "embed",
    "score": "rerank (score)",
    "classify": "classify",
}


class PoolingParams(Struct, frozen=True):
    """What a request that pools its tokens' states asks for."""

    task: PoolingTask = "embed"
    dimensions: int | None = None
    use_activation: bool | None = None
    """False gives a head's logits. None follows the model's settings."""
    truncate_prompt_tokens: int | None = None
    """Cut a text to so many tokens, or with -1 to the model's length."""
    max_tokens_per_doc: int | None = None
    """Cut the second text of a pair to so many tokens first."""


POOLING_KEYS = PoolingParams.__struct_fields__[1:]


def read_pooling_params(
    params: PoolingParams, max_dimensions: int = values.INT32_MAX, prefix: str = ""
) -> PoolingParams:
    """Checked, and with Python's own numbers in place of numpy's or of text. `prefix` is for errors."""
    readers: dict[str, values.Reader] = {
        "dimensions": values.integer(1, max_dimensions),
        "use_activation": values.boolean,
        "truncate_prompt_tokens": values.integer(-1),
        "max_tokens_per_doc": values.integer(1),
    }
    given = {key: value for key in readers if (value := getattr(params, key)) is not None}
    read = {key: readers[key](prefix + key, value) for key, value in given.items()}
    if read.get("truncate_prompt_tokens") == 0:
        raise values.wrong(f"{prefix}truncate_prompt_tokens", "a whole number above 0, or -1", 0)
    return PoolingParams(params.task, **read)


class Ranked(NamedTuple):
    index: int  # type: ignore[assignment]
    """The document's place among those that were given."""
    score: float


def can_do(tasks: Sequence[str]) -> str:
    return "it can " + (" and ".join(_IN_WORDS.get(task, task) for task in tasks) or "do nothing as it is")


def unsupported_task(task: Task, tasks: Sequence[str], because: str | None = None) -> Unsupported:
    reason = f" ({because})" if because else ""
    return Unsupported(f"this model cannot {_IN_WORDS[task]}{reason}; {can_do(tasks)}")


def text_pairs(
    queries: object, documents: object, keys: Sequence[str] = ("queries", "documents")
) -> list[TextPair]:
    """One query goes with every document, and several go with one document each."""
    firsts, seconds = _texts(keys[0], queries), _texts(keys[1], documents)
    if len(firsts) == 1:
        firsts *= len(seconds)
    if len(firsts) != len(seconds):
        raise InvalidArgument(
            f"{keys[0]} has {len(firsts):,} texts and {keys[1]} has {len(seconds):,}; give {keys[0]} one "
            "text, or as many"
        )
    return list(map(TextPair, firsts, seconds))


def _texts(key: str, given: object) -> list[str]:
    """No value is shown in an error, since it may hold a prompt."""
    if isinstance(given, str):
        return [given]
    # A set has no order for the results to follow, and a data frame would give its columns' names.
    is_list = not isinstance(given, Mapping | set | frozenset | bytes) and getattr(given, "ndim", 1) == 1
    if not (is_list and isinstance(given, Iterable)):
        raise InvalidArgument(f"{key} must be a string or a list of strings")
    listed = list(given)
    for index, text in enumerate(listed):
        if not isinstance(text, str):
            raise InvalidArgument(
                f"{key} must be a string or a list of strings, and {key}[{index}] is no string"
            )
    return listed


def one_query(query: object) -> str:
    if not isinstance(query, str):
        raise InvalidArgument("query must be a string")
    return query


def check_text(text: object, task: PoolingTask) -> None:
    """Refuse several texts where one belongs, and one where two do."""
    if isinstance(text, list | tuple) and text and isinstance(text[0], str):
        raise InvalidArgument(
            "the prompt is a list of texts, where one text or its token ids belong; send each on its own"
            + ("" if task == "embed" else ", or two as a TextPair (in JSON, text and text_pair)")
        )
    if task == "score" and not isinstance(text, TextPair):
        raise InvalidArgument("a score needs a TextPair of a query and a document")


def read_top_n(top_n: object) -> int | None:
    """None for all documents. vLLM's clients ask for that with 0, and some others with -1."""
    return None if top_n is None or (count := values.integer(-1)("top_n", top_n)) < 1 else count


def ranking(scores: Sequence[float], top_n: int | None) -> list[Ranked]:
    """The best first. Equal scores keep their order."""
    return sorted(map(Ranked, range(len(scores)), scores), key=lambda each: -each.score)[:top_n]
