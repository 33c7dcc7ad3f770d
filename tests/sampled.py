"""Parameters of which CI runs a sample. `pytest -m ""` runs them all."""

import pytest


def sample(values, by_default):
    return [
        pytest.param(value, marks=() if value in by_default else pytest.mark.exhaustive) for value in values
    ]


def on_one_rank_and_two(names, on_one, on_two):
    """For the interpreter, where a second rank doubles the time. The CPU's tests split every model."""
    runs = [(name, ranks) for name in names for ranks in (1, 2)]
    return sample(runs, [*((name, 1) for name in on_one), *((name, 2) for name in on_two)])
