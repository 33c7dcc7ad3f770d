"""The requests of a load."""

import random
from bisect import bisect_left
from collections.abc import Callable
from contextlib import closing
from functools import cache
from pathlib import Path

from bulkhead import SamplingParams, hub
from bulkhead.bench.target import BenchRequest, random_requests
from bulkhead.engine.inputs.preprocessor import InputPreprocessor
from bulkhead.engine.inputs.tokenizer import Tokenizer
from bulkhead.prompts import Chat
from bulkhead.settings import parse_settings

from .questions import QUESTIONS, SYSTEM_PROMPT
from .rows import Workload

# Longer than the answer, so that all of the answer is the rewrite.
_LETTER = (
    "The ferry to the northern islands leaves the harbour at seven each morning, unless the wind is too "
    "strong. Passengers who bring a car should arive forty minutes early and wait in the lane beside the "
    "fish market. Tickets are sold at the white office on the quay, and they cost less in winter. The "
    "crossing takes about three hours, with a short stop at the lighthouse to deliver mail and fresh bread. "
    "There is a small cafe on the upper deck that serves soup, coffee and sandwiches. Dogs are welcome on "
    "board, but they must stay outside or in the owner's vehicle. If a sailing is cancelled, the company "
    "sends a message the evening before and keeps every booking for the next day. Visitors who plan to "
    "stay overnight are advised to reserve a room well ahead, because the only hotel has twelve beds."
)
_REQUEST = "Rewrite this text word for word, correcting only its spelling."


def requests_for(load: Workload, model: str, seed: str, round_number: int = 0) -> list[BenchRequest]:
    """Chats go through the questions in order, from round to round."""
    rng = random.Random(seed)
    folder, tokenizer = _tokenizer(model)
    if load.kind in ("random", "start"):
        return random_requests(rng, load.requests, load.prompt_tokens, load.answer_tokens, tokenizer.size)
    requests, settings = [], parse_settings({"model": model})
    with closing(InputPreprocessor(settings, folder, tokenizer, tokenizer.size, 4096)) as preprocessor:

        def render(system: str, user: str) -> list[int]:
            chat = Chat([{"role": "system", "content": system}, {"role": "user", "content": user}])
            return preprocessor.prepare_prompt(preprocessor.pack(chat)[0], SamplingParams(), []).prompt_ids

        for number in range(round_number * load.requests, (round_number + 1) * load.requests):
            # The number keeps the prompt out of the prefix cache.
            task = f"Task {rng.randrange(10**6)}."
            if load.kind == "rewrite":
                prompt = render(f"{task} You are a proofreader.", f"{_REQUEST}\n\n{_LETTER}")
            else:
                prompt = _fill(render, task, QUESTIONS[number % len(QUESTIONS)], load.prompt_tokens)
            requests.append(BenchRequest(prompt, load.answer_tokens, load.temperature, load.top_p))
    return requests


def _fill(render: Callable[[str, str], list[int]], task: str, question: str, tokens: int) -> list[int]:
    """The chat, with as many words of the system prompt as it takes to reach so many tokens."""
    words = SYSTEM_PROMPT.split()

    def with_words(count: int) -> list[int]:
        return render(" ".join([task, *words[:count]]), question)

    return with_words(bisect_left(range(len(words)), tokens, key=lambda count: len(with_words(count))))


@cache
def _tokenizer(model: str) -> tuple[Path, Tokenizer]:
    settings = parse_settings({"model": model})
    hub.fetch_metadata(settings)
    folder = hub.fetch_tokenizer(settings)
    assert folder
    return folder, Tokenizer.load(folder)
