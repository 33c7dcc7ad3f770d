"""Values of every type, at and past every edge, for the parsers to be tried on."""

import math

_NUMBERS = [
    0,
    1,
    -1,
    2,
    16,
    0.01,
    0.5,
    -0.0,
    1e-320,
    1e308,
    math.inf,
    math.nan,
    2**31,
    2**63,
    2**64,
    10**5000,
]
_TEXTS = [
    "",
    " ",
    "1",
    "0.5",
    "1e999",
    "nan",
    "true",
    "false",
    "null",
    "a",
    "\0",
    "\ud800",
    "\x1b[2J\n",
    "\u0663",
]
_TEXTS += ["[1]", "[", "{}", '{"1": 2}', "9" * 5000, "[" * 5000, "~nobody", b"a"]
_NESTED = [[], [1], ["a"], [None], [[1]], [-1], [""], [10**5000], {}, {"1": 2}, {"a": 1}, {1: math.nan}]
_NESTED += [{"regex": "a"}, {"json": {"a": math.inf}}, {"choice": [1]}, {10**5000: 1}, {"method": []}]
ODD_VALUES = [None, True, False, *_NUMBERS, *_TEXTS, *_NESTED]
