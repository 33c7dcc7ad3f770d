"""Triton decides at import whether it interprets or compiles, so each mode needs processes of its own."""

import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context


def _prepare(environment):
    os.environ.update(environment)


@contextmanager
def triton_processes(count, **environment):
    environment = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **environment}
    pool = ProcessPoolExecutor(count, get_context("spawn"), _prepare, (environment,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def selected(request, parameter):
    """The values of `parameter` among this module's chosen tests, so that all their work can start."""
    tests = [item for item in request.session.items if item.module is request.module]
    given = [item.callspec.params for item in tests if hasattr(item, "callspec")]
    return list(dict.fromkeys(params[parameter] for params in given if parameter in params))
