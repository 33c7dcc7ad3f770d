"""Half of the users ask for long answers and leave early. Work that went on for them would slow the rest."""

import argparse
import random
from typing import ClassVar

from latency_limits import Limits
from locust import between, events, task
from streaming import StreamingUser


@events.init_command_line_parser.add_listener
def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--long-tokens", type=int, default=2048, help="in an answer that is cancelled")


class Staying(StreamingUser):
    wait_time = between(0.5, 2)
    limits: ClassVar = {"staying": Limits(3000, 200, 2000)}

    @task
    def stay(self) -> None:
        self.ask("staying", self.random_prompt())


class Leaving(StreamingUser):
    wait_time = between(0.5, 2)
    limits: ClassVar = {"leaving": Limits(3000, 0, 0)}

    @task
    def leave(self) -> None:
        tokens = self.options.long_tokens
        self.ask(
            "leaving", self.random_prompt(), tokens=tokens, leave_after=random.randint(1, min(20, tokens))
        )
