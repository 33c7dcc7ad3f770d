"""Long prompts among short ones, which must not hold the short ones up. One user in eight sends them."""

import argparse
from typing import ClassVar

from latency_limits import Limits
from locust import between, events, task
from streaming import StreamingUser


@events.init_command_line_parser.add_listener
def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--long-tokens", type=int, default=2048, help="in a long prompt")


class Short(StreamingUser):
    weight = 7
    wait_time = between(0.5, 2)
    limits: ClassVar = {"short": Limits(8000, 200, 2000)}

    @task
    def short(self) -> None:
        self.ask("short", self.random_prompt())


class Long(StreamingUser):
    weight = 1
    wait_time = between(0.5, 2)
    limits: ClassVar = {"long": Limits(15_000, 200, 2000)}

    @task
    def long(self) -> None:
        self.ask("long", self.random_prompt(self.options.long_tokens))
