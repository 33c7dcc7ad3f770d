"""A burst: 2,000 requests at once, all of which must be answered. The run ends with the last."""

import argparse
from typing import ClassVar

from gevent.pool import Group
from latency_limits import Limits
from locust import events, task
from locust.exception import StopUser
from streaming import StreamingUser, finish


@events.init_command_line_parser.add_listener
def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--burst", type=int, default=2000, help="requests to send at once")
    parser.set_defaults(prompt_tokens=16, answer_tokens=16)


class Bursting(StreamingUser):
    fixed_count = 1
    # Most of a burst waits in the queue, for as long as the hardware needs.
    limits: ClassVar = {"burst": Limits(0, 2000, 5000)}

    @task
    def burst(self) -> None:
        requests = Group()
        try:
            for _ in range(self.options.requests or self.options.burst):
                requests.spawn(self.ask, "burst", self.random_prompt())
            requests.join(raise_error=True)
        finally:
            requests.kill()
        finish(self.environment)
        raise StopUser
