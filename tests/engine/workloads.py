"""Requests that between them use every feature with state to lose."""

import random
import threading

from bulkhead import BulkheadError, SamplingParams

_RULES = [
    {"temperature": 0},
    {"top_k": 20, "top_p": 0.9, "min_p": 0.01, "logprobs": 2},
    {"n": 3, "logprobs": 0, "prompt_logprobs": 2},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.4, "lora_name": "a"},
    {"structured_outputs": {"regex": "[a-f]{40}[0-9]+"}, "n": 2, "lora_name": "b"},
    {"logit_bias": {70: 2.0}, "min_tokens": 10, "bad_words": ["gg"], "lora_name": "c"},
    {"allowed_token_ids": [5, 6, 7], "temperature": 0.5},
    {"temperature": 0, "lora_name": "a", "prompt_logprobs": 0},
]
PARAMS = [
    SamplingParams(seed=3 * i - 5, max_tokens=45, ignore_eos=True, **rule) for i, rule in enumerate(_RULES)
]


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


PROMPTS = [random_prompt(20) + random_prompt(3 * seed + 1, seed + 1) for seed in range(len(PARAMS))]


def essence(outputs):
    """All that must not depend on how requests were run."""
    return [(output.outputs, output.prompt_logprobs) for output in outputs]


def run_mixed(engine):
    return essence(engine.generate(PROMPTS, PARAMS, progress=False))


class Listener:
    def __init__(self):
        self.items, self.begun, self.ended = [], threading.Event(), threading.Event()

    def __call__(self, item):
        self.items.append(item)
        self.begun.set()
        if isinstance(item, BulkheadError) or item.finished:
            self.ended.set()

    def wait(self):
        """The error, or the outputs joined."""
        assert self.ended.wait(120)
        if isinstance(self.items[-1], BulkheadError):
            return self.items[-1]
        whole, *rest = self.items
        for item in rest:
            whole.extend(item)
        self.items = [whole]
        return whole


def submit(engine, prompt, params=None, **rules):
    listener = Listener()
    listener.id = engine.submit(prompt, params or SamplingParams(**rules), listener)
    return listener
