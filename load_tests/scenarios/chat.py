"""Steady chat: every user has the same system prompt, asks, reads the answer and asks again."""

import argparse
import random
from typing import ClassVar

from latency_limits import Limits
from locust import between, events, task
from streaming import StreamingUser

from bulkhead.prompts import Chat

_TEXT = "the harbour office answers each question about tickets, cabins, weather, cargo and the next sailing"
_WORDS = _TEXT.split()
_QUESTION_WORDS = 16


@events.init_command_line_parser.add_listener
def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system-words", type=int, default=400, help="in the shared system prompt")


class Chatting(StreamingUser):
    wait_time = between(0.5, 2)
    limits: ClassVar = {"chat": Limits(3000, 200, 2000)}

    @task
    def chat(self) -> None:
        system = " ".join(random.Random(0).choices(_WORDS, k=self.options.system_words))
        question = " ".join(random.choices(_WORDS, k=_QUESTION_WORDS))
        self.ask("chat", Chat([{"role": "system", "content": system}, {"role": "user", "content": question}]))
